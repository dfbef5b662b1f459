//! The thread that decides what becomes of a cell, and that stops one.
//!
//! A cell is stopped only in JIT'd code, or while it waits in a system call. A signal finds it at
//! either. If it is busy in a library instead, all JIT'd code loses the right to execute, so the
//! return from that library faults. This is the *safepoint*, as virtual machines call it. Other
//! threads that come to JIT'd code wait there until the right is back.

use std::cell::Cell;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use jitport_core::platform::Access;

use super::cell::Stack;
use super::{RECOVERING, hazards};
use crate::c_stdout::flush_stdout;
use crate::deadline::Deadline;
use crate::diagnostics::{print, print_from_handler};
use crate::dispatch::spawn;
use crate::executor::crash::{self, Registers};
use crate::executor::event_count::EventCount;
use crate::executor::process::{HELPER_STACK_LEN, exit_for};
use crate::executor::services::code_pages::{code_segment_at, protect_all_code};
use crate::os::lock;
use crate::{Cause, Report};

const INTERRUPT: Cause = Cause::signal(libc::SIGINT, None);

/// The time between two attempts to stop a cell.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// After this long, the user hears why Ctrl-C has had no effect.
const TIME_TO_EXPLAIN: Duration = Duration::from_secs(1);
/// How long a verdict, a stop other than Ctrl-C's or a clean-up may take before the session ends.
const TIME_LIMIT: Duration = Duration::from_secs(5);

/// What a cell's thread asks from a signal handler.
#[derive(Clone, Copy)]
pub(super) struct Question {
    /// `None` if the thread is only at a place where it may be stopped.
    pub(super) fault: Option<Cause>,
    pub(super) registers: Registers,
    pub(super) is_locking: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Resume,
    Abandon,
    /// The fault is fatal.
    End,
}

#[derive(Clone, Copy)]
struct Running {
    thread: libc::pthread_t,
    stack: Stack,
    started: Instant,
    abandoned: Option<Instant>,
}

/// Handlers do not take this lock.
static CELL: Mutex<Option<Running>> = Mutex::new(None);
/// Only the supervisor and the cell's handler take these two.
static QUESTION: Mutex<Option<Question>> = Mutex::new(None);
static VERDICT: Mutex<Verdict> = Mutex::new(Verdict::End);

static WAKEUP: EventCount = EventCount(AtomicU32::new(0));
static ANSWERED: EventCount = EventCount(AtomicU32::new(0));
/// It is odd while JIT'd code may not run.
static SAFEPOINT: EventCount = EventCount(AtomicU32::new(0));

static RUNNING_CALLS: AtomicU32 = AtomicU32::new(0);
/// Counts the times that a call has begun while none ran. A stop holds for one such period.
/// It is never zero.
static PERIOD: AtomicU64 = AtomicU64::new(1);
/// The period of a Ctrl-C that the supervisor has yet to see, or zero.
static INTERRUPTED: AtomicU64 = AtomicU64::new(0);

pub(super) fn start(timeout: Option<Duration>) -> io::Result<()> {
    spawn(c"jitport-cells", HELPER_STACK_LEN, move || Supervisor { timeout, stop: None }.run())
}

/// Counts a call of the controller's as running, until the result is dropped.
pub(in crate::executor) fn note_call() -> Option<impl Drop> {
    struct Call;
    impl Drop for Call {
        fn drop(&mut self) {
            RUNNING_CALLS.fetch_sub(1, SeqCst);
        }
    }
    RECOVERING.get()?;
    if RUNNING_CALLS.fetch_add(1, SeqCst) == 0 {
        PERIOD.fetch_add(1, SeqCst);
    }
    Some(Call)
}

fn current_period() -> Option<u64> {
    (RUNNING_CALLS.load(SeqCst) > 0).then(|| PERIOD.load(SeqCst))
}

/// Ctrl-C has no effect while no call runs. Async-signal-safe.
pub(super) fn note_interrupt() {
    INTERRUPTED.store(current_period().unwrap_or(0), SeqCst);
    WAKEUP.notify();
}

