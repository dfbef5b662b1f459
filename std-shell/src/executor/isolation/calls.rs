//! Running compiled code so that a trap or a stop ends only that call.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::slice;
use std::sync::Mutex;

use jitport_core::internal::WrapperResult;
use jitport_core::platform::{Addr, RawResult};

use super::blocks::{HeapCode, code_block_at};
use super::protocol::{MAX_FAILURE_LEN, Outcome, Request};
use crate::executor::process::is_blocked_in_calls;
use crate::os::lock;
use crate::traps::{self, Limits, Stopper, Trap, TrapKind};
use crate::{Cause, Os, Report, StackFrame};

/// The calls that are running, by their ids.
static RUNNING: Mutex<BTreeMap<u64, Running>> = Mutex::new(BTreeMap::new());

struct Running {
    thread: libc::pthread_t,
    stopper: Stopper,
    /// Why it was first told to stop.
    stopped_for: Option<Cause>,
    /// What a callback answered in the place of results.
    failed_callback: Option<Vec<u8>>,
}

thread_local! {
    static CURRENT: Cell<Option<u64>> = const { Cell::new(None) };
}

/// The id of the call that this thread is running. Async-signal-safe.
pub(in crate::executor) fn current_call() -> Option<u64> {
    CURRENT.get()
}

/// The id of the call that `thread` is running.
pub(in crate::executor) fn call_on(thread: libc::pthread_t) -> Option<u64> {
    lock(&RUNNING).iter().find(|(_, call)| call.thread == thread).map(|(&id, _)| id)
}

/// Ends the call as soon as it is in compiled code.
pub(in crate::executor) fn stop(id: u64, cause: Cause) {
    if let Some(call) = lock(&RUNNING).get_mut(&id) {
        call.stopped_for.get_or_insert(cause);
        call.stopper.stop();
    }
}

/// Makes the call, and gives its outcome to `reply`.
pub(super) fn run<R>(request: &Request<'_>, reply: impl FnOnce(Outcome<'_>) -> R) -> R {
    // glibc's `calloc` takes a lock, and has no per-thread cache.
    let (len, mut on_stack) = (request.results_len as usize, [0; 128]);
    match on_stack.get_mut(..len) {
        Some(results) => reply(run_into(request, results)),
        None => reply(run_into(request, &mut vec![0; len])),
    }
}

fn run_into<'a>(request: &Request<'_>, results: &'a mut [u8]) -> Outcome<'a> {
    type Trampoline = unsafe extern "C" fn(*const u8, *const u8, *mut u8);
    let &Request { id, trampoline, function, args, .. } = request;
    // SAFETY: the code has no unwind tables, and nothing here maps a return address to a function.
    let mut limits = unsafe { Limits::new().redirect_returns() };
    if !is_blocked_in_calls(traps::TICK_SIGNAL) {
        limits = limits.signal_is_unblocked();
    }
    // SAFETY: `pthread_self` has no preconditions.
    let (thread, stopper) = (unsafe { libc::pthread_self() }, limits.stopper());
    let running = Running { thread, stopper, stopped_for: None, failed_callback: None };
    lock(&RUNNING).insert(id, running);
    CURRENT.set(Some(id));
    // SAFETY: the controller is trusted with the code, and the closure owns nothing to drop.
    let returned = unsafe {
        let (trampoline, results) = (trampoline.as_function::<Trampoline>(), results.as_mut_ptr());
        let call = || trampoline(function.as_ptr(), args.as_ptr(), results);
        traps::catch_with(&HeapCode, limits, call, |trap| trap)
    };
    CURRENT.set(None);
    let running = lock(&RUNNING).remove(&id);
    let Err(trap) = returned else { return Outcome::Returned(results) };
    let (stopped_for, failed_callback) =
        running.map(|it| (it.stopped_for, it.failed_callback)).unwrap_or_default();
    let cause = match trap.kind {
        TrapKind::Fault { signal: signal @ (libc::SIGSEGV | libc::SIGBUS), address } => {
            Cause::signal(signal, address)
        }
        // As in a crash report, the address of any other fault is the instruction's.
        TrapKind::Fault { signal, .. } => Cause::signal(signal, trap.pc),
        TrapKind::StackOverflow => Cause::stack_overflow(crate::executor::crash::stack_limit()),
        TrapKind::Refused(error) => return Outcome::Refused(error.to_string()),
        TrapKind::Stopped | TrapKind::TimedOut => stopped_for.unwrap_or(Cause::Cancelled),
    };
    Outcome::Stopped(Box::new(Report::new(cause, backtrace(&trap))), failed_callback)
}

fn backtrace(trap: &Trap) -> Vec<StackFrame> {
    let frame = |&at: &Addr| StackFrame::at(at, code_block_at(at).map(|block| block.start()));
    trap.pc.iter().chain(&trap.callers).map(frame).collect()
}

type Dispatch = unsafe extern "C" fn(*const u8, *const u8, *const u8, usize) -> RawResult;

/// Calls the controller's callback `tag`, and returns 1 if its answer has filled `results`. If not,
/// the code must trap, and the answer goes back with the call's outcome.
///
/// Compiled code could do this itself, but would leak the answer if it were stopped half way.
///
/// # Safety
///
/// `dispatch` and `context` are as the Setup has them, and both buffers have their lengths.
pub(super) unsafe extern "C" fn call_host(
    dispatch: Dispatch,
    context: *const u8,
    tag: *const u8,
    args: *const u8,
    args_len: usize,
    results: *mut u8,
    results_len: usize,
) -> usize {
    // SAFETY: the caller's promise.
    let (answer, results) = unsafe {
        let answer = WrapperResult::from_raw(&Os, dispatch(context, tag, args, args_len));
        (answer, slice::from_raw_parts_mut(results, results_len))
    };
    let has_results = match answer.get() {
        Ok(bytes) if bytes.len() == results.len() => {
            results.copy_from_slice(bytes);
            true
        }
        Ok(failure) | Err(failure) => {
            let failure = &failure[..failure.len().min(MAX_FAILURE_LEN / 2)];
            if let Some(id) = CURRENT.get()
                && let Some(call) = lock(&RUNNING).get_mut(&id)
            {
                call.failed_callback = Some(failure.to_vec());
            }
            false
        }
    };
    // Asking makes a stop that is waiting take effect as this returns. A loop around a callback is
    // hardly ever in compiled code, so the timer alone would seldom find it there.
    traps::should_stop();
    has_results.into()
}
