//! The state that a server shares with its handles, its ports, and its clients in this process.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use jitport_core::ports::ring::RingError;

use crate::ring::wire::fork::Origin;

#[derive(Debug)]
pub(crate) struct Status {
    pub(super) origin: Origin,
    has_lost_descriptor: AtomicBool,
    /// How many more clients may attach.
    permits: AtomicUsize,
    /// The thread that is serving, or 0.
    thread: AtomicUsize,
}

impl Status {
    pub(super) fn new(max_clients: usize) -> Arc<Self> {
        let (has_lost_descriptor, thread) = Default::default();
        let permits = max_clients.into();
        Arc::new(Self { origin: Origin::here(), has_lost_descriptor, permits, thread })
    }

    /// Fails if the server cannot go on.
    pub(super) fn check(&self) -> Result<(), RingError> {
        self.origin.check()?;
        if self.has_lost_descriptor.load(Relaxed) { Err(RingError::LostDescriptor) } else { Ok(()) }
    }

    /// Returns one of the server's descriptors, or notes that it is *lost*: the program has closed
    /// it. That ends the server, because a lost descriptor cannot be taken out of the epoll set,
    /// which might report it for ever.
    pub(super) fn note_if_lost<T, E>(&self, descriptor: Result<T, E>) -> Option<T> {
        descriptor.inspect_err(|_| self.has_lost_descriptor.store(true, Relaxed)).ok()
    }

    pub(super) fn take_permit(self: &Arc<Self>) -> Option<Permit> {
        self.permits.fetch_update(Relaxed, Relaxed, |permits| permits.checked_sub(1)).ok()?;
        Some(Permit(Arc::clone(self)))
    }

    /// Notes that this thread serves, until the result is dropped.
    pub(super) fn serve_here(self: &Arc<Self>) -> Serving {
        Serving { before: self.thread.swap(this_thread(), Relaxed), status: Arc::clone(self) }
    }

    pub(crate) fn is_served_here(&self) -> bool {
        self.thread.load(Relaxed) == this_thread()
    }
}

/// Counts one client against `max_clients`, until it is dropped.
pub(super) struct Permit(Arc<Status>);

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.permits.fetch_add(1, Relaxed);
    }
}

pub(super) struct Serving {
    status: Arc<Status>,
    before: usize,
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.status.thread.store(self.before, Relaxed);
    }
}

fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| ptr::from_ref(mark).addr())
}
