//! How a server is set up.

use std::fmt;
use std::time::Duration;

use jitport_core::ports::mailbox::{Event, Limits};

use super::log;

/// The settings of a [`Server`](super::Server).
#[must_use]
pub struct Options {
    pub(super) limits: Limits,
    pub(super) log: Box<dyn Fn(Event<'_>) + Send + Sync>,
    pub(super) joins_liboffload: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl Options {
    /// The defaults, which each method names.
    pub fn new() -> Self {
        Self { limits: Limits::new(), log: Box::new(log::rate_limited()), joins_liboffload: true }
    }

    /// Sets the most ports for one image. By default there is one for each resident wave, up to the
    /// layout's limit. With fewer, a wave can wait for ever for a port whose holder cannot run.
    pub fn max_ports(self, max_ports: u32) -> Self {
        Self { limits: self.limits.max_ports(max_ports), ..self }
    }

    /// Sets the most bytes that are taken from one lane in one stream. The default is 64 MiB.
    ///
    /// It can be anything below 4 GiB. Each packet of a stream costs a round trip.
    pub fn max_stream(self, max_stream: u32) -> Self {
        Self { limits: self.limits.max_stream(max_stream), ..self }
    }

    /// Sets the most bytes that all open exchanges hold together, beyond 16 KiB each. The default is
    /// 1 GiB. See [`Claim`](crate::device::Claim).
    pub fn max_buffered(self, max_buffered: usize) -> Self {
        Self { limits: self.limits.max_buffered(max_buffered), ..self }
    }

    /// Sets how long `flush`, `detach`, `stop` or a handler that blocks waits for a wave.
    /// The default is 10 seconds.
    pub fn patience(self, patience: Duration) -> Self {
        Self { limits: self.limits.patience(patience), ..self }
    }

    /// Sets the function that hears of unknown opcodes and other trouble, on the thread that
    /// serves. The default gives up to ten lines a second to the `log` crate's logger, or to
    /// standard error if there is none.
    pub fn log(self, log: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        Self { log: Box::new(log), ..self }
    }

    /// Sets whether, in a process that has LLVM's liboffload, the handlers are given to its server
    /// in place of starting one. By default they are. Turn it off to serve images that were loaded
    /// without liboffload.
    pub fn join_liboffload(self, joins_liboffload: bool) -> Self {
        Self { joins_liboffload, ..self }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("limits", &self.limits)
            .field("joins_liboffload", &self.joins_liboffload)
            .finish_non_exhaustive()
    }
}
