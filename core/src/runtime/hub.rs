//! What the parts of a runtime share. It lives until the last handle to any of them is dropped.

use super::epoch::{Epoch, Presences};
use super::index::Index;
use super::inline_cache::{Cached, Versions};
use super::observer::Registrar;
use super::reclaim::Lifetimes;
use super::{Globals, Key, Language, Observer};
use crate::collections::{Boxed, Shared, Tree};
use crate::memory::heap::Heap;
use crate::platform::{Addr, Lock, PlatformError, RuntimePlatform};

pub(super) struct Hub<P: RuntimePlatform> {
    pub(super) epoch: Epoch,
    pub(super) index: Index<P>,
    pub(super) versions: Versions,
    pub(super) globals: Globals<P>,
    pub(super) language: Boxed<dyn Language<P>, P>,
    pub(super) observer: Option<Boxed<dyn Registrar<P>, P>>,
    books: P::Lock<Books<P>>,
    pub(super) heap: Heap<P>,
}

/// What the lock guards (R1).
pub(super) struct Books<P: RuntimePlatform> {
    pub(super) lifetimes: Lifetimes<P>,
    pub(super) presences: Presences<P>,
    pub(super) cached: Cached<P>,
    /// The objects that the runtime as a whole keeps alive.
    pub(super) references: Tree<Key, (), P>,
}

impl<P: RuntimePlatform> Hub<P> {
    pub(super) fn new(
        heap: Heap<P>,
        language: impl Language<P>,
        observer: Option<impl Observer>,
    ) -> Result<Shared<Self, P>, PlatformError> {
        let platform = &heap.platform().clone();
        let language = Boxed::new(platform, language)?;
        let observer = observer.map(|observer| Boxed::new(platform, observer)).transpose()?;
        let books = Books {
            lifetimes: Lifetimes::new(),
            presences: Presences::new(platform),
            cached: Cached::new(),
            references: Tree::new(),
        };
        let hub = Self {
            epoch: Epoch::new(),
            index: Index::new(platform, heap.range())?,
            versions: Versions::new(),
            globals: Globals::new(platform),
            // SAFETY: the closure only coerces.
            language: unsafe { language.unsize::<dyn Language<P>>(|language| language) },
            // SAFETY: the same.
            observer: observer.map(|one| unsafe { one.unsize::<dyn Registrar<P>>(|one| one) }),
            books: Lock::new(books),
            heap,
        };
        Shared::new(platform, hub)
    }

    pub(super) fn platform(&self) -> &P {
        self.heap.platform()
    }

    /// Runs `operation` under the lock, where the process cannot fork.
    pub(super) fn locked<R>(&self, operation: impl FnOnce(&mut Books<P>) -> R) -> R {
        self.platform().enter(|_| self.books.with(operation))
    }

    /// # Safety
    ///
    /// A block of the heap starts at `addr`. It gave up its handle to the caller, and nothing uses it.
    pub(super) unsafe fn free_block(&self, addr: Addr) {
        // SAFETY: the caller's promise.
        let released = unsafe { self.heap.release(addr) };
        debug_assert!(released.is_ok());
    }
}
