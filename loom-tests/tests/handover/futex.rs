//! The executor's futex, on loom's condition variable. A timed wait only yields, as a poll does.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub(super) use loom::sync::atomic::{AtomicBool, AtomicU32, fence};
use loom::sync::{Condvar, Mutex};

loom::lazy_static! {
    /// Stands for the kernel's queue, which all words share.
    pub(super) static ref QUEUE: (Mutex<()>, Condvar) = Default::default();
}

pub(super) fn wait(word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
    if timeout.is_some() {
        return loom::thread::yield_now();
    }
    let guard = QUEUE.0.lock().unwrap();
    if word.load(Relaxed) == expected {
        drop(QUEUE.1.wait(guard));
    }
}

pub(super) fn wake_all(_: &AtomicU32) {
    let _guard = QUEUE.0.lock().unwrap();
    QUEUE.1.notify_all();
}
