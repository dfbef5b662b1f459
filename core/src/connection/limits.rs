//! How much a peer may ask for.

/// The limits of a connection. A peer that goes over one is disconnected, and the ending says why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub(super) frame_len: usize,
    pub(super) concurrent_calls: usize,
}

impl Limits {
    /// Frames of 1 GiB, and 10,000 calls running at once.
    pub const fn new() -> Self {
        Self { frame_len: 1 << 30, concurrent_calls: 10_000 }
    }

    /// Sets the most bytes that a frame may have, its header included.
    #[must_use]
    pub const fn frame_len(self, frame_len: usize) -> Self {
        Self { frame_len, ..self }
    }

    /// Sets how many of the peer's calls may be running or nested at once. Calls that it has sent
    /// and that have not started do not count.
    #[must_use]
    pub const fn concurrent_calls(self, concurrent_calls: usize) -> Self {
        Self { concurrent_calls, ..self }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self::new()
    }
}
