//! Waking a thread without a lock or a descriptor, so that a signal handler can do it and the
//! program cannot break it.

use std::sync::atomic::{AtomicU32, Ordering};

use rustix::thread::futex::{self, Flags, Timespec};

use crate::deadline::Deadline;

/// Counts how often something has happened. A waiter reads the count, checks its condition, and
/// then waits for the count to change.
pub(super) struct Event(AtomicU32);

impl Event {
    pub(super) const fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    pub(super) fn count(&self) -> u32 {
        self.0.load(Ordering::SeqCst)
    }

    pub(super) fn signal(&self) {
        self.0.fetch_add(1, Ordering::SeqCst);
        let _ = futex::wake(&self.0, Flags::PRIVATE, i32::MAX.cast_unsigned());
    }

    /// Waits until the count is no longer `seen`. Returns `false` if the deadline came first.
    pub(super) fn wait(&self, seen: u32, deadline: Option<Deadline>) -> bool {
        while self.count() == seen {
            let left = deadline.and_then(Deadline::remaining);
            if left.is_some_and(|left| left.is_zero()) {
                return false;
            }
            let timeout = left.and_then(|left| Timespec::try_from(left).ok());
            let _ = futex::wait(&self.0, Flags::PRIVATE, seen, timeout.as_ref());
        }
        true
    }
}
