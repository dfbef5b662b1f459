//! The end of an executor, in the module's own names.

use std::fmt;

use cranelift_codegen::ir::{SourceLoc, TrapCode};
use jitport::controller::ControllerError as Ending;
use jitport::{Addr, Cause, Report};

use super::Definition;
use crate::JitError;
use crate::error::shown;

/// Why a call of an [`IsolatedModule`](super::IsolatedModule) did not return.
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
    /// How the executor ended. For a fault or a limit, this has its report.
    pub ending: Ending,
}

impl Crash {
    /// `locate` gives the definition that an address lies in, and its start.
    pub(super) fn new<'a>(
        called: &str,
        ending: Ending,
        host_failure: Option<String>,
        locate: impl Fn(Addr) -> Option<(&'a Definition, Addr)>,
    ) -> Self {
        let report = report(&ending);
        let stack = report.iter().flat_map(|report| &report.backtrace).enumerate();
        let mut frames = stack.filter_map(|(depth, frame)| {
            // A return address may lie just past its call's function or source location.
            let inside = Addr::new(frame.address.get().checked_sub((depth > 0).into())?);
            let (definition, start) = locate(inside)?;
            Some((depth, definition, u32::try_from(inside.get() - start.get()).ok()?))
        });
        let (mut function, mut source, mut trap) = (called, None, None);
        if let Some((depth, Definition { name, object, .. }, offset)) = frames.next() {
            let by_cpu = |it: &Report| matches!(it.cause, Cause::Signal { address: Some(_), .. });
            let has_trapped = depth == 0 && report.is_some_and(by_cpu);
            function = name;
            source = object.notes.sources.iter().find(|it| it.0.contains(&offset)).map(|it| it.1);
            trap =
                object.notes.traps.iter().find(|it| has_trapped && it.0 == offset).map(|it| it.1);
        }
        let callers = frames.map(|(_, definition, _)| definition.name.to_string()).collect();
        Self { function: function.into(), callers, source, trap, host_failure, ending }
    }

    /// What the executor said had ended it: a signal, a stack overflow, `exit` or a limit.
    pub fn cause(&self) -> Option<Cause> {
        report(&self.ending).map(|report| report.cause)
    }
}

impl fmt::Display for Crash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.host_failure, self.trap, self.cause(), &self.ending) {
            (Some(failure), ..) => write!(f, "{},", shown(failure))?,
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
        write!(f, " in {}", shown(&self.function))?;
        self.source.map_or(Ok(()), |source| write!(f, " at {source}"))?;
        match self.callers.iter().find(|caller| **caller != self.function) {
            Some(caller) => write!(f, ", called from {}", shown(caller)),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Crash {}

fn report(ending: &Ending) -> Option<&Report> {
    if let Ending::Died(death) = ending { death.report.as_ref() } else { None }
}

/// Whether the executor is gone after `error`.
pub(super) fn is_fatal(error: &JitError) -> bool {
    matches!(error, JitError::Crashed(_))
        || matches!(error, JitError::Executor(it) if is_ending(it))
}

pub(super) fn is_ending(error: &Ending) -> bool {
    matches!(error, Ending::Died(_) | Ending::Interrupted | Ending::Disconnected(_))
}
