//! Recognizing the end of an executor, and mapping its backtrace to the module's functions.

use jitport::controller::ControllerError;
use jitport::{Addr, Cause, Report};

use super::Definition;
use crate::JitError;
use crate::crash::{Crash, report};

/// Why `called` did not return. `locate` gives the definition that an address lies in, and its start.
pub(super) fn explain<'a>(
    called: &str,
    ending: ControllerError,
    host_failure: Option<String>,
    locate: impl Fn(Addr) -> Option<(&'a Definition, Addr)>,
) -> Crash {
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
        source = object.metadata.sources.iter().find(|it| it.0.contains(&offset)).map(|it| it.1);
        trap = object.metadata.traps.iter().find(|it| has_trapped && it.0 == offset).map(|it| it.1);
    }
    let callers = frames.map(|(_, definition, _)| definition.name.to_string()).collect();
    Crash { function: function.into(), callers, source, trap, host_failure, ending }
}

/// Whether the executor is gone after `error`.
pub(super) fn is_fatal(error: &JitError) -> bool {
    matches!(error, JitError::Crashed(_))
        || matches!(error, JitError::Executor(it) if is_ending(it))
}

pub(super) fn is_ending(error: &ControllerError) -> bool {
    use ControllerError::{Died, Disconnected, Interrupted};
    matches!(error, Died(_) | Interrupted | Disconnected(_))
}
