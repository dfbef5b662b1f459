//! Which threads a fork has left behind in the parent.
//!
//! A child has only the thread that called `fork`, the *survivor*. Threads get serial numbers in
//! order, so any other thread whose number was given out before the last fork is gone.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use jitport_core::platform::{Lanes, RuntimePlatform};

use super::generation::generation;
use crate::os::{Os, OsThread, host};

static NEXT_SERIAL: AtomicU64 = AtomicU64::new(1);
/// The threads from before the last fork have serials below this, and only the survivor is here.
static FIRST_SINCE_FORK: AtomicU64 = AtomicU64::new(0);
static SURVIVOR: AtomicU64 = AtomicU64::new(0);
static SURVIVOR_TID: AtomicU64 = AtomicU64::new(0);
static SURVIVOR_TOKEN: AtomicUsize = AtomicUsize::new(0);
/// The generation from which every fork is known to have been made by the thread with that token.
static SURVIVOR_SINCE: AtomicU32 = AtomicU32::new(0);
/// The generation in which these were noted. After a fork without handlers they are out of date.
static NOTED_IN: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static SERIAL: Cell<u64> = const { Cell::new(0) };
}

/// Called in the child of a fork, while it has one thread.
pub(super) fn note_survivor(parent_generation: u32) {
    FIRST_SINCE_FORK.store(NEXT_SERIAL.load(Relaxed), Relaxed);
    SURVIVOR.store(SERIAL.get(), Relaxed);
    SURVIVOR_TID.store(host::thread_id(), Relaxed);
    let last_survivor = SURVIVOR_TOKEN.swap(Os.thread_token(), Relaxed);
    if NOTED_IN.swap(generation(), Relaxed) != parent_generation {
        SURVIVOR_SINCE.store(0, Relaxed);
    } else if last_survivor != Os.thread_token() {
        SURVIVOR_SINCE.store(parent_generation, Relaxed);
    }
}

/// The system's id for `thread`, which a fork changes for the thread that survives it.
pub(in crate::os) fn tid_of(thread: OsThread) -> u64 {
    if thread.serial == SURVIVOR.load(Relaxed) { SURVIVOR_TID.load(Relaxed) } else { thread.tid }
}

// SAFETY: `note_survivor` runs only in the child of a fork. Without it, no thread counts as gone.
unsafe impl RuntimePlatform for Os {
    type ThreadId = OsThread;

    fn current_thread(&self) -> OsThread {
        super::install_handlers();
        if SERIAL.get() == 0 {
            SERIAL.set(NEXT_SERIAL.fetch_add(1, Relaxed));
        }
        OsThread { tid: host::thread_id(), serial: SERIAL.get() }
    }

    fn was_left_behind(&self, thread: OsThread) -> bool {
        thread.serial < FIRST_SINCE_FORK.load(Relaxed) && thread.serial != SURVIVOR.load(Relaxed)
    }

    #[inline]
    fn generation(&self) -> u32 {
        generation()
    }

    fn token_was_left_behind(&self, token: usize, had_it_in: u32) -> bool {
        NOTED_IN.load(Relaxed) == generation()
            && (token != SURVIVOR_TOKEN.load(Relaxed) || had_it_in < SURVIVOR_SINCE.load(Relaxed))
    }
}
