//! The monitor: a watchdog thread that enforces the time and memory limits and writes crash reports.
//!
//! It starts with the first call, so an executor that is never used does not pay for it. Without
//! limits to enforce, it sleeps until a thread crashes or calls `exit`.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use jitport_core::connection::{Peer, sps};
use jitport_core::internal::extension;

use super::call_clock::{CallClock, Worker};
use super::{HELPER_STACK_LEN, descriptors, masks, resident};
use crate::deadline::Deadline;
use crate::diagnostics::print;
use crate::dispatch::{Endpoint, spawn};
use crate::executor::crash::{self, Culprit, MONITOR_WAKEUP, Registers};
use crate::executor::services::{after_reply, shared_memory};
use crate::executor::{CallHandler, isolation};
use crate::os::lock;
use crate::{Cause, Os, Report};

/// Code can dirty about 10 MiB in this time, which is how far it may overshoot the memory limit.
const MEMORY_CHECK_INTERVAL: Duration = Duration::from_millis(5);

/// However short the call timeout, the monitor of an idle executor sleeps this long.
const SHORTEST_SLEEP: Duration = Duration::from_millis(1);

/// An isolated call is stopped at the call timeout. If it is in native code, where that cannot be
/// done, it gets this much longer to come back before the process ends.
const TIME_TO_STOP: Duration = Duration::from_secs(1);

/// How long the process may outlive its connection, whatever its code and exit handlers do.
const LINGER: Duration = Duration::from_secs(4);
/// The same after a clean end, when only the destructors of shared libraries are left to run.
const LINGER_FOR_LIBRARIES: Duration = Duration::from_secs(30);

/// How long the report of an exceeded limit may take, and how much the process may grow meanwhile.
/// The offending code keeps running, and may hold a lock that the report needs.
const REPORT_TIME: Duration = Duration::from_secs(2);
const REPORT_MEMORY: u64 = 128 << 20;

/// The limits to enforce, and whether to report a call of `exit`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct MonitorOptions {
    pub(super) call_timeout: Option<Duration>,
    pub(super) max_memory: Option<u64>,
    pub(super) quiet_exit: bool,
}

pub(in crate::executor) struct Monitor {
    state: Mutex<State>,
    /// Mirrors whether there is a call timeout, so that calls without one take no lock.
    times_calls: AtomicBool,
    /// Set once there has been an attempt to start the thread.
    started: OnceLock<()>,
}

#[derive(Default)]
struct State {
    watch: MonitorOptions,
    /// When each timed call started, and on which worker.
    calls: BTreeSet<(Instant, Worker)>,
    /// Those of them that have been given the [`TIME_TO_STOP`].
    stopping: BTreeSet<(Instant, Worker)>,
    endpoint: Weak<Endpoint<CallHandler>>,
    controller_takes_reports: bool,
    /// When the controller went, and how long the process may live from then.
    linger: Option<(Instant, Duration)>,
}

impl State {
    /// Tells `call` to stop if it is among the `stopping`, and says whether it is. That is repeated at
    /// each check, since the call may have had no id yet at the first. The lock on this state keeps
    /// the worker from starting another call meanwhile.
    fn tell_to_stop(&self, call: (Instant, Worker), cause: Cause) -> bool {
        let is_stopping = self.stopping.contains(&call);
        if is_stopping && let Some(id) = isolation::call_on(call.1.thread) {
            isolation::stop(id, cause);
        }
        is_stopping
    }
}

/// A call that is timed, and takes the program's signals, until this is dropped.
pub(in crate::executor) struct WatchedCall<'a>(&'a Monitor, Option<(Instant, Worker)>);

impl Drop for WatchedCall<'_> {
    fn drop(&mut self) {
        if let Some(call) = &self.1 {
            let mut state = lock(&self.0.state);
            state.calls.remove(call);
            state.stopping.remove(call);
        }
        after_reply::end_call();
        masks::end_call();
    }
}

