//! Why an executor's process ended, as the executor itself tells it.

use std::fmt;
use std::time::Duration;

use jitport_core::Escaped;
use jitport_core::connection::sps::{Decode, DecodeError, Encode};
use jitport_core::platform::Addr;

/// An executor's last words: what ended it, and where its code was.
///
/// It displays as one line, and with `{:#}` as that line and a backtrace.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// What happened.
    pub cause: Cause,
    /// The stack of the thread that it happened on, innermost first. It may be empty.
    pub backtrace: Vec<StackFrame>,
}

/// What ended an executor.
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
}

/// One call on a stack.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StackFrame {
    /// The instruction: the one that was running, or a return address.
    pub address: Addr,
    /// The start of the JIT'd segment that holds it, if one does.
    pub allocation: Option<Addr>,
    /// The name and start of its function, if they are known.
    pub function: Option<(String, Addr)>,
    /// Its file and line, if the controller registered a debug object that has them.
    pub source: Option<(String, u32)>,
    /// The path and base address of the program or library that holds it, if one does.
    pub library: Option<(String, Addr)>,
}

impl Report {
    /// The innermost frame of JIT'd code, or else the innermost frame.
    pub fn culprit(&self) -> Option<&StackFrame> {
        self.backtrace.iter().find(|frame| frame.allocation.is_some()).or(self.backtrace.first())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.cause)?;
        if let Some(frame) = self.culprit() {
            write!(f, " in {frame}")?;
        }
        if f.alternate() && !self.backtrace.is_empty() {
            f.write_str("\nbacktrace:")?;
            for (depth, frame) in self.backtrace.iter().enumerate() {
                write!(f, "\n  #{depth:<2} {:#014x} {frame}", frame.address.get())?;
            }
        }
        Ok(())
    }
}

/// The signals that an executor reports.
pub(crate) const FATAL_SIGNALS: [(i32, &str); 7] = [
    (libc::SIGSEGV, "SIGSEGV"),
    (libc::SIGBUS, "SIGBUS"),
    (libc::SIGILL, "SIGILL"),
    (libc::SIGFPE, "SIGFPE"),
    (libc::SIGTRAP, "SIGTRAP"),
    (libc::SIGABRT, "SIGABRT"),
    (libc::SIGSYS, "SIGSYS"),
];

/// This allocates nothing, so that a signal handler can use it.
impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Signal { number, address } => {
                match FATAL_SIGNALS.iter().find(|signal| signal.0 == number) {
                    Some((_, name)) => f.write_str(name)?,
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
        }
    }
}

impl fmt::Display for StackFrame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |text: &str| Escaped(text.as_bytes()).to_string();
        let offset = |start: &Addr| self.address.get().wrapping_sub(start.get());
        match (&self.function, &self.allocation, &self.library) {
            (Some((name, start)), _, _) => write!(f, "{}+{:#x}", text(name), offset(start))?,
            (_, Some(start), _) => write!(f, "allocation {start}+{:#x}", offset(start))?,
            (_, _, Some((path, base))) => return write!(f, "{}+{:#x}", text(path), offset(base)),
            _ => write!(f, "unknown code at {}", self.address)?,
        }
        match (&self.source, &self.library) {
            (Some((file, line)), _) => write!(f, " at {}:{line}", text(file)),
            (_, Some((path, _))) => write!(f, " ({})", text(path)),
            _ => Ok(()),
        }
    }
}

/// A kind, a number and an optional address, whichever the cause.
impl Encode for Cause {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        let fields: (u8, u64, _) = match *self {
            Self::Signal { number, address } => (0, number as u64, address),
            Self::StackOverflow { address } => (1, 0, Some(address)),
            Self::Exit(status) => (2, status as u64, None),
            Self::CallTimeout(limit) => (3, limit.as_nanos().try_into().unwrap_or(u64::MAX), None),
            Self::MemoryLimit(limit) => (4, limit, None),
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
            _ => Err(DecodeError::Invalid("an unknown cause")),
        }
    }
}

impl Encode for StackFrame {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        (self.address, self.allocation, &self.function, &self.source, &self.library).encode(put);
    }
}

impl Decode<'_> for StackFrame {
    fn decode(input: &mut &[u8]) -> Result<Self, DecodeError> {
        let (address, allocation, function, source, library) = Decode::decode(input)?;
        Ok(Self { address, allocation, function, source, library })
    }
}

impl Encode for Report {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        (self.cause, &self.backtrace).encode(put);
    }
}

impl Decode<'_> for Report {
    fn decode(input: &mut &[u8]) -> Result<Self, DecodeError> {
        Decode::decode(input).map(|(cause, backtrace)| Self { cause, backtrace })
    }
}