pub(super) fn begin_cell(stack: Stack) {
    // SAFETY: it has no preconditions.
    let thread = unsafe { libc::pthread_self() };
    *lock(&CELL) = Some(Running { thread, stack, started: Instant::now(), abandoned: None });
    WAKEUP.notify();
}

pub(super) fn end_cell() {
    *lock(&CELL) = None;
    WAKEUP.notify();
}

/// Puts a question to the supervisor, from the cell's signal handler.
pub(super) fn ask(question: Question) -> Verdict {
    let seen = ANSWERED.count();
    *lock(&QUESTION) = Some(question);
    WAKEUP.notify();
    if !ANSWERED.wait(seen, Some(Deadline::after(TIME_LIMIT))) {
        // The supervisor is waiting for a lock of this thread's.
        let cause = question.fault.unwrap_or(INTERRUPT);
        crash::report_briefly(cause, Some(question.registers.pc()));
        exit_for(cause);
    }
    *lock(&VERDICT)
}

/// Whether a safepoint may explain that this thread could not fetch an instruction. If the fault
/// had another cause it comes again, and then this says no.
pub(super) fn may_have_hit_safepoint() -> bool {
    thread_local!(static SEEN: Cell<u32> = const { Cell::new(0) });
    let count = SAFEPOINT.count();
    SEEN.replace(count) != count || count % 2 == 1
}

pub(super) fn wait_for_safepoint() {
    let count = SAFEPOINT.count();
    if count % 2 == 1 {
        SAFEPOINT.wait(count, None);
    }
}

/// The count is odd for all of the time in which a fetch can fault.
fn set_safepoint(is_armed: bool) {
    if is_armed == (SAFEPOINT.count() % 2 == 1) {
        return;
    }
    if is_armed {
        SAFEPOINT.notify();
        protect_all_code(Access::READ);
    } else {
        protect_all_code(Access::READ | Access::EXECUTE);
        SAFEPOINT.notify();
    }
}

/// Says why the session ends. It does not allocate, since the cell may hold the allocator's lock.
fn announce_end(reason: &str) {
    for part in ["jitport: the session cannot go on: ", reason, "\n"] {
        print_from_handler(part.as_bytes());
    }
}

struct Supervisor {
    timeout: Option<Duration>,
    stop: Option<Stop>,
}

/// A cell is to be stopped.
struct Stop {
    cause: Cause,
    since: Instant,
    period: Option<u64>,
    is_explained: bool,
}

impl Supervisor {
    fn run(mut self) {
        loop {
            let seen = WAKEUP.count();
            // A cell that asks stays until it has its answer, so the question is taken first.
            let (question, cell) = (lock(&QUESTION).take(), *lock(&CELL));
            self.update_stop(cell);
            if let (Some(question), Some(cell)) = (question, cell) {
                *lock(&VERDICT) = self.decide(question, cell);
                ANSWERED.notify();
                // The cell gets time to go on, before the next attempt to stop it.
                WAKEUP.wait(seen, Some(Deadline::after(RETRY_INTERVAL)));
            } else {
                WAKEUP.wait(seen, self.try_to_stop(cell).map(Deadline::after));
            }
        }
    }

    fn begin_stop(&mut self, cause: Cause) {
        let stop =
            Stop { cause, since: Instant::now(), period: current_period(), is_explained: false };
        self.stop.get_or_insert(stop);
    }