impl Monitor {
    pub(super) fn new(watch: MonitorOptions) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State { watch, ..State::default() }),
            times_calls: AtomicBool::new(watch.call_timeout.is_some()),
            started: OnceLock::new(),
        })
    }

    pub(in crate::executor) fn connected(&self, endpoint: &Arc<Endpoint<CallHandler>>) {
        lock(&self.state).endpoint = Arc::downgrade(endpoint);
    }

    /// jitport's controller has said hello. Its limits can only tighten those of the command line.
    /// Returns whether they are enforced.
    pub(super) fn set_limits(
        &self,
        call_timeout: Option<Duration>,
        max_memory: Option<u64>,
    ) -> bool {
        let mut state = lock(&self.state);
        state.controller_takes_reports = true;
        state.watch.call_timeout = state.watch.call_timeout.into_iter().chain(call_timeout).min();
        state.watch.max_memory = state.watch.max_memory.into_iter().chain(max_memory).min();
        self.times_calls.store(state.watch.call_timeout.is_some(), Ordering::Relaxed);
        drop(state);
        let can_count = max_memory.is_none() || resident::open().is_ok();
        MONITOR_WAKEUP.notify();
        crash::are_reported() && can_count
    }

    pub(in crate::executor) fn disconnected(&self) {
        // Exit handlers may crash or hang, so the shared-memory names are removed first.
        shared_memory::unlink_names();
        lock(&self.state).linger = Some((Instant::now(), LINGER));
        MONITOR_WAKEUP.notify();
        // This thread runs the program's exit handlers.
        masks::begin_call();
    }

    /// All JIT'd code has finished. The libraries' destructors may have much to save, so they get longer.
    pub(super) fn ended_cleanly(&self) {
        if let Some((_, limit)) = &mut lock(&self.state).linger {
            *limit = LINGER_FOR_LIBRARIES;
        }
    }

    /// Called on a worker before each call.
    pub(in crate::executor) fn watch_call(self: &Arc<Self>) -> WatchedCall<'_> {
        self.started.get_or_init(|| {
            let cannot = |error| print(format_args!("cannot watch the process: {error}"));
            self.start().unwrap_or_else(cannot);
        });
        after_reply::begin_call();
        crash::prepare_worker();
        masks::begin_call();
        let call = self.times_calls.load(Ordering::Relaxed).then(|| {
            let call = (Instant::now(), Worker::current());
            lock(&self.state).calls.insert(call);
            call
        });
        WatchedCall(self, call)
    }

    fn start(self: &Arc<Self>) -> io::Result<()> {
        let this = Arc::clone(self);
        spawn(c"jitport-monitor", HELPER_STACK_LEN, move || this.run())?;
        crash::install()?;
        descriptors::protect()
    }

    fn run(&self) {
        let mut clock = CallClock::default();
        loop {
            let seen = MONITOR_WAKEUP.count();
            crash::report_pending(|cause, culprit| self.report(cause, culprit));
            MONITOR_WAKEUP.wait(seen, self.enforce_limits(&mut clock).map(Deadline::after));
        }
    }

    /// Ends the process if it is over a limit. Otherwise returns how long it surely stays within.
    fn enforce_limits(&self, clock: &mut CallClock) -> Option<Duration> {
        let (watch, linger) = {
            let state = lock(&self.state);
            (state.watch, state.linger)
        };
        let now = Instant::now();
        let until_exit =
            linger.map(|(since, limit)| (since + limit).saturating_duration_since(now));
        if let (Some((_, limit)), Some(Duration::ZERO)) = (linger, until_exit) {
            print(format_args!("still not done {limit:?} after the controller went"));
            exit_at_once(libc::EXIT_FAILURE);
        }
        if let Some(limit) = watch.max_memory.filter(|&limit| resident::bytes() > limit) {
            self.exit_over_limit(Cause::MemoryLimit(limit), Culprit::default);
        }
        let time_left = watch.call_timeout.map(|limit| self.enforce_call_timeout(limit, clock));
        [until_exit, time_left, watch.max_memory.and(Some(MEMORY_CHECK_INTERVAL))]
            .into_iter()
            .flatten()
            .min()
            .map(|sleep| sleep.max(SHORTEST_SLEEP))
    }

    fn enforce_call_timeout(&self, limit: Duration, clock: &mut CallClock) -> Duration {
        // Of the calls that are younger than the limit, only the oldest matters.
        let (calls, running): (Vec<_>, _) = {
            let (state, now) = (lock(&self.state), Instant::now());
            let old = state.calls.iter().take_while(|(start, _)| now - *start >= limit).count();
            (state.calls.iter().take(old + 1).copied().collect(), state.calls.len() as u32)
        };
        let (began, mut soonest, cause) = (Instant::now(), limit, Cause::CallTimeout(limit));
        for call in calls {
            let is_stopping = lock(&self.state).tell_to_stop(call, cause);
            let extra = if is_stopping { TIME_TO_STOP } else { Duration::ZERO };
            let time_left = clock.time_left(call, limit.saturating_add(extra), running);
            if time_left.is_none() {
                self.end_call(call, cause);
            }
            soonest = soonest.min(time_left.unwrap_or_default());
            // Sampling thousands of calls takes longer than a crashed thread waits for its report.
            crash::report_pending(|cause, culprit| self.report(cause, culprit));
        }
        soonest.saturating_sub(began.elapsed())
    }

    /// Ends a call that is out of time, if it still runs: by itself if that can be tried, or else with
    /// the process.
    fn end_call(&self, call: (Instant, Worker), cause: Cause) {
        let mut state = lock(&self.state);
        if !state.calls.contains(&call) {
            return;
        }
        // An isolated call that is just beginning or ending has no id, and so looks like any other.
        // So every call of such a controller gets the extra time.
        if isolation::is_in_use() && state.stopping.insert(call) {
            state.tell_to_stop(call, cause);
            return;
        }
        let (thread, id) = (call.1.thread, isolation::call_on(call.1.thread));
        drop(state);
        self.exit_over_limit(cause, || Culprit {
            registers: crash::stop_worker(thread, Deadline::after(REPORT_TIME / 8)),
            call: id,
        });
    }

    /// Reports and exits, unless a thread has crashed and is waiting for its own report.
    fn exit_over_limit(&self, cause: Cause, locate: impl FnOnce() -> Culprit) {
        if crash::claim_report() {
            let _ = resident::open();
            // This thread ends the process if the full report gets stuck.
            let _ = spawn(c"jitport-backstop", HELPER_STACK_LEN, move || {
                let (start, most) = (Instant::now(), resident::bytes() + REPORT_MEMORY);
                while start.elapsed() < REPORT_TIME && resident::bytes() < most {
                    thread::sleep(MEMORY_CHECK_INTERVAL);
                }
                crash::report_briefly(cause, None);
                exit_for(cause);
            });
            self.report(cause, locate());
            exit_for(cause);
        }
    }

    fn report(&self, cause: Cause, Culprit { registers, call }: Culprit) {
        let (quiet_exit, controller) = {
            let state = lock(&self.state);
            (
                state.watch.quiet_exit,
                state.endpoint.upgrade().filter(|_| state.controller_takes_reports),
            )
        };
        shared_memory::unlink_names();
        crate::c_stdout::flush_stdout();
        let report =
            Report::new(cause, registers.map(Registers::programs_frames).unwrap_or_default());
        let delivered = controller.is_some_and(|controller| {
            call.map_or_else(|| sps::encode(&Os, &report), |id| sps::encode(&Os, &(&report, id)))
                .is_ok_and(|args| controller.call(extension::REPORT, &args).is_ok())
        });
        if !(delivered || quiet_exit && matches!(cause, Cause::Exit(_))) {
            print(format_args!("{report:#}"));
        }
    }
}

/// Ends the process with the status that `timeout(1)` or a shell would give.
pub(in crate::executor) fn exit_for(cause: Cause) -> ! {
    exit_at_once(match cause {
        Cause::CallTimeout(_) => 124,
        Cause::MemoryLimit(_) => 125,
        Cause::Signal { number, .. } => 128 + number,
        _ => libc::EXIT_FAILURE,
    })
}

/// Skips the exit handlers, which are JIT'd code too and may be what is stuck.
fn exit_at_once(status: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}
