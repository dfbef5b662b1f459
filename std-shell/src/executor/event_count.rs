//! An eventcount (Reed and Kanodia) on a futex.
//!
//! A waiter reads the count, checks its condition, and then sleeps until the count changes, so a
//! notification between the check and the sleep is not lost. Unlike a condition variable it needs
//! no lock, so a signal handler can notify. Unlike a pipe it needs no descriptor that the program
//! could close.

use std::sync::atomic::Ordering::SeqCst;

use super::futex::{self, AtomicU32};
use crate::deadline::Deadline;

pub(super) struct EventCount(pub(super) AtomicU32);

impl EventCount {
    pub(super) fn count(&self) -> u32 {
        self.0.load(SeqCst)
    }

    pub(super) fn notify(&self) {
        self.0.fetch_add(1, SeqCst);
        futex::wake_all(&self.0);
    }

    /// Waits until the count is no longer `seen`. Returns `false` if the deadline came first.
    pub(super) fn wait(&self, seen: u32, deadline: Option<Deadline>) -> bool {
        while self.count() == seen {
            let left = deadline.and_then(Deadline::remaining);
            if left.is_some_and(|left| left.is_zero()) {
                return false;
            }
            futex::wait(&self.0, seen, left);
        }
        true
    }
}
