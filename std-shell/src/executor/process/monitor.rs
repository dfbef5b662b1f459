//! The thread that watches the executor's process, and has the last word when it dies.
//!
//! It starts with the first call, so an executor that is never used does not pay for it. Without
//! limits to enforce it sleeps until a thread is dying.

use std::collections::BTreeSet;
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use jitport_core::connection::{Peer, sps};
use jitport_core::platform::Pages;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::backtrace::Registers;
use super::signals::{self, NOTICE_LEN, Notice};
use super::{HELPER_STACK_LEN, stacks};
use crate::dispatch::{Endpoint, spawn};
use crate::executor::services::shared_memory;
use crate::executor::{Serving, stdio};
use crate::os::lock;
use crate::{Cause, Os, Report, extension};

/// Code can dirty about 10 MiB in this time, which is how far it may overshoot the memory limit.
const MEMORY_CHECK_INTERVAL: Duration = Duration::from_millis(5);

/// However short the call timeout, the monitor of an idle executor sleeps this long.
const SHORTEST_SLEEP: Duration = Duration::from_millis(1);

/// How long after its controller the process may live, whatever its code and exit handlers do.
const LINGER: Duration = Duration::from_secs(4);

/// How long a report of a limit may take, and how much the process may grow meanwhile. The runaway
/// may hold a lock that the report needs, and goes on running.
const REPORT_TIME: Duration = Duration::from_secs(2);
const REPORT_MEMORY: u64 = 128 << 20;

/// As `timeout(1)` has it.
const CALL_TIMEOUT_STATUS: i32 = 124;
const MEMORY_LIMIT_STATUS: i32 = 125;

/// What to watch for besides crashes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Watch {
    pub(super) call_timeout: Option<Duration>,
    pub(super) max_memory: Option<u64>,
    pub(super) quiet_exit: bool,
}

pub(in crate::executor) struct Monitor {
    state: Mutex<State>,
    /// Mirrors whether there is a call timeout, so that calls without one take no lock.
    times_calls: AtomicBool,
    /// Whether the thread runs, once it has been tried.
    started: OnceLock<bool>,
}

#[derive(Default)]
struct State {
    watch: Watch,
    /// When each timed call started, and on which worker.
    calls: BTreeSet<(Instant, libc::pthread_t)>,
    endpoint: Weak<Endpoint<Serving>>,
    controller_takes_reports: bool,
    exit_by: Option<Instant>,
}

/// A call that is timed until this is dropped.
pub(in crate::executor) struct WatchedCall<'a>(&'a Monitor, Option<(Instant, libc::pthread_t)>);

impl Drop for WatchedCall<'_> {
    fn drop(&mut self) {
        if let Some(call) = &self.1 {
            lock(&self.0.state).calls.remove(call);
        }
    }
}