    /// Takes in Ctrl-C and the time, and ends the session if a cell cannot be stopped.
    fn update_stop(&mut self, cell: Option<Running>) {
        let period = current_period();
        // Ctrl-C may come before its cell has begun.
        let is_over = |stop: &mut Stop| {
            stop.period != period || period.is_none() || cell.is_none() && stop.cause != INTERRUPT
        };
        self.stop.take_if(is_over);
        let is_interrupted = Some(INTERRUPTED.swap(0, SeqCst)) == period;
        if let Some(abandoned) = cell.and_then(|cell| cell.abandoned) {
            if abandoned.elapsed() > TIME_LIMIT {
                announce_end("the cell has left the process locked");
                exit_for(Cause::signal(libc::SIGABRT, None));
            }
            return;
        }
        if is_interrupted {
            self.begin_stop(INTERRUPT);
        }
        // The timeout, and how long ago the cell passed it.
        let overdue = self.timeout.zip(cell).and_then(|(limit, cell)| {
            cell.started.elapsed().checked_sub(limit).map(|overrun| (limit, overrun))
        });
        if let Some((limit, _)) = overdue {
            self.begin_stop(Cause::CallTimeout(limit));
        }

        let Some(stop) = &mut self.stop else { return };
        let waited = stop.since.elapsed();
        let is_second_interrupt = is_interrupted && stop.is_explained;
        let gives_up =
            if stop.cause == INTERRUPT { is_second_interrupt } else { waited > TIME_LIMIT };
        if gives_up || overdue.is_some_and(|(_, overrun)| overrun > TIME_LIMIT) {
            announce_end("the cell has not come to a place where it can stop");
            crash::report_and_wait(stop.cause, None);
            exit_for(stop.cause);
        }
        if stop.cause == INTERRUPT && waited > TIME_TO_EXPLAIN && !stop.is_explained {
            stop.is_explained = true;
            print_from_handler(
                b"jitport: waiting for a place where the cell can stop; another Ctrl-C ends the session\n",
            );
        }
    }

    /// Returns how long the supervisor may sleep.
    fn try_to_stop(&self, cell: Option<Running>) -> Option<Duration> {
        let target = self.stop.as_ref().zip(cell.filter(|cell| cell.abandoned.is_none()));
        // The signal alone gets one attempt first, unless the cell is running on its stack's reserve.
        set_safepoint(target.is_some_and(|(stop, _)| {
            stop.since.elapsed() >= RETRY_INTERVAL
                || matches!(stop.cause, Cause::StackOverflow { .. })
        }));
        if let Some((_, cell)) = target {
            // SAFETY: a worker that has run code never exits.
            unsafe { libc::pthread_kill(cell.thread, crash::STOP_SIGNAL) };
        }
        if self.stop.is_some() || cell.is_some_and(|cell| cell.abandoned.is_some()) {
            return Some(RETRY_INTERVAL);
        }
        Some(self.timeout?.saturating_sub(cell?.started.elapsed()))
    }

    fn decide(&mut self, question: Question, cell: Running) -> Verdict {
        set_safepoint(false);
        let Question { mut fault, registers, is_locking } = question;
        if let Some(Cause::Signal { address: Some(address), .. }) = fault
            && cell.stack.has_overflowed_at(address)
        {
            fault = Some(Cause::stack_overflow(address));
            // A recursion that allocates usually overflows inside `malloc`, which must finish first.
            if code_segment_at(registers.pc()).is_none()
                && cell.stack.is_in_reserve(address)
                && cell.stack.set_reserve(Access::READ | Access::WRITE).is_ok()
            {
                self.begin_stop(Cause::stack_overflow(address));
                set_safepoint(true);
                return Verdict::Resume;
            }
        }
        let Some(cause) = fault.or(self.stop.as_ref().map(|stop| stop.cause)) else {
            return Verdict::Resume;
        };

        let frames = hazards::cells_frames(registers);
        match hazards::hazard(cause, &frames, is_locking) {
            Some(_) if fault.is_none() => Verdict::Resume,
            Some(place) => {
                print(format_args!("the session cannot go on: the cell failed inside {place}"));
                Verdict::End
            }
            None => {
                flush_stdout();
                print(format_args!("{:#}", Report::new(cause, frames)));
                self.stop = None;
                lock(&CELL).iter_mut().for_each(|cell| cell.abandoned = Some(Instant::now()));
                Verdict::Abandon
            }
        }
    }
}
