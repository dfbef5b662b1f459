//! Knowing which threads a fork has left behind.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::os::{OsThread, host};

static NEXT_SERIAL: AtomicU64 = AtomicU64::new(1);
/// The threads from before the last fork have serials below this, and only the survivor is here.
static FIRST_NATIVE: AtomicU64 = AtomicU64::new(0);
static SURVIVOR: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static SERIAL: Cell<u64> = const { Cell::new(0) };
}

/// Called in the child of a fork, while it has one thread.
pub(super) fn note_survivor() {
    FIRST_NATIVE.store(NEXT_SERIAL.load(Relaxed), Relaxed);
    SURVIVOR.store(SERIAL.get(), Relaxed);
}

pub(super) fn current() -> OsThread {
    if SERIAL.get() == 0 {
        SERIAL.set(NEXT_SERIAL.fetch_add(1, Relaxed));
    }
    OsThread { tid: host::thread_id(), serial: SERIAL.get() }
}

pub(super) fn was_left_behind(thread: OsThread) -> bool {
    thread.serial < FIRST_NATIVE.load(Relaxed) && thread.serial != SURVIVOR.load(Relaxed)
}
