//! What ended an executor, or one call.

use core::fmt;
use core::time::Duration;

use crate::connection::sps::{Decode, DecodeError, Encode};
use crate::platform::Addr;

/// What ended an executor, or one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// A fault, a trap or an abort.
    #[non_exhaustive]
    Signal {
        /// The signal's number.
        number: i32,
        /// The address that faulted, if the CPU raised the signal.
        address: Option<Addr>,
    },
    /// A thread ran out of stack.
    #[non_exhaustive]
    StackOverflow {
        /// The address that faulted.
        address: Addr,
    },
    /// JIT'd code called `exit` with this status.
    Exit(i32),
    /// A call ran for longer than this limit.
    CallTimeout(Duration),
    /// The process's resident memory grew past this many bytes.
    MemoryLimit(u64),
    /// The controller cancelled the call.
    Cancelled,
}

impl Cause {
    /// A [`Signal`](Self::Signal).
    pub const fn signal(number: i32, address: Option<Addr>) -> Self {
        Self::Signal { number, address }
    }

    /// A [`StackOverflow`](Self::StackOverflow).
    pub const fn stack_overflow(address: Addr) -> Self {
        Self::StackOverflow { address }
    }
}

/// The signals that an executor reports, by Linux's numbers, and their names.
pub const FATAL_SIGNALS: [(i32, &str); 7] = [
    (11, "SIGSEGV"),
    (7, "SIGBUS"),
    (4, "SIGILL"),
    (8, "SIGFPE"),
    (5, "SIGTRAP"),
    (6, "SIGABRT"),
    (31, "SIGSYS"),
];

/// This allocates nothing, so that a signal handler can use it.
impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Signal { number, address } => {
                match FATAL_SIGNALS.iter().find(|signal| signal.0 == number) {
                    Some((_, name)) => f.write_str(name)?,
                    None if number == 2 => f.write_str("SIGINT")?,
                    None => write!(f, "signal {number}")?,
                }
                address.map_or(Ok(()), |address| write!(f, " at address {address}"))
            }
            Self::StackOverflow { address } => write!(f, "stack overflow at address {address}"),
            Self::Exit(status) => write!(f, "JIT'd code called exit({status})"),
            Self::CallTimeout(limit) => write!(f, "a call ran past the call timeout of {limit:?}"),
            Self::MemoryLimit(limit) => {
                write!(f, "resident memory grew past the memory limit of {limit} bytes")
            }
            Self::Cancelled => f.write_str("the call was cancelled"),
        }
    }
}

/// Every cause is encoded as a kind, a number and an optional address.
impl Encode for Cause {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        let fields: (u8, u64, _) = match *self {
            Self::Signal { number, address } => (0, number as u64, address),
            Self::StackOverflow { address } => (1, 0, Some(address)),
            Self::Exit(status) => (2, status as u64, None),
            Self::CallTimeout(limit) => (3, limit.as_nanos().try_into().unwrap_or(u64::MAX), None),
            Self::MemoryLimit(limit) => (4, limit, None),
            Self::Cancelled => (5, 0, None),
        };
        fields.encode(put);
    }
}

impl Decode<'_> for Cause {
    fn decode(input: &mut &[u8]) -> Result<Self, DecodeError> {
        match <(u8, u64, Option<Addr>)>::decode(input)? {
            (0, number, address) => Ok(Self::Signal { number: number as i32, address }),
            (1, _, Some(address)) => Ok(Self::StackOverflow { address }),
            (2, status, _) => Ok(Self::Exit(status as i32)),
            (3, nanos, _) => Ok(Self::CallTimeout(Duration::from_nanos(nanos))),
            (4, limit, _) => Ok(Self::MemoryLimit(limit)),
            (5, _, _) => Ok(Self::Cancelled),
            _ => Err(DecodeError::Invalid("an unknown cause")),
        }
    }
}
