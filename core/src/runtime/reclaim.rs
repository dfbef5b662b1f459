//! Retiring and reclaiming, as the language asks for them.

use super::hub::Books;
use super::lifetimes::RetiredBlock;
use super::{Function, Runtime, RuntimeError};
use crate::collections::Boxed;
use crate::memory::heap::Block;
use crate::platform::RuntimePlatform;

/// What has been retired and not yet reclaimed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Backlog<ThreadId> {
    /// How many functions.
    pub functions: usize,
    /// The bytes that they and the retired blocks have of the heap.
    pub bytes: usize,
    /// The thread that has been inside longest, if anything waits for it. What waits for no thread
    /// has a hold, waits for a look-up, or goes when the runtime next reclaims.
    pub held_up_by: Option<ThreadId>,
}

impl<P: RuntimePlatform> Function<P> {
    /// Takes it out of its entry cell, and lets it be reclaimed. Its own code may call this, and
    /// calling it again does nothing.
    pub fn retire(&self) {
        self.hub.locked(|books| books.lifetimes.retire(self, &self.hub.epoch));
    }
}

impl<P: RuntimePlatform> Runtime<P> {
    /// Frees all that is retired and out of reach, and reports the rest. It does not wait.
    ///
    /// Starting a [`builder`](Self::builder) reclaims too, and nothing else does. So a language
    /// knows where a function's references can be released.
    pub fn reclaim(&self) -> Backlog<P::ThreadId> {
        self.hub.sweep();
        self.backlog()
    }

    /// Reports what is retired and not yet reclaimed.
    pub fn backlog(&self) -> Backlog<P::ThreadId> {
        self.hub.locked(|Books { lifetimes, presences, cached, .. }| {
            let survey = presences.survey(&self.hub.epoch);
            let stamps = lifetimes.oldest_stamps().into_iter().chain([cached.oldest_stamp()]);
            Backlog {
                functions: lifetimes.retired_functions,
                bytes: lifetimes.retired_bytes,
                held_up_by: stamps.flatten().find_map(|stamp| survey.holding_up(stamp)),
            }
        })
    }

    /// Frees `block` once the threads that are inside now have left.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::Foreign`] or [`RuntimeError::Memory`]. The block then stays until its heap
    /// goes.
    pub fn retire_block(&self, block: Block<'_, P>) -> Result<(), RuntimeError> {
        let (is_ours, span) = (block.is_of(self.heap()), block.span());
        block.into_addr();
        if !is_ours {
            return Err(RuntimeError::Foreign("block"));
        }
        let retired = Boxed::new(self.hub.platform(), RetiredBlock::new(span))?;
        self.hub.locked(|books| books.lifetimes.retire_block(retired, &self.hub.epoch));
        Ok(())
    }
}
