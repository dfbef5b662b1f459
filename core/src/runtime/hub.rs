//! What the parts of a runtime share. It lives until the last handle to any of them is dropped.

use super::cached::{Cached, Versions};
use super::epoch::{Epoch, Presences};
use super::group::Member;
use super::index::Index;
use super::lifetimes::Lifetimes;
use super::observer::Registrar;
use super::{Globals, Key, Observer};
use crate::collections::{Boxed, Shared, Tree};
use crate::memory::heap::Heap;
use crate::platform::{Addr, Lanes, Lock, Platform, PlatformError};

/// A [`Language`](super::Language), whose own trait names the function and so lies above the hub.
pub(super) trait Hooks<F>: Send + Sync + 'static {
    fn retain(&self, object: Key);
    fn release(&self, object: Key);
    fn invalidated(&self, function: &F);
    fn guard_failed(&self, function: &F, exit: u32, count: u32);
}

/// `F` is always [`Function`](super::Function).
pub(super) struct Hub<F: Member> {
    pub(super) epoch: Epoch,
    pub(super) index: Index<F, F::Platform>,
    pub(super) versions: Versions,
    pub(super) globals: Globals<F::Platform>,
    pub(super) language: Boxed<dyn Hooks<F>, F::Platform>,
    pub(super) observer: Option<Boxed<dyn Registrar<F::Platform>, F::Platform>>,
    books: <F::Platform as Platform>::Lock<Books<F>>,
    pub(super) heap: Heap<F::Platform>,
}

/// What the lock guards (R1).
pub(super) struct Books<F: Member> {
    pub(super) lifetimes: Lifetimes<F>,
    pub(super) presences: Presences<F::Platform>,
    pub(super) cached: Cached<F::Platform>,
    /// The objects that the runtime as a whole keeps alive.
    pub(super) references: Tree<Key, (), F::Platform>,
}

impl<F: Member> Hub<F> {
    pub(super) fn new(
        heap: Heap<F::Platform>,
        language: impl Hooks<F>,
        observer: Option<impl Observer>,
    ) -> Result<Shared<Self, F::Platform>, PlatformError> {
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
            language: unsafe { language.unsize::<dyn Hooks<F>>(|language| language) },
            // SAFETY: the same.
            observer: observer
                .map(|one| unsafe { one.unsize::<dyn Registrar<F::Platform>>(|one| one) }),
            books: Lock::new(books),
            heap,
        };
        Shared::new(platform, hub)
    }

    pub(super) fn platform(&self) -> &F::Platform {
        self.heap.platform()
    }

    /// Runs `operation` under the lock, where the process cannot fork.
    pub(super) fn locked<R>(&self, operation: impl FnOnce(&mut Books<F>) -> R) -> R {
        self.platform().enter(|_| self.books.with(operation))
    }

    pub(super) fn release_references(&self) {
        while let Some(node) = self.locked(|books| books.references.pop_last()) {
            self.language.release(node.key());
        }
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
