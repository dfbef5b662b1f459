//! [`Runtime`], the language's handle, with all of its methods.

use core::fmt;

use super::function::{Batch, publish_group};
use super::inner::RuntimeRef;
use super::{
    Assumption, Backlog, Builder, EntryCell, Function, Globals, Guard, Hold, Key, Language, Lookup,
    Member, Observer, RuntimeError, Thread, reclaim,
};
use crate::collections::Node;
use crate::memory::heap::{Block, Heap};
use crate::platform::{Addr, RuntimePlatform};

/// A code heap, and all that is known about the functions in it. Any number of threads can share
/// it.
///
/// Dropping it forgets every [`GlobalCell`](super::GlobalCell), retires every function and reclaims
/// those that have no [`Hold`]. Each of the others is freed when its last hold is dropped.
pub struct Runtime<P: RuntimePlatform> {
    inner: RuntimeRef<P>,
}

impl<P: RuntimePlatform> Runtime<P> {
    /// A runtime for `language` that keeps its code in `heap`.
    pub fn new(heap: Heap<P>, language: impl Language<P>) -> Result<Self, RuntimeError> {
        Ok(Self { inner: RuntimeRef::new(heap, language, None::<()>)? })
    }

    /// Like [`new`](Self::new), and `observer` is told of every function.
    pub fn observed(
        heap: Heap<P>,
        language: impl Language<P>,
        observer: impl Observer,
    ) -> Result<Self, RuntimeError> {
        Ok(Self { inner: RuntimeRef::new(heap, language, Some(observer))? })
    }

    /// Where functions get their code and data.
    pub fn heap(&self) -> &Heap<P> {
        &self.inner.heap
    }

    /// Whether anything reads unwind tables. If not, a compiler need not make them.
    pub fn wants_unwind_tables(&self) -> bool {
        self.inner.observer.as_ref().is_some_and(|observer| observer.reads_unwind_tables())
    }

    /// Whether it has an [`Observer`]. That hears of the end of a batch only when all of it goes.
    pub fn is_observed(&self) -> bool {
        self.inner.observer.is_some()
    }

    /// The cells that cache global names.
    pub fn globals(&self) -> &Globals<P> {
        &self.inner.globals
    }

    /// A cell that holds `fallback` whenever no function is installed.
    pub fn entry_cell(&self, fallback: Addr) -> Result<EntryCell<P>, RuntimeError> {
        EntryCell::new(&self.inner, fallback)
    }

    /// An assumption that nothing relies on yet.
    pub fn assumption(&self) -> Result<Assumption<P>, RuntimeError> {
        Assumption::new(&self.inner)
    }

