//! How connections end, and how calls fail.

use core::fmt;

use crate::platform::{Platform, PlatformError};
use crate::{Errors, Text};

/// Why a connection ended.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Ending<P: Platform> {
    /// One side sent a Hangup that held no error.
    #[error("the connection was hung up")]
    Hangup,
    /// The peer sent a Hangup with this error.
    #[error("the peer hung up with an error: {0}")]
    PeerError(Text<P>),
    /// The peer closed between two frames, with no Hangup. Released LLVMs always end this way.
    #[error("the peer closed the connection")]
    Closed,
    /// The peer broke the protocol or a limit.
    #[error(transparent)]
    Violation(#[from] Violation),
    /// The platform refused memory that the connection needed.
    #[error("no memory for a message: {0}")]
    Platform(#[from] PlatformError),
    /// This side could not go on.
    #[error("{0}")]
    Failed(Text<P>),
}

impl<P: Platform> Ending<P> {
    /// Whether the connection ended as it should.
    pub fn is_clean(&self) -> bool {
        matches!(self, Self::Hangup | Self::Closed)
    }
}

/// What a peer did wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says it")]
pub enum Violation {
    #[error("a frame claims {size} bytes, fewer than its own header")]
    #[non_exhaustive]
    FrameTooShort { size: u64 },
    #[error("a frame claims {size} bytes, over the frame size limit of {limit}")]
    #[non_exhaustive]
    FrameTooLong { size: u64, limit: usize },
    #[error("a frame has the unknown opcode {0}")]
    UnknownOpcode(u64),
    #[error("the peer closed the connection inside a frame")]
    EndInsideFrame,
    #[error("the peer closed the connection without a Hangup, so it has probably died")]
    MissingHangup,
    #[error("a Hangup does not hold a well-formed error")]
    MalformedHangup,
    #[error("a Setup came where none belongs")]
    UnexpectedSetup,
    #[error("the first message is not a well-formed Setup")]
    MissingSetup,
    #[error("a Result has the sequence number {0}, which no pending call has")]
    UnexpectedResult(u64),
    #[error("a Result is of the unknown kind {0}")]
    UnknownResultKind(u64),
    #[error("more calls are running at once than the concurrent call limit of {limit}")]
    #[non_exhaustive]
    TooManyCalls { limit: usize },
    #[error("the peer has left more than {limit} bytes of results unread")]
    #[non_exhaustive]
    NotReading { limit: usize },
}

/// Why a call to the peer has no result.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CallError<P: Platform> {
    /// The peer answered with an out-of-band error.
    #[error("{0}")]
    OutOfBand(Text<P>),
    /// The connection ended first.
    #[error("no result came, because {0}")]
    Ended(Ending<P>),
    /// The arguments are over the frame size limit, so the call was not sent.
    #[error("{len} bytes of arguments and a header are over the frame size limit of {limit}")]
    #[non_exhaustive]
    TooLong {
        /// The length of the arguments.
        len: usize,
        /// The limit.
        limit: usize,
    },
    /// The platform refused memory for the call, which was not sent.
    #[error(transparent)]
    Platform(#[from] PlatformError),
}

/// The result of serving one connection.
#[derive(Debug)]
#[must_use]
#[non_exhaustive]
pub struct Outcome<P: Platform> {
    /// Why the connection ended.
    pub ending: Ending<P>,
    /// How many calls were still running when the wait for them ran out.
    pub calls_left_running: usize,
    /// The errors of the services as they shut down.
    pub shutdown: Result<(), Errors<Text<P>, P>>,
}

impl<P: Platform> Outcome<P> {
    /// Whether nothing went wrong.
    pub fn is_clean(&self) -> bool {
        self.ending.is_clean() && self.calls_left_running == 0 && self.shutdown.is_ok()
    }
}

impl<P: Platform> fmt::Display for Outcome<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.ending)?;
        match self.calls_left_running {
            0 => {}
            1 => f.write_str("; 1 call was still running")?,
            count => write!(f, "; {count} calls were still running")?,
        }
        self.shutdown
            .as_ref()
            .map_or_else(|errors| write!(f, "; at shutdown: {errors}"), |()| Ok(()))
    }
}
