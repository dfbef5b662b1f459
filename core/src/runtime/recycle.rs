//! Making and ending generators from what a thread keeps: its shelves, and then its pool.

use super::thread::Local;
use super::{Function, Generator, Guard, Key, RuntimeError};
use crate::platform::RuntimePlatform;

impl<P: RuntimePlatform> Guard<'_, P> {
    /// A fresh frame of `function` from this thread's pool, with anything in its spill area. The
    /// `owner` is the language's object for it, and is not retained.
    ///
    /// A frame that starts with references, such as its arguments, should have a yield point for
    /// its start, and be [suspended](Generator::suspend) there at once.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::NotAGenerator`], [`RuntimeError::Foreign`], [`RuntimeError::Reclaimed`] or
    /// [`RuntimeError::Memory`].
    #[inline]
    pub fn generator(
        &self,
        function: &Function<P>,
        owner: Option<Key>,
    ) -> Result<Generator<P>, RuntimeError> {
        if let Some(shelf) = self.local().shelves.find(function)
            && let Some(frame) = shelf.take()
        {
            // SAFETY: a shelved frame is ours, and its footer still has its hold.
            return Ok(unsafe {
                let function = frame.as_ref().function;
                Generator::start(frame, function, shelf.resume_entry.get(), owner)
            });
        }
        self.generator_from_pool(function, owner)
    }

    #[cold]
    fn generator_from_pool(
        &self,
        function: &Function<P>,
        owner: Option<Key>,
    ) -> Result<Generator<P>, RuntimeError> {
        if !self.is_in(&function.hub) {
            return Err(RuntimeError::Foreign("function"));
        }
        let blueprint = function.blueprint().ok_or(RuntimeError::NotAGenerator)?;
        let hold = function.hold().ok_or(RuntimeError::Reclaimed)?;
        let block = self.local().pool.take(blueprint.block_len)?;
        let resume_entry = function.resume_entry(blueprint);
        // SAFETY: the block is ours, and has room for an aligned footer after the spill area.
        unsafe {
            let frame = block.add(blueprint.spill_len).cast();
            Ok(Generator::start(frame, hold.into_raw().cast(), resume_entry, owner))
        }
    }

    /// Drops `generator`, and keeps its memory in this thread's pool.
    #[inline]
    pub fn recycle(&self, generator: Generator<P>) {
        match self.local().shelves.find(generator.function()) {
            // SAFETY: as just checked.
            Some(shelf) if shelf.has_room() && !generator.is_suspended() => unsafe {
                shelf.put(generator);
            },
            _ => self.finish_and_recycle(generator),
        }
    }

    #[cold]
    fn finish_and_recycle(&self, mut generator: Generator<P>) {
        if !self.is_in(&generator.function().hub) {
            return;
        }
        generator.finish();
        let Local { shelves, pool, has_chores, .. } = self.local();
        has_chores.set(true);
        let shelf =
            shelves.find(generator.function()).unwrap_or_else(|| shelves.claim(&generator, pool));
        // SAFETY: the shelf is its function's, and the pool is of its runtime.
        unsafe { if shelf.has_room() { shelf.put(generator) } else { generator.give_to(pool) } }
    }
}