impl Monitor {
    pub(super) fn new(watch: Watch) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State { watch, ..State::default() }),
            times_calls: AtomicBool::new(watch.call_timeout.is_some()),
            started: OnceLock::new(),
        })
    }

    pub(in crate::executor) fn connected(&self, endpoint: &Arc<Endpoint<Serving>>) {
        lock(&self.state).endpoint = Arc::downgrade(endpoint);
    }

    /// jitport's controller has said hello. Its limits can only tighten those of the command line.
    /// Returns whether they are enforced.
    pub(super) fn greeted(&self, call_timeout: Option<Duration>, max_memory: Option<u64>) -> bool {
        let mut state = lock(&self.state);
        state.controller_takes_reports = true;
        state.watch.call_timeout = state.watch.call_timeout.into_iter().chain(call_timeout).min();
        state.watch.max_memory = state.watch.max_memory.into_iter().chain(max_memory).min();
        self.times_calls.store(state.watch.call_timeout.is_some(), Ordering::Relaxed);
        drop(state);
        let can_count = max_memory.is_none() || open_memory_counts().is_ok();
        signals::notify(&(None, None)).is_some() && can_count
    }

    pub(in crate::executor) fn disconnected(&self) {
        // What runs from here on may crash or hang, and no one is left to open the names.
        shared_memory::unlink_names();
        lock(&self.state).exit_by = Some(Instant::now() + LINGER);
        signals::notify(&(None, None));
    }

    pub(super) fn finished(&self) {
        signals::expect_exit();
    }

    /// Called on a worker before each call.
    pub(in crate::executor) fn watch_call(self: &Arc<Self>) -> WatchedCall<'_> {
        self.started.get_or_init(|| {
            let cannot = |error| stdio::complain(format_args!("cannot watch the process: {error}"));
            self.start().map_err(cannot).is_ok()
        });
        stacks::prepare_worker();
        let call = self.times_calls.load(Ordering::Relaxed).then(|| {
            // SAFETY: `pthread_self` has no preconditions.
            let call = (Instant::now(), unsafe { libc::pthread_self() });
            lock(&self.state).calls.insert(call);
            call
        });
        WatchedCall(self, call)
    }

    fn start(self: &Arc<Self>) -> io::Result<()> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (ours, theirs) = rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
        let this = Arc::clone(self);
        // JIT'd code may close it and reuse its number, so it is never closed here.
        let ours = ManuallyDrop::new(ours);
        spawn(c"jitport-monitor", HELPER_STACK_LEN, move || this.run(&ours))?;
        signals::install(theirs)
    }

    fn run(self: &Arc<Self>, socket: &OwnedFd) {
        loop {
            let sleep = self.enforce_limits(socket);
            match receive(socket, sleep) {
                Ok((Some(cause), registers)) => {
                    self.report(cause, registers);
                    let _ = rustix::net::send(socket, &[0], SendFlags::NOSIGNAL);
                }
                Ok((None, _)) => {}
                // JIT'd code has closed descriptors that were not its own.
                Err(_) => return,
            }
        }
    }

    /// Ends the process if it is over a limit. Otherwise returns how long it surely stays within.
    fn enforce_limits(self: &Arc<Self>, socket: &OwnedFd) -> Option<Duration> {
        let (watch, oldest, exit_by) = {
            let state = lock(&self.state);
            (state.watch, state.calls.first().copied(), state.exit_by)
        };
        let now = Instant::now();
        let lingering = exit_by.map(|deadline| deadline.saturating_duration_since(now));
        if lingering.is_some_and(|left| left.is_zero()) {
            stdio::complain(format_args!("still not done {LINGER:?} after the controller went"));
            exit_at_once(libc::EXIT_FAILURE);
        }
        if let Some(limit) = watch.max_memory.filter(|&limit| resident_bytes() > limit) {
            self.end_runaway(Cause::MemoryLimit(limit), MEMORY_LIMIT_STATUS, || None);
        }
        let running_for = oldest.map_or(Duration::ZERO, |(start, _)| now - start);
        let time_left = watch.call_timeout.map(|limit| limit.saturating_sub(running_for));
        if let (Some(Duration::ZERO), Some(limit), Some((_, worker))) =
            (time_left, watch.call_timeout, oldest)
        {
            self.end_runaway(Cause::CallTimeout(limit), CALL_TIMEOUT_STATUS, || {
                signals::ask_where(worker);
                receive(socket, Some(REPORT_TIME / 8)).ok()?.1
            });
        }
        [lingering, time_left, watch.max_memory.and(Some(MEMORY_CHECK_INTERVAL))]
            .into_iter()
            .flatten()
            .min()
            .map(|sleep| sleep.max(SHORTEST_SLEEP))
    }

    /// Reports and exits, unless a thread is dying already and waits for its own report.
    fn end_runaway(&self, cause: Cause, status: i32, locate: impl FnOnce() -> Option<Registers>) {
        if signals::begin_dying() {
            let _ = open_memory_counts();
            let _ = spawn(c"jitport-backstop", HELPER_STACK_LEN, move || {
                let (start, most) = (Instant::now(), resident_bytes() + REPORT_MEMORY);
                while start.elapsed() < REPORT_TIME && resident_bytes() < most {
                    thread::sleep(MEMORY_CHECK_INTERVAL);
                }
                signals::report_briefly(cause, None);
                exit_at_once(status);
            });
            self.report(cause, locate());
            exit_at_once(status);
        }
    }

    fn report(&self, cause: Cause, registers: Option<Registers>) {
        let (quiet_exit, controller) = {
            let state = lock(&self.state);
            (
                state.watch.quiet_exit,
                state.endpoint.upgrade().filter(|_| state.controller_takes_reports),
            )
        };
        shared_memory::unlink_names();
        stdio::flush_stdout();
        let report =
            Report { cause, backtrace: registers.map(Registers::backtrace).unwrap_or_default() };
        let delivered = controller.is_some_and(|controller| {
            sps::encode(&Os, &report)
                .is_ok_and(|args| controller.call(extension::REPORT, &args).is_ok())
        });
        if !(delivered || quiet_exit && matches!(cause, Cause::Exit(_))) {
            stdio::complain(format_args!("{report:#}"));
        }
    }
}

/// The next notice, or an empty one after `timeout`.
fn receive(socket: &OwnedFd, timeout: Option<Duration>) -> io::Result<Notice> {
    let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
    match poll(&mut [PollFd::new(socket, PollFlags::IN)], timeout.as_ref()) {
        Ok(0) | Err(rustix::io::Errno::INTR) => return Ok((None, None)),
        ready => ready?,
    };
    let mut message = [0; NOTICE_LEN];
    let (len, _) = rustix::net::recv(socket, &mut message, RecvFlags::empty())?;
    sps::decode(&message[..len]).map_err(io::Error::other)
}

/// Kept open, since the code that is to be limited may use up every descriptor.
static MEMORY_COUNTS: OnceLock<File> = OnceLock::new();

/// A memory limit is enforced only after this.
pub(super) fn open_memory_counts() -> io::Result<()> {
    File::open("/proc/self/statm").map(|file| _ = MEMORY_COUNTS.set(file))
}

fn resident_bytes() -> u64 {
    let mut counts = [0; 64];
    let len = MEMORY_COUNTS.get().and_then(|file| file.read_at(&mut counts, 0).ok());
    let counts = str::from_utf8(&counts[..len.unwrap_or(0)]).unwrap_or_default();
    let pages = counts.split(' ').nth(1).and_then(|pages| pages.parse::<u64>().ok());
    pages.unwrap_or(0) * Os.page_size() as u64
}

/// Exit handlers are JIT'd code too, and may be what is stuck.
fn exit_at_once(status: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}
