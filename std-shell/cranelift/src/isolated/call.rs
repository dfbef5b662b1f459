//! A call in flight, and what its failure means in the module's own names.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use cranelift_codegen::data_value::DataValue;
use jitport::connection::sps::DecodeError;
use jitport::controller::ControllerError;
use jitport::internal::isolation::{Call, CallFailure, Canceller};
use jitport::{Addr, Cause, Report};

use super::executor::Executor;
use super::handles::{Handle, signature};
use super::values::Slots;
use crate::JitError;
use crate::crash::{Crash, report};

type Outcome = Result<Result<Vec<DataValue>, DecodeError>, CallFailure>;

/// A call that has begun. [`wait`](Self::wait) for it, or await it on any async executor.
///
/// Dropping it cancels it, and does not wait. Whatever is freed or unmapped before it has stopped
/// stays until then. Awaiting it takes no thread of this process.
#[must_use = "dropping it cancels the call"]
pub struct IsolatedCall {
    call: Call,
    executor: Arc<Executor>,
    function: Handle,
}

impl IsolatedCall {
    pub(super) fn new(call: Call, executor: Arc<Executor>, function: Handle) -> Self {
        Self { call, executor, function }
    }

    /// Stops it with [`Cause::CallTimeout`] once `limit` has passed. The earliest limit holds.
    ///
    /// The launcher's `call_timeout` still applies. Only that one leaves out the time spent waiting
    /// for a CPU, so on a busy host a longer limit here may run out first.
    pub fn timeout(self, limit: Duration) -> Self {
        if let Some(deadline) = Instant::now().checked_add(limit) {
            self.call.stop_at(deadline, Cause::CallTimeout(limit));
        }
        self
    }

    /// The same, at a given time.
    pub fn deadline(self, deadline: Instant) -> Self {
        self.timeout(deadline.saturating_duration_since(Instant::now()))
    }

    /// A way for any thread to cancel it.
    pub fn canceller(&self) -> Canceller {
        self.call.canceller()
    }

    /// Waits for its results.
    ///
    /// # Errors
    ///
    /// [`JitError::Crashed`] if it trapped, was stopped or ended the executor, and
    /// [`JitError::Bystander`] if something else ended that.
    pub fn wait(mut self) -> Result<Vec<DataValue>, JitError> {
        let returns = &signature(&self.function.item).returns;
        let outcome = self.call.wait(|results| Slots::unpack(results, returns));
        self.finish(outcome)
    }

    fn finish(&self, outcome: Outcome) -> Result<Vec<DataValue>, JitError> {
        let results = outcome.map_err(|failure| self.explain(failure));
        let results =
            results.inspect_err(|it| self.function.supervisor.forget_if_ended(&self.executor, it));
        Ok(results?.map_err(ControllerError::from)?)
    }

    fn explain(&self, failure: CallFailure) -> JitError {
        let is_abandoned = matches!(failure, CallFailure::Abandoned(_));
        let (ending, stopped_for, host_failure) = match failure {
            CallFailure::Other(ending) if ending.is_ending() => return JitError::Bystander(ending),
            CallFailure::Other(error) => return error.into(),
            CallFailure::Stopped { report, failed_callback } => {
                (ControllerError::Stopped(report), None, failed_callback.map(|it| Slots::text(&it)))
            }
            CallFailure::Abandoned(cause) => {
                (ControllerError::Stopped(Report::new(cause, Vec::new()).into()), None, None)
            }
            CallFailure::Fatal(ending, cause) => {
                (ending, cause, self.executor.host_failure.get().cloned())
            }
        };
        let report = report(&ending);
        let stack = report.iter().flat_map(|report| &report.backtrace).enumerate();
        let mut frames = stack.filter_map(|(depth, frame)| {
            // A return address may lie just past its call's function or source location.
            let inside = Addr::new(frame.address.get().checked_sub((depth > 0).into())?);
            Some((depth, self.executor.locate(inside)?))
        });
        let (mut function, mut source, mut trap) = (self.function.name().into(), None, None);
        if let Some((depth, (definition, offset))) = frames.next() {
            let by_cpu = |it: &Report| match it.cause {
                Cause::Signal { address, .. } => address.is_some() || !ending.is_ending(),
                _ => false,
            };
            let has_trapped = depth == 0 && report.is_some_and(by_cpu);
            let metadata = &definition.object.metadata;
            function = definition.name.to_string();
            source = metadata.sources.iter().find(|it| it.0.contains(&offset)).map(|it| it.1);
            trap = metadata.traps.iter().find(|it| has_trapped && it.0 == offset).map(|it| it.1);
        }
        let callers = frames.map(|(_, (definition, _))| definition.name.to_string()).collect();
        let crash = Crash {
            function,
            callers,
            source,
            trap,
            host_failure,
            is_abandoned,
            ending,
            stopped_for,
        };
        JitError::Crashed(Box::new(crash))
    }
}

impl Future for IsolatedCall {
    type Output = Result<Vec<DataValue>, JitError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { call, function, .. } = &mut *self;
        let returns = &signature(&function.item).returns;
        let outcome = call.poll(context, |results| Slots::unpack(results, returns));
        outcome.map(|outcome| self.finish(outcome))
    }
}

impl fmt::Debug for IsolatedCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("IsolatedCall").field(&self.function.name()).finish()
    }
}

impl JitError {
    /// Whether the executor is gone.
    pub(super) fn is_ending(&self) -> bool {
        match self {
            Self::Crashed(crash) => crash.is_fatal(),
            Self::Bystander(error) | Self::Executor(error) => error.is_ending(),
            _ => false,
        }
    }
}
