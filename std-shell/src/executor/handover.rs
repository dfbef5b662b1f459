//! Deciding which of the executor's threads has the program's signals unblocked.
//!
//! Workers unblock them to run calls, and the idle thread does while no worker has. A program that
//! runs alone must be the only one to take its signals. So a worker waits, before its call begins,
//! until the thread that had them unblocked has blocked them.
//!
//! A worker and the idle thread use Dekker's handshake: each writes its own variable, fences, and
//! reads the other's, so at least one of them sees the other. Unlike in Dekker's algorithm the
//! worker always wins, and it waits only for a limited time.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::event_count::EventCount;
use super::futex::{AtomicBool, AtomicU32, fence};
use crate::deadline::Deadline;

/// The other thread may be stuck in a signal handler, or in a write that no one reads.
const TIMEOUT: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_micros(100);

pub(super) struct Handover {
    pub(super) unblocked_workers: AtomicU32,
    pub(super) idle_thread_is_unblocked: AtomicBool,
    /// The only unblocked worker has finished a call, and may be about to block its signals.
    pub(super) worker_is_undecided: AtomicBool,
    /// Notified when `unblocked_workers` leaves zero or reaches it.
    pub(super) idle_changed: EventCount,
    /// Notified when a thread that a worker may be waiting for has blocked its signals.
    pub(super) handed_over: EventCount,
}

impl Handover {
    /// Called by a worker before it unblocks its signals.
    pub(super) fn join(&self) {
        let must_wait = match self.unblocked_workers.fetch_add(1, SeqCst) {
            0 => {
                fence(SeqCst);
                self.idle_changed.notify();
                &self.idle_thread_is_unblocked
            }
            1 => &self.worker_is_undecided,
            // Calls run side by side, and any of them may take a signal.
            _ => return,
        };
        let deadline = Deadline::after(TIMEOUT);
        loop {
            let seen = self.handed_over.count();
            if !must_wait.load(SeqCst) || deadline.remaining() == Some(Duration::ZERO) {
                return;
            }
            // This polls, because a notification in `set_undecided` would slow every call down.
            self.handed_over.wait(seen, Some(Deadline::after(POLL_INTERVAL)));
        }
    }

    /// Whether the calling worker is the only one with its signals unblocked.
    pub(super) fn is_alone(&self) -> bool {
        self.unblocked_workers.load(Relaxed) == 1
    }

    pub(super) fn set_undecided(&self, is_undecided: bool) {
        self.worker_is_undecided.store(is_undecided, Relaxed);
    }

    /// Called by a worker once it has blocked its signals. Returns whether it was the last.
    pub(super) fn leave(&self) -> bool {
        let was_last = self.unblocked_workers.fetch_sub(1, SeqCst) == 1;
        if self.worker_is_undecided.swap(false, SeqCst) && !was_last {
            self.handed_over.notify();
        }
        if was_last {
            self.idle_changed.notify();
        }
        was_last
    }

    /// One round of the idle thread: sets its mask, and sleeps until that may have to change.
    pub(super) fn idle(&self, set_unblocked: impl FnOnce(bool)) {
        let seen = self.idle_changed.count();
        self.idle_thread_is_unblocked.store(true, SeqCst);
        fence(SeqCst);
        let is_idle = self.unblocked_workers.load(SeqCst) == 0;
        set_unblocked(is_idle);
        if !is_idle {
            self.idle_thread_is_unblocked.store(false, SeqCst);
            self.handed_over.notify();
        }
        self.idle_changed.wait(seen, None);
    }
}
