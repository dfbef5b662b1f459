//! Lanes, and the handlers that keep `fork` out of them.
//!
//! A child has only the thread that forked, so a lock that another thread held would never be
//! released. A fork therefore waits for every lane and for the core's allocator. It touches no
//! heap: each notices by the count of forks when it is next used.

use std::array;
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard};

use jitport_core::platform::{Caller, Lanes, Records, RuntimePlatform};

use super::generation::{self, generation};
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

static INSTALLED: AtomicBool = AtomicBool::new(false);

/// What a thread holds while it forks.
struct Held {
    _records: MutexGuard<'static, Records>,
    gates: [MutexGuard<'static, usize>; LANES],
    _turnstile: MutexGuard<'static, ()>,
    generation: u32,
}

thread_local! {
    // It has no destructor, so it works while a thread ends.
    static HELD: Cell<Option<ManuallyDrop<Held>>> = const { Cell::new(None) };
}

/// The handlers that are registered first take their locks last, and release them first. Ours are
/// registered as the library loads, so that the program's own may use a heap, or take a lock that
/// is held around calls to one. Priorities from 101 on are the program's.
#[cfg(target_os = "linux")]
#[used]
#[unsafe(link_section = ".init_array.00099")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn at_load() {
        install_handlers();
    }
    at_load
};

/// Must precede the first use of a lock that a fork waits for.
///
/// A `Once` is a lock too, so threads race instead, and the handlers bear being installed twice.
#[inline]
pub(in crate::os) fn install_handlers() {
    if !INSTALLED.load(Acquire) {
        // SAFETY: the handlers are sound to call at any fork.
        let status = unsafe { libc::pthread_atfork(Some(before), Some(after), Some(in_child)) };
        assert_eq!(status, 0, "no memory for the fork handlers");
        INSTALLED.store(true, Release);
    }
}

extern "C" fn before() {
    // The thread that registered this may not have said so yet, and a handler must register none.
    INSTALLED.store(true, Release);
    HELD.set(HELD.take().or_else(|| {
        let turnstile = lock(&TURNSTILE);
        FORK_IS_WAITING.store(true, Relaxed);
        let gates = array::from_fn(|lane| lock(&GATES[lane].0));
        let (_records, generation) = (lock(&RECORDS.0), generation());
        Some(ManuallyDrop::new(Held { _records, gates, _turnstile: turnstile, generation }))
    }));
}

extern "C" fn after() {
    if let Some(mut held) = HELD.take().map(ManuallyDrop::into_inner) {
        held.gates.iter_mut().for_each(|forks| **forks = forks.wrapping_add(1));
        FORK_IS_WAITING.store(false, Relaxed);
    }
}

extern "C" fn in_child() {
    if let Some(held) = HELD.take() {
        generation::wipe();
        threads::note_survivor(held.generation);
        HELD.set(Some(held));
        after();
    }
}

// SAFETY: a fork holds every gate, and changes the count behind each before it lets go. One
// that runs no handlers changes the generation in the child, and the manual tells what is left.
unsafe impl Lanes for Os {
    const LANES: usize = LANES;

    #[inline]
    fn enter<R>(&self, operation: impl FnOnce(Caller) -> R) -> R {
        let lane = lanes::current(install_handlers);
        if FORK_IS_WAITING.load(Relaxed) {
            drop(lock(&TURNSTILE));
        }
        let forks = lock(&GATES[lane].0);
        let caller = Caller::new(lane, forks.wrapping_add(generation() as usize));
        // Blocks are written outside the heap's locks, in an order that rests on atomics.
        Os::unchecked_for_races(|| operation(caller))
    }
}

// SAFETY: `in_child` runs only in the child of a fork. Without it, no thread counts as left behind.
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

    #[inline]
    fn thread_token(&self) -> usize {
        threads::token()
    }

    fn token_was_left_behind(&self, token: usize, generation: u32) -> bool {
        threads::token_was_left_behind(token, generation)
    }
}