    /// Starts a function that tools will call `name`. It [reclaims](Self::reclaim) first.
    pub fn builder(&self, name: &str) -> Result<Builder<'_, P>, RuntimeError> {
        reclaim::collect(&self.inner);
        Builder::new(&self.inner, name)
    }

    /// Publishes functions that call each other directly: all of them, or none. None is reclaimed
    /// until all can be. `published` is given a hold on each, in order.
    ///
    /// # Errors
    ///
    /// As for [`Builder::publish`].
    pub fn publish_together<'a>(
        &'a self,
        functions: impl IntoIterator<Item = (Builder<'a, P>, Block<'a, P>)>,
        published: impl FnMut(Hold<P>),
    ) -> Result<(), RuntimeError> {
        publish_group(&self.inner, functions, published)
    }

    /// Publishes `members`, which lie in `code` in ascending order: all of them, or none. They get
    /// one compact table and no record each, so they can have no caches, exits or assumptions.
    ///
    /// Each stays until it is [released](Self::release), and the block until they all are. This does
    /// not reclaim.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::TooLarge`] for over [`Member::MAX_COUNT`] members or one that starts after
    /// [`Member::MAX_OFFSET`], [`RuntimeError::NotCode`] for none or an empty one, the observer's
    /// refusal, or whatever does not fit the code. A failure frees the code.
    pub fn publish_batch(
        &self,
        code: Block<'_, P>,
        members: &[Member<'_>],
    ) -> Result<(), RuntimeError> {
        Batch::publish(&self.inner, code, members)
    }

    /// Retires the function of a batch that starts at `addr`, and gives up its publisher's claim on
    /// the batch. Look-ups find it until the batch is reclaimed.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::Memory`]. The batch then stays until the runtime is dropped.
    ///
    /// # Safety
    ///
    /// The caller published that function with [`publish_batch`](Self::publish_batch), and has not
    /// released it.
    pub unsafe fn release(&self, addr: Addr) -> Result<(), RuntimeError> {
        // SAFETY: the caller's promise.
        Ok(unsafe { Batch::release(&self.inner, addr) }?)
    }

    /// Registers the calling thread, so that it can [enter](Self::enter_as) the runtime's code.
    pub fn register_thread(&self) -> Result<Thread<P>, RuntimeError> {
        Thread::register(&self.inner)
    }

    /// Enters the runtime's code, unless `thread` is of another runtime. Guards nest.
    #[inline]
    pub fn enter_as(&self, thread: &Thread<P>) -> Option<Guard<'_, P>> {
        thread.enter(&self.inner)
    }

    /// Starts looking addresses up, on any thread, with or without a guard.
    ///
    /// This, all that a [`Lookup`] does and all that a [`Position`](super::Position) does are safe
    /// in a signal handler, whatever it interrupts: none of them locks, allocates or waits. So is
    /// reading the [`Function`], but not holding, retiring, invalidating or patching it, nor
    /// anything that calls a hook or visits its references.
    ///
    /// # Panics
    ///
    /// On a 32-bit host, it may if 2³¹ look-ups are under way or were leaked.
    #[inline]
    pub fn lookup(&self) -> Lookup<'_, P> {
        Lookup::new(&self.inner)
    }

    /// Makes every thread run what has been patched so far. One call serves any number of patches.
    pub fn sync_cores(&self) -> Result<(), RuntimeError> {
        Ok(self.inner.platform().sync_cores()?)
    }

    /// Makes every inline cache forget `key`. Call it after changing what the key stands for, and
    /// before its word is used for another object. It allocates nothing and cannot fail.
    pub fn invalidate_key(&self, key: Key) {
        self.inner.locked(|state| {
            self.inner.key_versions.advance(key);
            state.cache_entries.invalidate(key, &self.inner.epoch);
        });
    }

    /// Frees all that is retired and that no thread can reach, and reports the rest. It does not
    /// wait.
    ///
    /// [`collect`](Self::collect) and starting a [`builder`](Self::builder) reclaim too, and nothing
    /// else does until the runtime is dropped. So a language knows where a function's references can
    /// be released.
    pub fn reclaim(&self) -> Backlog<P::ThreadId> {
        reclaim::collect(&self.inner);
        self.backlog()
    }

    /// Does what [`reclaim`](Self::reclaim) does, and saves the cost of the report.
    pub fn collect(&self) {
        reclaim::collect(&self.inner);
    }

    /// Reports what is retired and not yet reclaimed.
    pub fn backlog(&self) -> Backlog<P::ThreadId> {
        reclaim::backlog(&self.inner)
    }

    /// Frees `block` once the threads that have a guard now have dropped it.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::Foreign`] or [`RuntimeError::Memory`]. The block then stays until its heap
    /// is dropped.
    pub fn retire_block(&self, block: Block<'_, P>) -> Result<(), RuntimeError> {
        reclaim::retire_block(&self.inner, block)
    }

    /// Calls `visit` for each function that a thread could be running, retired or not. One that is
    /// published meanwhile may be among them.
    pub fn visit_functions(&self, visit: impl FnMut(&Function<P>)) {
        reclaim::visit_functions(&self.inner, visit);
    }

    /// Retains `object` for the runtime as a whole, unless it already has.
    pub fn reference(&self, object: Key) -> Result<(), RuntimeError> {
        let node = Node::new(self.inner.platform(), object, ())?;
        // Retain it first, since another thread may release it as soon as it is in the tree.
        self.inner.language().retain(object);
        let is_new = self.inner.locked(|state| {
            state.references.get(object).is_none().then(|| state.references.insert(node)).is_some()
        });
        if !is_new {
            self.inner.language().release(object);
        }
        Ok(())
    }

    /// Calls `visit` for each reference that the runtime as a whole has.
    pub fn visit_references(&self, mut visit: impl FnMut(Key)) {
        let mut from = Key::new(1);
        while let Some(object) = from.and_then(|from| {
            self.inner.locked(|state| state.references.at_or_above(from).map(|(object, ())| object))
        }) {
            visit(object);
            from = Key::new(object.get().wrapping_add(1));
        }
    }

    /// Releases each reference that the runtime as a whole has. Dropping it does so too.
    pub fn release_references(&self) {
        while let Some(node) = self.inner.locked(|state| state.references.pop_last()) {
            self.inner.language().release(node.key());
        }
    }
}

impl<P: RuntimePlatform> Drop for Runtime<P> {
    fn drop(&mut self) {
        self.inner.globals.forget_all();
        reclaim::shut_down(&self.inner);
        self.release_references();
    }
}

impl<P: RuntimePlatform> fmt::Debug for Runtime<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").field("heap", self.heap()).finish_non_exhaustive()
    }
}
