//! How a server is set up, and whom it lets in.

use std::fmt;

use jitport_core::ports::ring::Limits;

use crate::ring::Credentials;

/// The settings of a [`Server`](super::Server).
#[must_use]
pub struct Options {
    pub(super) limits: Limits,
    pub(super) max_clients: usize,
    pub(super) admit: Box<dyn Fn(Credentials) -> bool + Send>,
}

impl Options {
    /// The defaults, which each method names.
    pub fn new() -> Self {
        Self {
            limits: Limits::new().loan_len(4 << 20),
            max_clients: 4096,
            admit: Box::new(Credentials::is_same_user),
        }
    }

    /// Sets the bytes in each of a port's two rings: a power of two from 128 to 1 GiB. The default
    /// is 512 KiB.
    pub fn ring_len(self, ring_len: usize) -> Self {
        Self { limits: self.limits.ring_len(ring_len), ..self }
    }

    /// Sets the most bytes in a message or a reply. The default is 64 MiB.
    ///
    /// It can be anything below 4 GiB.
    pub fn max_message(self, max_message: u32) -> Self {
        Self { limits: self.limits.max_message(max_message), ..self }
    }

    /// Sets a port's room, in each direction, for messages that are written in place: a multiple of
    /// 64 bytes up to 512 MiB. The default is 4 MiB. It takes memory as it is first written.
    pub fn loan_len(self, loan_len: usize) -> Self {
        Self { limits: self.limits.loan_len(loan_len), ..self }
    }

    /// Sets the most clients at one time. Each takes up to two descriptors. The default is 4,096.
    pub fn max_clients(self, max_clients: usize) -> Self {
        Self { max_clients, ..self }
    }

    /// Sets who may attach through a listener. The default is [`Credentials::is_same_user`].
    pub fn admit(self, admit: impl Fn(Credentials) -> bool + Send + 'static) -> Self {
        Self { admit: Box::new(admit), ..self }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("limits", &self.limits)
            .field("max_clients", &self.max_clients)
            .finish_non_exhaustive()
    }
}
