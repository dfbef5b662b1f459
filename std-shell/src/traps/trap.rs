//! Why a call did not return.

use std::fmt;

use crate::{Addr, PlatformError};

/// The most callers that a [`Trap`] lists.
pub const MAX_CALLERS: usize = 64;

/// Why a call did not return, and where it was.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trap {
    /// What ended it.
    pub kind: TrapKind,
    /// The instruction that faulted, or that would have run next. `None` if the call never started.
    /// For a call to an address that has no code, it is the last byte of that call.
    pub pc: Option<Addr>,
    /// The return addresses in compiled code, innermost first, and at most [`MAX_CALLERS`]. They
    /// are right only if that code keeps frame pointers.
    pub callers: Vec<Addr>,
    /// Whether a host function that compiled code had called was skipped. `None` if the stack could
    /// not be read that far.
    pub skipped_host_frames: Option<bool>,
}

/// What ended a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TrapKind {
    /// An instruction faulted.
    #[non_exhaustive]
    Fault {
        /// `SIGSEGV`, `SIGBUS`, `SIGILL`, `SIGFPE` or `SIGTRAP`.
        signal: i32,
        /// The address that a load or store could not reach, if the CPU gave one.
        address: Option<Addr>,
    },
    /// Compiled code ran out of stack.
    StackOverflow,
    /// A [`Stopper`](super::Stopper) stopped it, or a call that it is nested in.
    Stopped,
    /// Its deadline passed, or that of a call that it is nested in.
    TimedOut,
    /// It never started, because the system refused this thread a signal stack or a timer.
    Refused(PlatformError),
}

impl Trap {
    #[cold]
    pub(super) fn before_start(kind: TrapKind) -> Self {
        Self { kind, pc: None, callers: Vec::new(), skipped_host_frames: Some(false) }
    }
}

impl fmt::Display for TrapKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Fault { address: Some(address), .. } => write!(f, "bad access to {address}"),
            Self::Fault { signal: libc::SIGILL, .. } => f.write_str("illegal instruction"),
            Self::Fault { signal: libc::SIGFPE, .. } => f.write_str("arithmetic fault"),
            Self::Fault { signal: libc::SIGTRAP, .. } => f.write_str("breakpoint"),
            Self::Fault { .. } => f.write_str("bad access"),
            Self::StackOverflow => f.write_str("stack overflow"),
            Self::Stopped => f.write_str("stopped"),
            Self::TimedOut => f.write_str("timed out"),
            Self::Refused(error) => write!(f, "cannot catch traps: {error}"),
        }
    }
}

impl fmt::Display for Trap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        self.pc.map_or(Ok(()), |pc| write!(f, " in code at {pc}"))?;
        if self.skipped_host_frames == Some(true) {
            f.write_str("; host frames were skipped")?;
        }
        Ok(())
    }
}

impl std::error::Error for Trap {}
