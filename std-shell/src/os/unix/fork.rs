//! Lanes, and the handlers that keep `fork` out of them.
//!
//! A child has only the thread that forked, so a lock that another thread held would never be
//! released. A fork therefore waits for every lane and for the core's allocator. It touches no
//! heap: each notices by the count of forks when it is next used.

use std::array;
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard};

use jitport_core::platform::{Caller, Lanes, Records, RuntimePlatform};

use super::threads;
use crate::os::lanes::{self, LANES};
use crate::os::{Os, OsThread, RECORDS, lock};

/// Held by a thread that is inside a heap. It guards the lane's copy of the count of forks.
#[repr(align(128))]
struct Gate(Mutex<usize>);

static GATES: [Gate; LANES] = [const { Gate(Mutex::new(0)) }; LANES];

/// Held by a fork while it gathers the gates. Threads that wait here cannot starve it.
static TURNSTILE: Mutex<()> = Mutex::new(());
static FORK_IS_WAITING: AtomicBool = AtomicBool::new(false);

static GENERATION: AtomicU32 = AtomicU32::new(0);

/// What a thread holds while it forks.
struct Held {
    _records: MutexGuard<'static, Records>,
    gates: [MutexGuard<'static, usize>; LANES],
    _turnstile: MutexGuard<'static, ()>,
}

thread_local! {
    // It has no destructor, so it works while a thread ends.
    static HELD: Cell<Option<ManuallyDrop<Held>>> = const { Cell::new(None) };
}

/// Must precede the first use of a lock that a fork waits for.
///
/// A `Once` is a lock too, so threads race instead, and the handlers bear being installed twice.
#[inline]
pub(in crate::os) fn install_handlers() {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    if !INSTALLED.load(Acquire) {
        // SAFETY: the handlers are sound to call at any fork.
        let status = unsafe { libc::pthread_atfork(Some(before), Some(after), Some(in_child)) };
        assert_eq!(status, 0, "no memory for the fork handlers");
        INSTALLED.store(true, Release);
    }
}

extern "C" fn before() {
    HELD.set(HELD.take().or_else(|| {
        let turnstile = lock(&TURNSTILE);
        FORK_IS_WAITING.store(true, Relaxed);
        let gates = array::from_fn(|lane| lock(&GATES[lane].0));
        Some(ManuallyDrop::new(Held { _records: lock(&RECORDS.0), gates, _turnstile: turnstile }))
    }));
}

extern "C" fn after() {
    if let Some(mut held) = HELD.take().map(ManuallyDrop::into_inner) {
        held.gates.iter_mut().for_each(|forks| **forks = forks.wrapping_add(1));
        FORK_IS_WAITING.store(false, Relaxed);
    }
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    threads::note_survivor();
    after();
}

/// A number that changes in the child of a `fork`, which has none of its parent's other threads.
/// Unlike the count that heaps see, it stays the same in the parent.
#[inline]
pub(crate) fn generation() -> u32 {
    install_handlers();
    GENERATION.load(Relaxed)
}

// SAFETY: a fork holds every gate, and changes the count behind each before it lets go.
unsafe impl Lanes for Os {
    const LANES: usize = LANES;

    #[inline]
    fn enter<R>(&self, operation: impl FnOnce(Caller) -> R) -> R {
        let lane = lanes::current(install_handlers);
        if FORK_IS_WAITING.load(Relaxed) {
            drop(lock(&TURNSTILE));
        }
        let forks = lock(&GATES[lane].0);
        operation(Caller::new(lane, *forks))
    }
}

// SAFETY: `in_child` runs in the child of every fork, and nowhere else.
unsafe impl RuntimePlatform for Os {
    type ThreadId = OsThread;

    fn current_thread(&self) -> OsThread {
        install_handlers();
        threads::current()
    }

    fn was_left_behind(&self, thread: OsThread) -> bool {
        threads::was_left_behind(thread)
    }

    #[inline]
    fn generation(&self) -> u32 {
        generation()
    }
}
