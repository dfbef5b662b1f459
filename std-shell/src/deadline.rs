//! Waiting until a point in time, so that a signal does not start the wait again.

use std::io;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, Timespec, poll};
use rustix::io::retry_on_intr;

/// The end of a wait. One that is too far off to represent never comes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    pub(crate) fn after(timeout: Duration) -> Self {
        Self(Instant::now().checked_add(timeout))
    }

    /// The time that is left, or `None` if there is no end.
    pub(crate) fn remaining(self) -> Option<Duration> {
        self.0.map(|end| end.saturating_duration_since(Instant::now()))
    }

    /// Waits until one of `descriptors` is ready. Returns `false` if the deadline came first.
    pub(crate) fn poll(self, descriptors: &mut [PollFd<'_>]) -> io::Result<bool> {
        let left = || self.remaining().and_then(|left| Timespec::try_from(left).ok());
        Ok(retry_on_intr(|| poll(descriptors, left().as_ref()))? > 0)
    }
}
