//! The atomics and the futex of `event_count` and `handover`. The loom models replace this file.

pub(super) use std::sync::atomic::{AtomicBool, AtomicU32, fence};
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

/// Sleeps if `word` holds `expected`. It may return early.
pub(super) fn wait(word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let _ = futex::wait(word, Flags::PRIVATE, expected, timeout.as_ref());
}

pub(super) fn wake_all(word: &AtomicU32) {
    let _ = futex::wake(word, Flags::PRIVATE, i32::MAX.cast_unsigned());
}
