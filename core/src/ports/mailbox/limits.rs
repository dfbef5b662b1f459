//! How much a device may ask of the host.

use core::time::Duration;

/// The limits of a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Limits {
    pub(super) max_ports: u32,
    pub(super) max_stream: u32,
    pub(super) max_buffered: usize,
    pub(super) stall_timeout: Duration,
}

impl Limits {
    /// As many ports as the layout allows, streams of 64 MiB, 1 GiB buffered in all, and a timeout
    /// of 10 seconds for a wave that stalls.
    pub const fn new() -> Self {
        Self {
            max_ports: u32::MAX,
            max_stream: 64 << 20,
            max_buffered: 1 << 30,
            stall_timeout: Duration::from_secs(10),
        }
    }

    /// Sets the most ports for one image. With fewer than the device has resident waves, a wave can
    /// wait for ever for a port whose holder cannot run.
    pub const fn max_ports(self, max_ports: u32) -> Self {
        Self { max_ports, ..self }
    }

    /// Sets the most bytes that are taken from one lane in one stream.
    pub const fn max_stream(self, max_stream: u32) -> Self {
        Self { max_stream, ..self }
    }

    /// Sets the most bytes that the [claims](super::Claim) of all open exchanges hold together.
    pub const fn max_buffered(self, max_buffered: usize) -> Self {
        Self { max_buffered, ..self }
    }

    /// Sets how long a drain, or a handler that blocks, waits for a wave.
    pub const fn patience(self, stall_timeout: Duration) -> Self {
        Self { stall_timeout, ..self }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self::new()
    }
}

/// What [`Limits::patience`] has set.
pub const fn stall_timeout(limits: Limits) -> Duration {
    limits.stall_timeout
}
