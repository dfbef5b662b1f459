//! The fake platform with loom's locks. Each store and barrier is also a place to switch threads.

#![allow(unsafe_code, reason = "passes the platform's calls on")]

use std::cell::Cell;
use std::sync::Arc;

use jitport_core::internal::fake::{Fake, FakeFile};
use jitport_core::platform::{
    Access, Caller, Lanes, Lock, Pages, Platform, PlatformError, Records, SecondView, Span, Views,
    WriteSwitch,
};
use loom::cell::UnsafeCell;
use loom::sync::Mutex;

loom::thread_local! {
    pub(crate) static SHARD: Cell<usize> = Cell::new(0);
    pub(crate) static TOKEN: Cell<usize> = Cell::new(1);
}

pub(crate) struct LoomLock<T>(Mutex<T>);

// SAFETY: the guard is held for the whole of `f`.
unsafe impl<T: Send> Lock<T> for LoomLock<T> {
    fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    fn with<R>(&self, f: impl FnOnce(&mut T) -> R) -> R {
        f(&mut self.0.lock().unwrap())
    }
}

#[derive(Clone)]
pub(crate) struct Modelled {
    pub(crate) fake: Fake,
    records: Arc<LoomLock<Records>>,
    memory: Arc<LoomLock<()>>,
    /// Written by each copy after a fork, and read by each store, outside `memory`'s lock. So loom
    /// reports a store that the heap itself has not ordered after the copy.
    copied: Arc<UnsafeCell<()>>,
}

// SAFETY: the cell holds no data.
unsafe impl Send for Modelled {}
// SAFETY: the same.
unsafe impl Sync for Modelled {}

impl Modelled {
    pub(crate) fn new(fake: Fake) -> Self {
        let (records, memory) = (Arc::new(Lock::new(Records::new())), Arc::new(Lock::new(())));
        Self { fake, records, memory, copied: Arc::default() }
    }
}

/// Implements methods by calling the fake's.
macro_rules! pass_on {
    ($($name:ident($($argument:ident: $type:ty),*) -> $outcome:ty;)*) => {$(
        unsafe fn $name(&self, $($argument: $type),*) -> $outcome {
            // SAFETY: the caller's promise.
            self.memory.with(|()| unsafe { self.fake.$name($($argument),*) })
        }
    )*};
}

type Outcome = Result<(), PlatformError>;

// SAFETY: the fake does the work.
unsafe impl Pages for Modelled {
    fn page_size(&self) -> usize {
        self.fake.page_size()
    }

    fn reserve(&self, len: usize) -> Result<Span, PlatformError> {
        self.fake.reserve(len)
    }

    fn fetch_is_coherent(&self) -> bool {
        self.fake.fetch_is_coherent()
    }

    fn sync_cores(&self) -> Outcome {
        self.memory.with(|()| self.fake.sync_cores())
    }

    pass_on! {
        commit(span: Span) -> Outcome;
        protect(span: Span, access: Access) -> Outcome;
        discard(span: Span) -> Outcome;
        release(span: Span) -> Outcome;
        sync_instruction_cache(span: Span) -> ();
    }
}

// SAFETY: the fake does the work.
unsafe impl SecondView for Modelled {
    type File = FakeFile;

    fn create_file(&self) -> Result<FakeFile, PlatformError> {
        self.fake.create_file()
    }

    unsafe fn move_views(&self, file: &mut FakeFile, views: Views) -> Outcome {
        // SAFETY: the caller's promise.
        let outcome = self.memory.with(|()| unsafe { self.fake.move_views(file, views) });
        self.copied.with_mut(|_| ());
        outcome
    }

    pass_on! {
        map_views(file: &mut FakeFile, views: Views) -> Outcome;
        unmap_views(file: Option<&mut FakeFile>, views: Views) -> Outcome;
    }
}

// SAFETY: the fake does the work.
unsafe impl WriteSwitch for Modelled {
    fn while_writable(&self, span: Span, store: impl FnOnce()) {
        self.copied.with(|_| ());
        self.memory.with(|()| self.fake.while_writable(span, store));
    }

    fn for_each_open_write(&self, visit: impl FnMut(Span)) {
        self.memory.with(|()| self.fake.for_each_open_write(visit));
    }

    pass_on! {
        begin_write(span: Span, views: Option<Views>) -> Result<usize, PlatformError>;
        end_write(ticket: usize) -> ();
    }
}

// SAFETY: the models fork before they start a thread.
unsafe impl Lanes for Modelled {
    const LANES: usize = 2;

    fn enter<R>(&self, operation: impl FnOnce(Caller) -> R) -> R {
        operation(Caller::new(SHARD.with(Cell::get), self.fake.enter(|caller| caller.forks)))
    }

    fn thread_token(&self) -> usize {
        TOKEN.with(Cell::get)
    }
}

// SAFETY: clones share the fake and one `Records`.
unsafe impl Platform for Modelled {
    type Lock<T: Send> = LoomLock<T>;

    unsafe fn records(&self) -> &LoomLock<Records> {
        &self.records
    }
}
