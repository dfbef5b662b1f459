//! Calls that are begun, and later waited for, stopped or dropped.

use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Instant;
use std::{fmt, io, thread};

use jitport_core::connection::sps::decode_exact;
use jitport_core::internal::{Escaped, Raw};
use jitport_core::platform::Addr;

use super::IsolatedExecutor;
use super::stops::{Overdue, Stops};
use crate::controller::pending::Answer;
use crate::controller::{ControllerError, Pending, Remote};
use crate::executor::isolation::protocol::{Outcome, Request, names};
use crate::signals::with_signals_blocked;
use crate::{Cause, Report};

/// What one executor's calls share.
pub(super) struct Calls {
    pub(super) remote: Remote,
    pub(super) service: Option<Service>,
    pub(super) stops: Stops,
    /// The call for whose sake the executor was interrupted.
    pub(super) interrupted_for: OnceLock<(u64, Cause)>,
    next_id: AtomicU64,
    in_flight: AtomicUsize,
    had_one_call: OnceLock<bool>,
}

/// The addresses of [`names::CALL`] and [`names::STOP`], in an executor that has them.
#[derive(Clone, Copy)]
pub(super) struct Service {
    call: Addr,
    pub(super) stop: Addr,
}

impl Calls {
    pub(super) fn start(remote: &Remote) -> io::Result<Arc<Self>> {
        let functions = remote.symbol(names::CALL).zip(remote.symbol(names::STOP));
        let this = Arc::new(Self {
            remote: remote.clone(),
            service: functions.map(|(call, stop)| Service { call, stop }),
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

    /// What `error` means for the call `id`.
    fn failure(&self, id: u64, error: ControllerError) -> CallFailure {
        if error.is_ending() && self.remote.check_process().is_ok() && self.is_to_blame(id, &error)
        {
            CallFailure::Fatal(error, self.interrupted_for.get().map(|&(_, cause)| cause))
        } else {
            CallFailure::Other(error)
        }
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
    pending: Pending<()>,
    /// Its number among the session's orphans, once it is one.
    orphan: Option<u64>,
    /// What must not be freed while the call runs.
    _code: Arc<dyn Any + Send + Sync>,
}

impl InFlight {
    /// Discards the answer of an orphan, and says whether it had come. It does not wait.
    pub(super) fn discard_answer(&mut self) -> bool {
        let answer = self.pending.wait_unless(&|| true);
        if matches!(&answer, Poll::Ready(Err(error)) if error.is_ending()) {
            self.calls.had_one_call();
        }
        answer.is_ready()
    }

    /// Leaves it to [`Stops`].
    fn abandon(mut self) {
        if self.calls.remote.check_process().is_ok() {
            self.pending.forget_task();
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
        code: &Arc<impl Any + Send + Sync>,
    ) -> Result<Call, ControllerError> {
        let id = self.calls.next_id.fetch_add(1, Relaxed);
        let pending = match self.calls.service {
            Some(service) => {
                self.start(service.call, Request { id, trampoline, function, results_len, args })?
            }
            None => self.start(trampoline, (function, Raw(args)))?,
        };
        // The executor is at work by now, so this adds nothing to the call's time.
        let (calls, code) = (Arc::clone(&self.calls), Arc::clone(code));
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

    /// Waits for the results, and has `read` look at them. The call must not be used afterwards.
    pub fn wait<R>(&mut self, read: impl FnOnce(&[u8]) -> R) -> Result<R, CallFailure> {
        let (call, overdue) = (self.call.as_mut().expect(ENDED), self.overdue.get());
        if let Some(overdue) = overdue.filter(|_| call.calls.remote.check_process().is_ok()) {
            overdue.begin_waiting(None);
        }
        match call.pending.wait_unless(&|| overdue.is_some_and(|it| it.cause().is_some())) {
            Poll::Ready(answer) => self.finish(answer, read),
            Poll::Pending => Err(self.abandon_if_overdue().expect("that is why it gave up")),
        }
    }

    /// The same for a task.
    pub fn poll<R>(
        &mut self,
        context: &mut Context<'_>,
        read: impl FnOnce(&[u8]) -> R,
    ) -> Poll<Result<R, CallFailure>> {
        let call = self.call.as_mut().expect(ENDED);
        if let Poll::Ready(answer) = call.pending.poll_bytes(context) {
            return Poll::Ready(self.finish(answer, read));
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

    fn finish<R>(
        &mut self,
        answer: Answer,
        read: impl FnOnce(&[u8]) -> R,
    ) -> Result<R, CallFailure> {
        let InFlight { calls, id, .. } = &self.call.take().expect(ENDED);
        if let Some(overdue) = self.overdue.get()
            && calls.remote.check_process().is_ok()
        {
            calls.stops.remove(*id);
            overdue.end_waiting();
        }
        let bytes = answer.map_err(|error| calls.failure(*id, error))?;
        if calls.service.is_none() {
            return Ok(read(&bytes));
        }
        match decode_exact(&bytes).map_err(|error| CallFailure::Other(error.into()))? {
            Outcome::Returned(results) => Ok(read(results)),
            Outcome::Stopped(report, failed_callback) => {
                Err(CallFailure::Stopped { report, failed_callback })
            }
            Outcome::Refused(why) => {
                let why = Escaped(why.as_bytes()).to_string();
                Err(CallFailure::Other(ControllerError::Failed(why)))
            }
        }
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
