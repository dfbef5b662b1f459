//! Calls over shared memory. The functions in `client` and `server` are the same in both libraries.
//! They use `ports`, which is `sockets` with `std` and `memory` without.

pub mod handler;
pub mod server;

pub mod client;

#[cfg(not(feature = "std"))]
pub mod memory;
#[cfg(feature = "std")]
pub mod sockets;
#[cfg(feature = "std")]
pub mod stream;
mod tsan;

use core::time::Duration;

use jitport_core::ports::Wait;
use jitport_core::ports::ring::{Refusal, RingError};

#[cfg(not(feature = "std"))]
use self::memory as ports;
#[cfg(feature = "std")]
use self::sockets as ports;
use crate::status::*;

/// A timeout that never ends. A timeout of zero does not wait at all.
pub const JITPORT_FOREVER: u64 = 0xffff_ffff_ffff_ffff;

fn wait(timeout_ns: u64) -> Wait {
    match timeout_ns {
        0 => Wait::Never,
        JITPORT_FOREVER => Wait::Forever,
        _ => Wait::For(Duration::from_nanos(timeout_ns)),
    }
}

fn stopped() -> Failure {
    Failure::new(JITPORT_ERROR_CLOSED, "the server has stopped")
}

fn status_for(error: RingError) -> jitport_status {
    match error {
        RingError::WouldBlock | RingError::TimedOut | RingError::Interrupted => {
            JITPORT_ERROR_TIMED_OUT
        }
        RingError::TooLarge { .. } | RingError::Refused(Refusal::ReplyTooLarge { .. }) => {
            JITPORT_ERROR_OVER_LIMIT
        }
        RingError::NothingInFlight => JITPORT_ERROR_INVALID,
        RingError::Refused(Refusal::Unhandled(_)) => JITPORT_ERROR_UNHANDLED,
        RingError::Refused(_) => JITPORT_ERROR_FAILED,
        RingError::Closed => JITPORT_ERROR_CLOSED,
        RingError::Platform(_) => JITPORT_ERROR_NO_MEMORY,
        #[cfg(feature = "std")]
        RingError::Inherited | RingError::LostDescriptor => JITPORT_ERROR_REFUSED,
        #[cfg(feature = "std")]
        RingError::OwnServer => JITPORT_ERROR_BUSY,
        _ => JITPORT_ERROR_PEER,
    }
}

impl From<RingError> for Failure {
    fn from(error: RingError) -> Self {
        match error {
            RingError::Platform(cause) => cause.into(),
            _ => Self::new(status_for(error), error),
        }
    }
}
