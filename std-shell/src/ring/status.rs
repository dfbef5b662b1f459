//! What a server's handles, ports and clients in this process know of it.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use jitport_core::ports::ring::RingError;

use super::fork::Origin;

#[derive(Debug)]
pub(super) struct Status {
    pub(super) origin: Origin,
    has_lost_descriptor: AtomicBool,
    /// How many more clients may attach.
    places: AtomicUsize,
    /// The thread that is serving, or 0.
    thread: AtomicUsize,
}

impl Status {
    pub(super) fn new(max_clients: usize) -> Arc<Self> {
        let (has_lost_descriptor, thread) = Default::default();
        let places = max_clients.into();
        Arc::new(Self { origin: Origin::here(), has_lost_descriptor, places, thread })
    }

    /// Fails if the server cannot go on.
    pub(super) fn check(&self) -> Result<(), RingError> {
        self.origin.check()?;
        if self.has_lost_descriptor.load(Relaxed) { Err(RingError::LostDescriptor) } else { Ok(()) }
    }

    /// Takes the outcome of asking for one of the server's descriptors. One that is lost ends the
    /// server: it cannot be taken out of the epoll set, which might report it for ever.
    pub(super) fn require<T, E>(&self, descriptor: Result<T, E>) -> Option<T> {
        descriptor.inspect_err(|_| self.has_lost_descriptor.store(true, Relaxed)).ok()
    }

    pub(super) fn take_place(self: &Arc<Self>) -> Option<Place> {
        self.places.fetch_update(Relaxed, Relaxed, |places| places.checked_sub(1)).ok()?;
        Some(Place(Arc::clone(self)))
    }

    /// Notes that this thread serves, until the result is dropped.
    pub(super) fn serve_here(self: &Arc<Self>) -> Serving {
        Serving { before: self.thread.swap(this_thread(), Relaxed), status: Arc::clone(self) }
    }

    pub(super) fn is_served_here(&self) -> bool {
        self.thread.load(Relaxed) == this_thread()
    }
}

/// One client's share of the limit.
pub(super) struct Place(Arc<Status>);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.places.fetch_add(1, Relaxed);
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
