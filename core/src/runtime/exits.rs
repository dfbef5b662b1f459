//! A function's exits, and what happens when one is taken.

use super::deopt::{Exit, Exits};
use super::{Builder, Function, Key, Position, RuntimeError};
use crate::platform::RuntimePlatform;

impl<P: RuntimePlatform> Builder<'_, P> {
    /// The places at which its code can give up, to add to.
    pub fn exits(&mut self) -> &mut Exits<P> {
        &mut self.function.exits
    }
}

impl<P: RuntimePlatform> Function<P> {
    /// The places at which its code can give up.
    pub fn exits(&self) -> &Exits<P> {
        &self.exits
    }

    /// Counts a failure of the guard before `exit`, with the type that offended it if there is one.
    /// Then it tells the language, and gives the exit's record.
    pub fn guard_failed(&self, exit: u32, offending: Option<Key>) -> Option<Exit<'_, P>> {
        let record = self.exits.get(exit)?;
        self.hub.language.guard_failed(self, exit, record.count_failure(offending));
        Some(record)
    }

    pub(super) fn check_exits(&self) -> Result<(), RuntimeError> {
        let len = self.code.len();
        for exit in self.exits.iter() {
            if let Some(offset) = exit.return_offset().filter(|&offset| offset as usize > len) {
                return Err(RuntimeError::OutsideCode { what: "exit", offset, len });
            }
            let states = || exit.frames().rev().map(|frame| frame.state());
            let Some(innermost) = states().next() else { continue };
            self.check_state(innermost)?;
            if !self.frames(innermost, 0).map(|frame| frame.state).eq(states()) {
                return Err(RuntimeError::NotAnInlineChain(exit.index()));
            }
        }
        Ok(())
    }
}

impl<'lookup, P: RuntimePlatform> Position<'lookup, P> {
    /// The exit whose call ends here, as one that [`returning_to`](super::Lookup::returning_to) found
    /// does.
    pub fn exit(&self) -> Option<Exit<'lookup, P>> {
        self.function().exits.at_return_offset(self.offset() + 1)
    }
}
