//! What can go wrong on a port.

use crate::platform::PlatformError;

/// Why an operation on a port failed, or why a port has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RingError {
    /// The ring is full, or nothing has arrived, and the caller would not wait.
    #[error("the port is not ready")]
    WouldBlock,
    /// The time ran out. The port is still usable.
    #[error("timed out waiting for the peer")]
    TimedOut,
    /// The doorbell was interrupted. The port is still usable.
    #[error("interrupted while waiting for the peer")]
    Interrupted,
    /// Nothing was sent, because the message is too long.
    #[error("a message of {len} bytes is over the limit of {limit}")]
    TooLarge {
        /// The message's length.
        len: usize,
        /// The port's limit; or, for a caller that would not wait, half of the ring.
        limit: usize,
    },
    /// No request awaits a reply, so none can come.
    #[error("no request is in flight")]
    NothingInFlight,
    /// The server answered a call with an error. The port is still usable.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The port was closed in good order.
    #[error("the port is closed")]
    Closed,
    /// The peer died, or let go of the port without closing it.
    #[error("the peer is gone")]
    PeerGone,
    /// The peer broke the protocol, and is disconnected.
    #[error("the peer broke the ring protocol: {0}")]
    Violation(#[from] Violation),
    /// There was no memory for a message.
    #[error(transparent)]
    Platform(#[from] PlatformError),
    /// This process is the child of a `fork`, and the handle is its parent's.
    #[cfg(not(target_os = "none"))]
    #[error("the ring belongs to the process that this one was forked from")]
    Inherited,
    /// The program closed a descriptor that the port or the server needs.
    #[cfg(not(target_os = "none"))]
    #[error("the program has closed a descriptor that belonged to jitport")]
    LostDescriptor,
    /// A handler waited for its own server, which cannot go on until it returns. The port is still
    /// usable, as after a timeout.
    #[cfg(not(target_os = "none"))]
    #[error("a handler cannot wait for its own server")]
    OwnServer,
}

/// The cases of [`RingError`] with which a wait can end. One byte keeps the waiting code small.
pub(super) enum WaitError {
    WouldBlock,
    TimedOut,
    Interrupted,
    PeerGone,
}

impl From<WaitError> for RingError {
    fn from(error: WaitError) -> Self {
        match error {
            WaitError::WouldBlock => Self::WouldBlock,
            WaitError::TimedOut => Self::TimedOut,
            WaitError::Interrupted => Self::Interrupted,
            WaitError::PeerGone => Self::PeerGone,
        }
    }
}

/// A server's error reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// No handler knows this opcode.
    #[error("no handler knows opcode {0}")]
    Unhandled(u32),
    /// The handler failed the request with this code of its own.
    #[error("the handler failed with code {0}")]
    Failed(u32),
    /// The handler ran, but its reply is over the port's limit.
    #[error("the reply is over the port's limit of {limit} bytes")]
    #[non_exhaustive]
    ReplyTooLarge {
        /// The most bytes in a message.
        limit: u32,
    },
    /// The request's [`Deferred`](super::Deferred) was dropped, or its handler panicked.
    #[error("the server dropped the request unanswered")]
    Unanswered,
}

/// How a peer broke the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Violation {
    /// A record is too short for its kind, or does not fit where it lies.
    #[error("a record has an impossible length")]
    RecordLength,
    /// A record is of no kind that this side takes at this point.
    #[error("a record is of an unexpected kind")]
    RecordKind,
    /// A message is over the port's limit, or longer than it said.
    #[error("a message has an impossible length")]
    MessageLength,
    /// A reply answers no request that is in flight.
    #[error("a reply answers no request")]
    Ticket,
    /// A word that says how far the peer has read, or whether it has closed, holds nonsense.
    #[error("a control word holds nonsense")]
    ControlWord,
}
