//! Why an isolated call failed, in the module's own names.

use std::fmt;

use cranelift_codegen::ir::{SourceLoc, TrapCode};
use jitport::controller::ControllerError;
use jitport::internal::Escaped;
use jitport::{Cause, Report};

/// Why a call of an [`IsolatedModule`](crate::IsolatedModule) did not return.
///
/// It displays as one line, such as `trap int_divz in divide, called from average`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Crash {
    /// The module's innermost function on the stack. Where the executor could not say, it is the
    /// one that was called.
    pub function: String,
    /// The module's other functions on the stack, innermost first. A deep one is cut short.
    pub callers: Vec<String>,
    /// The source location that the IR gave the instruction in `function`.
    pub source: Option<SourceLoc>,
    /// The trap code of the instruction, if that is what trapped.
    pub trap: Option<TrapCode>,
    /// What went wrong in a host function, if that is the cause.
    pub host_failure: Option<String>,
    /// Whether the call was still in native code or a host function a second after it should have
    /// stopped. It stops when that returns, and until then may go on using its memory.
    pub is_abandoned: bool,
    /// How the executor ended, or `Stopped` if it carries on. For a fault or a limit, this has the
    /// executor's report.
    pub ending: ControllerError,
    /// Why the call was to stop, if only ending the executor could do that.
    pub(crate) stopped_for: Option<Cause>,
}

impl Crash {
    /// What ended the call: a signal, a stack overflow, `exit`, a limit or a cancellation.
    pub fn cause(&self) -> Option<Cause> {
        report(&self.ending).map(|report| report.cause).or(self.stopped_for)
    }

    /// Whether the executor has ended too, and its data with it.
    pub fn is_fatal(&self) -> bool {
        self.ending.is_ending()
    }
}

impl fmt::Display for Crash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.host_failure, self.trap, self.cause(), &self.ending) {
            (Some(failure), ..) => write!(f, "{},", Escaped(failure.as_bytes()))?,
            (
                _,
                Some(trap),
                Some(fault @ Cause::Signal { number: libc::SIGSEGV | libc::SIGBUS, .. }),
                _,
            ) => {
                write!(f, "trap {trap} ({fault})")?;
            }
            (_, Some(trap), ..) => write!(f, "trap {trap}")?,
            (_, _, Some(cause), _) => write!(f, "{cause}")?,
            (.., ending) => write!(f, "{ending},")?,
        }
        write!(f, " in {}", Escaped(self.function.as_bytes()))?;
        self.source.map_or(Ok(()), |source| write!(f, " at {source}"))?;
        if let Some(caller) = self.callers.iter().find(|caller| **caller != self.function) {
            write!(f, ", called from {}", Escaped(caller.as_bytes()))?;
        }
        if self.is_abandoned {
            f.write_str(", which may still be running")?;
        }
        Ok(())
    }
}

impl std::error::Error for Crash {}

pub(crate) fn report(ending: &ControllerError) -> Option<&Report> {
    match ending {
        ControllerError::Died(death) => death.report.as_ref(),
        ControllerError::Stopped(report) => Some(report),
        _ => None,
    }
}
