//! A function's exits, and what happens when one is taken. See [`deopt`](crate::runtime::deopt).

use super::{Builder, Function, Record};
use crate::platform::RuntimePlatform;
use crate::runtime::deopt::{Exit, Exits};
use crate::runtime::lookup::frames;
use crate::runtime::{Key, RuntimeError};

impl<P: RuntimePlatform> Builder<'_, P> {
    /// The places at which its code can deoptimize, to add to.
    pub fn exits(&mut self) -> &mut Exits<P> {
        &mut self.function.exits
    }
}

impl<P: RuntimePlatform> Function<P> {
    /// The places at which its code can deoptimize.
    pub fn exits(&self) -> &Exits<P> {
        self.record().map_or_else(|| &self.runtime().no_exits, |record| &record.exits)
    }

    /// Counts a failure of the guard before `exit`, with the type that offended it if there is one.
    /// Then it tells the language, and gives the exit's record.
    pub fn guard_failed(&self, exit: u32, offending: Option<Key>) -> Option<Exit<'_, P>> {
        let record = self.exits().get(exit)?;
        self.runtime().language().guard_failed(self, exit, record.count_failure(offending));
        Some(record)
    }
}

impl<P: RuntimePlatform> Record<P> {
    /// Checks that each exit is within the code, and that its frames are a chain of inlined calls.
    pub(super) fn check_exits(&self) -> Result<(), RuntimeError> {
        let len = self.code.len();
        for exit in self.exits.iter() {
            if let Some(offset) = exit.return_offset().filter(|&offset| offset as usize > len) {
                return Err(RuntimeError::OutsideCode { what: "exit", offset, len });
            }
            let states = || exit.frames().rev().map(|frame| frame.state());
            let Some(innermost) = states().next() else { continue };
            self.check_state(innermost)?;
            if !frames(self.inlined(), self.key, innermost, 0).map(|frame| frame.state).eq(states())
            {
                return Err(RuntimeError::NotAnInlineChain(exit.index()));
            }
        }
        Ok(())
    }
}
