//! Deadlines and stoppers, which both work by starting the thread's [timer](super::timer).

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::call::Call;
use super::stop::{self, Request};
use super::thread::Thread;
use super::timer::{TICK_SIGNAL, Timer};
use super::{TrapKind, install};
use crate::signals::Mask;

/// What may end one call early. The call consumes it, so a late stop cannot reach another.
/// It ends the calls that are nested in that one too.
#[derive(Debug, Default)]
#[must_use]
pub struct Limits {
    deadline: Option<Instant>,
    request: Option<Arc<Request>>,
    pub(super) redirects_returns: bool,
    signal_is_unblocked: bool,
}

impl Limits {
    /// No limits.
    #[inline]
    pub const fn new() -> Self {
        Self { deadline: None, request: None, redirects_returns: false, signal_is_unblocked: false }
    }

    /// Ends the call once `deadline` has passed. Of several deadlines, the earliest holds.
    pub fn deadline(self, deadline: Instant) -> Self {
        Self { deadline: Some(self.deadline.map_or(deadline, |set| set.min(deadline))), ..self }
    }

    /// Sets a deadline at `timeout` from now, not from the start of the call. One that is too far
    /// off to represent never comes.
    pub fn timeout(self, timeout: Duration) -> Self {
        match Instant::now().checked_add(timeout) {
            Some(deadline) => self.deadline(deadline),
            None => self,
        }
    }

    /// A handle that stops the call.
    pub fn stopper(&mut self) -> Stopper {
        Stopper(self.request.get_or_insert_default().clone())
    }

    /// Lets a stop that finds the thread in a host function end the call as that function returns,
    /// by replacing its return address. Otherwise the stop waits to find the thread in compiled code,
    /// which takes long if nearly all the time goes to the host.
    ///
    /// Nested calls do not inherit this. It needs glibc 2.35, and does nothing under ThreadSanitizer.
    ///
    /// # Safety
    ///
    /// No host function that the compiled code calls relies on its return address, or throws or
    /// panics to its caller, except at the calls that [`Code::may_redirect`](super::Code::may_redirect)
    /// excludes. A backtrace is safe, but ends there.
    pub unsafe fn redirect_returns(self) -> Self {
        Self { redirects_returns: true, ..self }
    }

    /// Saves a system call, on a thread that never blocks [`TICK_SIGNAL`].
    pub(crate) fn signal_is_unblocked(self) -> Self {
        Self { signal_is_unblocked: true, ..self }
    }

    #[inline]
    pub(super) fn are_set(&self) -> bool {
        self.deadline.is_some() || self.request.is_some()
    }

    pub(super) fn reason_to_stop(&self) -> Option<TrapKind> {
        let has_passed = || self.deadline.is_some_and(|deadline| deadline <= Instant::now());
        let stopped = self.is_stopped().then_some(TrapKind::Stopped);
        stopped.or_else(|| has_passed().then_some(TrapKind::TimedOut))
    }

    fn is_stopped(&self) -> bool {
        self.request.as_deref().is_some_and(Request::is_stopped)
    }

    fn need_ticks(&self) -> bool {
        self.deadline.is_some() || self.is_stopped()
    }
}

/// Stops one call, from any thread.
#[derive(Clone, Debug)]
pub struct Stopper(Arc<Request>);

impl Stopper {
    /// Asks for the call to end, and does not wait. A call that has yet to start will not, and one
    /// that has ended is left alone. This is safe in a signal handler.
    pub fn stop(&self) {
        self.0.stop();
    }
}

/// Runs the timer and unblocks its signal for one call, until it is dropped.
pub(super) struct Enforcement<'a> {
    call: &'a Call<'a>,
    timer: Timer,
    tick_was_blocked: bool,
}

impl<'a> Enforcement<'a> {
    /// Fails if the call is not to start.
    pub(super) fn begin(thread: &Thread, call: &'a Call<'a>) -> Result<Self, TrapKind> {
        let timer = thread.timer().map_err(TrapKind::Refused)?;
        let tick_was_blocked = !call.limits.signal_is_unblocked
            && Mask::of(&install::SIGNALS).unblock().contains(TICK_SIGNAL);
        let enforcement = Self { call, timer, tick_was_blocked };
        stop::begin_call(timer, call.limits.request.as_deref(), call.limits.deadline.is_some());
        call.reason_to_stop().map_or(Ok(enforcement), Err)
    }
}

impl Drop for Enforcement<'_> {
    fn drop(&mut self) {
        let Call { limits, outer, .. } = self.call;
        stop::end_call(self.timer, limits.request.as_deref(), limits.deadline.is_some(), || {
            outer.is_some_and(|outer| outer.all_limits().any(Limits::need_ticks))
        });
        if self.tick_was_blocked {
            Mask::of(&[TICK_SIGNAL]).block();
        }
    }
}
