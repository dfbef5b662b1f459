//! Calls that are begun, and later waited for, stopped or dropped.

use std::any::Any;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Instant;
use std::{fmt, io, thread};

use jitport_core::connection::sps::{Decode, DecodeError, Encode};
use jitport_core::internal::Escaped;
use jitport_core::platform::Addr;

use super::IsolatedExecutor;
use super::stops::{Overdue, Stops};
use crate::controller::{ControllerError, Pending, Remote};
use crate::executor::isolation::protocol::{Outcome, Request, names};
use crate::signals::with_signals_blocked;
use crate::{Cause, Report};

/// What one executor's calls share.
pub(super) struct Calls {
    pub(super) remote: Remote,
    /// The addresses of [`names::CALL`] and [`names::STOP`].
    pub(super) service: Option<(Addr, Addr)>,
    pub(super) stops: Stops,
    /// The call for whose sake the executor was interrupted.
    pub(super) interrupted_for: OnceLock<(u64, Cause)>,
    next_id: AtomicU64,
    in_flight: AtomicUsize,
    had_one_call: OnceLock<bool>,
}

impl Calls {
    pub(super) fn start(remote: &Remote) -> io::Result<Arc<Self>> {
        let this = Arc::new(Self {
            remote: remote.clone(),
            service: remote.symbol(names::CALL).zip(remote.symbol(names::STOP)),
            stops: Stops::default(),
            interrupted_for: OnceLock::new(),
            next_id: AtomicU64::new(0),
            in_flight: AtomicUsize::new(0),
            had_one_call: OnceLock::new(),
        });
        let (calls, thread) =
            (Arc::clone(&this), thread::Builder::new().name("jitport-stops".into()));
        with_signals_blocked(|| thread.spawn(move || calls.stops.run(&calls)))?;
        Ok(this)
    }

    /// Whether just one call was in flight when the executor ended. The first call to learn of that
    /// end must ask this before it stops counting as in flight.
    fn had_one_call(&self) -> bool {
        *self.had_one_call.get_or_init(|| self.in_flight.load(Relaxed) == 1)
    }

    /// Whether the call `id` has caused `ending`, as far as anything shows.
    fn is_to_blame(&self, id: u64, ending: &ControllerError) -> bool {
        let had_one_call = self.had_one_call();
        let report = if let ControllerError::Died(death) = ending { &death.report } else { &None };
        match (self.interrupted_for.get(), report.as_ref().map(|report| report.cause)) {
            (Some(&(culprit, _)), None) => culprit == id,
            (_, None | Some(Cause::MemoryLimit(_))) => had_one_call,
            (_, Some(_)) if self.service.is_none() => had_one_call,
            (_, Some(_)) => self.remote.session().culprit.get() == Some(&id),
        }
    }
}

/// A call that the executor has not answered, or whose answer has not been taken.
pub(super) struct InFlight {
    calls: Arc<Calls>,
    pub(super) id: u64,
    pending: Answer,
    /// Its number among the session's orphans, once it is one.
    orphan: Option<u64>,
    /// What must not be freed while the call runs.
    _code: Arc<dyn Any + Send + Sync>,
}

enum Answer {
    OfService(Pending<Outcome>),
    OfWrapper(Pending<Raw<Vec<u8>>>),
}

impl InFlight {
    /// Discards the answer of an orphan, and says whether it had come. It does not wait.
    pub(super) fn discard_answer(&mut self) -> bool {
        let answer = self.wait_unless(&|| true);
        if matches!(&answer, Poll::Ready(Err(error)) if error.is_ending()) {
            self.calls.had_one_call();
        }
        answer.is_ready()
    }

    fn wait_unless(
        &mut self,
        gives_up: &dyn Fn() -> bool,
    ) -> Poll<Result<Outcome, ControllerError>> {
        match &mut self.pending {
            Answer::OfService(pending) => pending.wait_unless(gives_up),
            Answer::OfWrapper(pending) => pending.wait_unless(gives_up).map_ok(Raw::returned),
        }
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Outcome, ControllerError>> {
        match &mut self.pending {
            Answer::OfService(pending) => Pin::new(pending).poll(context),
            Answer::OfWrapper(pending) => Pin::new(pending).poll(context).map_ok(Raw::returned),
        }
    }

    /// Leaves it to [`Stops`].
    fn abandon(mut self) {
        if self.calls.remote.check_process().is_ok() {
            match &mut self.pending {
                Answer::OfService(pending) => pending.forget_task(),
                Answer::OfWrapper(pending) => pending.forget_task(),
            }
            self.orphan = Some(self.calls.remote.session().orphans.add());
            Arc::clone(&self.calls).stops.adopt(self);
        }
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.calls.in_flight.fetch_sub(1, Relaxed);
        self.orphan.into_iter().for_each(|it| self.calls.remote.session().orphans.remove(it));
    }
}

/// A call that has begun. Dropping it cancels it, unless that would end the executor.
pub struct Call {
    /// Absent once it has ended.
    call: Option<InFlight>,
    /// Present once [`Stops`] knows the call.
    overdue: OnceLock<Arc<Overdue>>,
}

const ENDED: &str = "the call has ended";

/// Why a call has no results.
#[derive(Debug)]
pub enum CallFailure {
    /// The executor has stopped it, and carries on.
    Stopped {
        /// Why and where.
        report: Box<Report>,
        /// What a callback answered in the place of results, if that is why.
        failed_callback: Option<Vec<u8>>,
    },
    /// It is in native code, and will be stopped for this cause when it leaves that.
    Abandoned(Cause),
    /// It has ended the executor. There is a cause if that was the only way to stop it.
    Fatal(ControllerError, Option<Cause>),
    /// Anything else, such as an end of the executor that it is not known to have caused.
    Other(ControllerError),
}

impl IsolatedExecutor {
    /// Begins a call of `function` through `trampoline`, and keeps `code` until it has ended.
    ///
    /// With a heap, the trampoline is a `void (void *function, const void *args, void *results)`.
    /// Without, it is a wrapper function that takes the address of `function` and then `args`.
    pub fn begin_call(
        &self,
        [trampoline, function]: [Addr; 2],
        args: &[u8],
        results_len: u32,
        code: Arc<dyn Any + Send + Sync>,
    ) -> Result<Call, ControllerError> {
        let (calls, id) = (Arc::clone(&self.calls), self.calls.next_id.fetch_add(1, Relaxed));
        let pending = match calls.service {
            Some((call, _)) => {
                let request = Request { id, trampoline, function, results_len, args };
                Answer::OfService(self.start(call, request)?)
            }
            None => Answer::OfWrapper(self.start(trampoline, (function, Raw(args)))?),
        };
        calls.in_flight.fetch_add(1, Relaxed);
        let call = Some(InFlight { calls, id, pending, orphan: None, _code: code });
        Ok(Call { call, overdue: OnceLock::new() })
    }
}

impl Call {
    /// Stops the call for `cause` at `deadline`, unless it has an earlier one.
    pub fn stop_at(&self, deadline: Instant, cause: Cause) {
        self.canceller().stop_at(deadline, cause);
    }

