//! The state that a runtime's handles and functions share.
//!
//! A runtime has one lock, which "the lock" means throughout this module tree. It protects
//! [`LockedState`], and also every `Cell` and list link in the records that can be reached from
//! there. Neither the language's hooks nor the heap is ever called with it held.

use core::cell::UnsafeCell;
use core::ops::Deref;
use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Relaxed};

use super::cache::{CacheEntries, KeyVersions};
use super::deopt::Exits;
use super::lookup::{Index, Readers};
use super::observer::DynObserver;
use super::reclaim::{GlobalEpoch, Participants, Queues};
use super::{Globals, Key, Language, Observer};
use crate::collections::{Boxed, Shared, Tree};
use crate::memory::heap::Heap;
use crate::platform::{Addr, Lock, PlatformError, RuntimePlatform};
use crate::sync::AtomicUsize;

/// The state of one runtime. It lives until the runtime's last function or handle is dropped.
pub(crate) struct RuntimeInner<P: RuntimePlatform> {
    pub(super) epoch: GlobalEpoch,
    pub(super) readers: Readers,
    pub(super) index: Index<P>,
    /// How many batches have no record. Only the index knows where they are.
    pub(super) unrecorded_batches: AtomicUsize,
    /// What a function of a batch lends as its exits.
    pub(super) no_exits: Exits<P>,
    pub(super) key_versions: KeyVersions,
    pub(super) globals: Globals<P>,
    /// It is dropped with the last [`RuntimeRef`].
    language: UnsafeCell<Option<Boxed<dyn Language<P>, P>>>,
    /// How many [`RuntimeRef`]s there are.
    language_users: AtomicUsize,
    pub(super) observer: Option<Boxed<dyn DynObserver<P>, P>>,
    state: P::Lock<LockedState<P>>,
    pub(super) heap: Heap<P>,
}

// SAFETY: the language is `Sync`, and its cell is written only when it has no user left.
unsafe impl<P: RuntimePlatform> Sync for RuntimeInner<P> {}

/// What the lock protects.
pub(super) struct LockedState<P: RuntimePlatform> {
    pub(super) queues: Queues<P>,
    pub(super) participants: Participants<P>,
    pub(super) cache_entries: CacheEntries<P>,
    /// The objects that the runtime as a whole keeps alive.
    pub(super) references: Tree<Key, (), P>,
}

// SAFETY: the cells and links of the records in its lists are used only by the holder of the lock.
unsafe impl<P: RuntimePlatform> Send for LockedState<P> {}

impl<P: RuntimePlatform> RuntimeInner<P> {
    #[inline]
    pub(super) fn platform(&self) -> &P {
        self.heap.platform()
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        ptr::eq(self, other)
    }

    /// Runs `operation` under the lock. A fork waits for it, so a child never finds the lock held.
    pub(super) fn locked<R>(&self, operation: impl FnOnce(&mut LockedState<P>) -> R) -> R {
        self.platform().enter(|_| self.state.with(operation))
    }

    /// # Safety
    ///
    /// A [`RuntimeRef`] to this runtime outlives the result.
    pub(super) unsafe fn language_unchecked(&self) -> &dyn Language<P> {
        // SAFETY: the cell is full, and is not written, while there is a `RuntimeRef`.
        unsafe { (*self.language.get()).as_deref().unwrap_unchecked() }
    }

    /// # Safety
    ///
    /// The caller owns the block of the heap that starts at `addr`, and nothing uses it.
    pub(super) unsafe fn free_block(&self, addr: Addr) {
        // SAFETY: the caller's promise.
        let released = unsafe { self.heap.release(addr) };
        debug_assert!(released.is_ok());
    }
}

/// A counted reference to a runtime's state that keeps its language alive too.
///
/// Only the [`Runtime`](super::Runtime) and its functions have one, since hooks are called only for
/// them. Assumptions and entry cells have a [weaker](Self::downgrade) reference, so that a language
/// can keep those without making a cycle.
pub(crate) struct RuntimeRef<P: RuntimePlatform>(Shared<RuntimeInner<P>, P>);

impl<P: RuntimePlatform> RuntimeRef<P> {
    pub(super) fn new(
        heap: Heap<P>,
        language: impl Language<P>,
        observer: Option<impl Observer>,
    ) -> Result<Self, PlatformError> {
        let platform = &heap.platform().clone();
        let language = Boxed::new(platform, language)?;
        let observer = observer.map(|observer| Boxed::new(platform, observer)).transpose()?;
        // SAFETY: the closures only coerce.
        let (language, observer) = unsafe {
            let observer = observer.map(|one| one.unsize::<dyn DynObserver<P>>(|one| one));
            (language.unsize::<dyn Language<P>>(|language| language), observer)
        };
        let state = LockedState {
            queues: Queues::new(),
            participants: Participants::new(platform),
            cache_entries: CacheEntries::new(),
            references: Tree::new(),
        };
        let inner = RuntimeInner {
            epoch: GlobalEpoch::new(),
            readers: Readers::new(platform),
            index: Index::new(platform, heap.range())?,
            unrecorded_batches: AtomicUsize::new(0),
            no_exits: Exits::new(platform),
            key_versions: KeyVersions::new(),
            globals: Globals::new(platform),
            language: UnsafeCell::new(Some(language)),
            language_users: AtomicUsize::new(1),
            observer,
            state: Lock::new(state),
            heap,
        };
        Shared::new(platform, inner).map(Self)
    }

    pub(super) fn language(&self) -> &dyn Language<P> {
        // SAFETY: the result borrows this reference.
        unsafe { self.language_unchecked() }
    }

    /// A reference that keeps everything alive but the language.
    pub(super) fn downgrade(&self) -> Shared<RuntimeInner<P>, P> {
        self.0.clone()
    }
}

impl<P: RuntimePlatform> Deref for RuntimeRef<P> {
    type Target = RuntimeInner<P>;

    #[inline]
    fn deref(&self) -> &RuntimeInner<P> {
        &self.0
    }
}

impl<P: RuntimePlatform> Clone for RuntimeRef<P> {
    fn clone(&self) -> Self {
        // `Shared` checks its count for overflow, and `language_users` is never above that count.
        let inner = self.0.clone();
        self.language_users.fetch_add(1, Relaxed);
        Self(inner)
    }
}

impl<P: RuntimePlatform> Drop for RuntimeRef<P> {
    fn drop(&mut self) {
        if self.language_users.fetch_sub(1, AcqRel) == 1 {
            // SAFETY: this was the language's last user.
            drop(unsafe { (*self.language.get()).take() });
        }
    }
}
