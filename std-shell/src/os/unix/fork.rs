//! Keeps `fork` from happening while a thread is inside a heap.
//!
//! A child has only the thread that forked, so a lock that another thread held would never be
//! released. This is a *big-reader lock*, a reader-writer lock with one mutex for each shard. A
//! thread that enters a heap takes only its own shard's, so threads share no cache line. The
//! `pthread_atfork` handlers are the writer: they take every shard's mutex, and that of the core's
//! allocator. A flag makes new readers queue behind the writer, which unfair mutexes could
//! otherwise starve.
//!
//! The handlers copy only the chunks that have open writes. Otherwise they touch no heap, and each
//! notices by the count of forks when it is next used.
//!
//! A loom model compiles this file, so it takes its locks and atomics from its parent module.

use std::array;
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use jitport_core::platform::{Caller, Records};

use super::shards::{self, SHARDS};
use super::{AtomicBool, Mutex, MutexGuard, Snapshot, generation, lock, lock_records, note_child};

/// Held by a thread that is inside a heap. It guards the shard's copy of the count of forks.
#[repr(align(128))]
pub(super) struct ReaderLock(pub(super) Mutex<usize>);

pub(super) static READERS: [ReaderLock; SHARDS] = [const { ReaderLock(Mutex::new(0)) }; SHARDS];

/// Held for the whole of a fork. Readers that see the flag below wait here.
pub(super) static WRITER: Mutex<()> = Mutex::new(());
pub(super) static FORK_IS_WAITING: AtomicBool = AtomicBool::new(false);

static INSTALLED: AtomicBool = AtomicBool::new(false);

/// What a thread holds while it forks.
struct Held {
    records: MutexGuard<'static, Records>,
    snapshot: Snapshot,
    readers: [MutexGuard<'static, usize>; SHARDS],
    _writer: MutexGuard<'static, ()>,
    generation: u32,
}

thread_local! {
    // It has no destructor, so it works while a thread ends.
    static HELD: Cell<Option<ManuallyDrop<Held>>> = const { Cell::new(None) };
}

/// Runs `operation`, during which no thread forks.
#[inline]
pub(super) fn hold_off<R>(operation: impl FnOnce(Caller) -> R) -> R {
    let shard = shards::current(install_handlers);
    if FORK_IS_WAITING.load(Relaxed) {
        drop(lock(&WRITER));
    }
    let forks = lock(&READERS[shard].0);
    operation(Caller::new(shard, forks.wrapping_add(generation() as usize)))
}

/// Must precede the first use of a lock that a fork waits for.
///
/// A `Once` is a lock too, which a child could inherit while it is held. So threads race instead,
/// and the handlers are written to work if they are registered more than once.
#[inline]
pub(crate) fn install_handlers() {
    if !INSTALLED.load(Acquire) {
        // SAFETY: the handlers are sound to call at any fork.
        let status = unsafe { libc::pthread_atfork(Some(before), Some(after), Some(in_child)) };
        assert_eq!(status, 0, "no memory for the fork handlers");
        INSTALLED.store(true, Release);
    }
}

extern "C" fn before() {
    // The thread that registered this may not have set the flag yet. `generation` would then call
    // `pthread_atfork`, which deadlocks inside a handler.
    INSTALLED.store(true, Release);
    let held = HELD.with(Cell::take).unwrap_or_else(|| {
        let _writer = lock(&WRITER);
        FORK_IS_WAITING.store(true, Relaxed);
        let readers = array::from_fn(|shard| lock(&READERS[shard].0));
        let snapshot = Snapshot::take();
        ManuallyDrop::new(Held {
            records: lock_records(),
            snapshot,
            readers,
            _writer,
            generation: generation(),
        })
    });
    HELD.with(|cell| cell.set(Some(held)));
}

extern "C" fn after() {
    release(|_, _| {});
}

extern "C" fn in_child() {
    release(|generation, snapshot| {
        note_child(generation);
        snapshot.restore();
    });
}

/// Counts the fork and unlocks, unless an earlier registration's handler has. `first` is called
/// with the parent's generation while the heaps are still locked.
fn release(first: fn(u32, &Snapshot)) {
    if let Some(mut held) = HELD.with(Cell::take).map(ManuallyDrop::into_inner) {
        // The snapshot uses the core's allocator.
        drop(held.records);
        first(held.generation, &held.snapshot);
        held.readers.iter_mut().for_each(|forks| **forks = forks.wrapping_add(1));
        FORK_IS_WAITING.store(false, Relaxed);
    }
}