    /// A way for any thread to stop the call.
    pub fn canceller(&self) -> Canceller {
        let InFlight { calls, id, .. } = self.call.as_ref().expect(ENDED);
        if calls.remote.check_process().is_ok() {
            self.overdue.get_or_init(|| calls.stops.add(*id));
        }
        Canceller { calls: Arc::clone(calls), id: *id }
    }

    /// Waits for the results. It must not be used afterwards.
    pub fn wait(&mut self) -> Result<Vec<u8>, CallFailure> {
        let (call, overdue) = (self.call.as_mut().expect(ENDED), self.overdue.get());
        if let Some(overdue) = overdue.filter(|_| call.calls.remote.check_process().is_ok()) {
            overdue.begin_waiting(None);
        }
        match call.wait_unless(&|| overdue.is_some_and(|it| it.cause().is_some())) {
            Poll::Ready(answer) => self.finish(answer),
            Poll::Pending => Err(self.abandon_if_overdue().expect("that is why it gave up")),
        }
    }

    /// The same for a task.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Vec<u8>, CallFailure>> {
        let call = self.call.as_mut().expect(ENDED);
        if let Poll::Ready(answer) = call.poll(context) {
            return Poll::Ready(self.finish(answer));
        }
        // A limit or a canceller may be added before the next poll.
        let overdue = self.overdue.get_or_init(|| call.calls.stops.add(call.id));
        overdue.begin_waiting(Some(context.waker()));
        self.abandon_if_overdue().map_or(Poll::Pending, |failure| Poll::Ready(Err(failure)))
    }

    fn abandon_if_overdue(&mut self) -> Option<CallFailure> {
        let cause = self.overdue.get()?.cause()?;
        self.abandon();
        Some(CallFailure::Abandoned(cause))
    }

    fn abandon(&mut self) {
        if let Some(call) = self.call.take() {
            if call.calls.remote.check_process().is_ok() {
                self.overdue.get().into_iter().for_each(|overdue| overdue.end_waiting());
            }
            call.abandon();
        }
    }

    fn finish(&mut self, answer: Result<Outcome, ControllerError>) -> Result<Vec<u8>, CallFailure> {
        let InFlight { calls, id, .. } = &self.call.take().expect(ENDED);
        if let Some(overdue) = self.overdue.get()
            && calls.remote.check_process().is_ok()
        {
            calls.stops.remove(*id);
            overdue.end_waiting();
        }
        Err(match answer {
            Ok(Outcome::Returned(results)) => return Ok(results),
            Ok(Outcome::Stopped(report, failed_callback)) => {
                CallFailure::Stopped { report, failed_callback }
            }
            Ok(Outcome::Refused(why)) => {
                CallFailure::Other(ControllerError::Failed(Escaped(why.as_bytes()).to_string()))
            }
            Err(ending)
                if ending.is_ending()
                    && calls.remote.check_process().is_ok()
                    && calls.is_to_blame(*id, &ending) =>
            {
                CallFailure::Fatal(ending, calls.interrupted_for.get().map(|&(_, cause)| cause))
            }
            Err(error) => CallFailure::Other(error),
        })
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.abandon();
    }
}

/// Cancels one call, from any thread. It does nothing once that call has ended.
#[derive(Clone)]
pub struct Canceller {
    calls: Arc<Calls>,
    id: u64,
}

impl Canceller {
    /// Makes the call fail with [`Cause::Cancelled`], unless it ends first. It does not wait.
    pub fn cancel(&self) {
        self.stop_at(Instant::now(), Cause::Cancelled);
    }

    fn stop_at(&self, deadline: Instant, cause: Cause) {
        if self.calls.remote.check_process().is_ok() {
            self.calls.stops.schedule(self.id, deadline, cause);
        }
    }
}

impl fmt::Debug for Canceller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Canceller").finish_non_exhaustive()
    }
}

/// The bytes up to the end of a message, with no length in front.
struct Raw<T>(T);

impl Raw<Vec<u8>> {
    fn returned(self) -> Outcome {
        Outcome::Returned(self.0)
    }
}

impl Encode for Raw<&[u8]> {
    fn encode(&self, put: &mut impl FnMut(&[u8])) {
        put(self.0);
    }
}

impl Decode<'_> for Raw<Vec<u8>> {
    fn decode(input: &mut &[u8]) -> Result<Self, DecodeError> {
        Ok(Self(std::mem::take(input).to_vec()))
    }
}
