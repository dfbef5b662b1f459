//! How much a peer may ask for.

/// The limits of a connection. A peer that goes over one is disconnected, and the ending says why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub(super) max_frame_size: usize,
    pub(super) max_calls: usize,
}

impl Limits {
    /// Frames of 1 GiB, and 10,000 calls running at once.
    pub const fn new() -> Self {
        Self { max_frame_size: 1 << 30, max_calls: 10_000 }
    }

    /// Sets the most bytes that a frame may have, its header included.
    #[must_use]
    pub const fn max_frame_size(self, max_frame_size: usize) -> Self {
        Self { max_frame_size, ..self }
    }

    /// Sets how many of the peer's calls may be running or nested at once. Calls that it has sent
    /// and that have not started do not count.
    #[must_use]
    pub const fn max_calls(self, max_calls: usize) -> Self {
        Self { max_calls, ..self }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self::new()
    }
}
