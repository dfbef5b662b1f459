//! Crash reports: the handlers for fatal signals and `exit`, and the backtraces that they lead to.
//!
//! A thread that crashes may hold any lock, `malloc`'s included. So its handler allocates nothing
//! and only passes its registers to the monitor thread, which unwinds, symbolizes and prints. If
//! the monitor gets stuck, the thread prints one line itself. Then it dies of the original signal.

#![allow(unsafe_code, reason = "handles signals, and reads another thread's stack")]

mod backtrace;
#[cfg(feature = "symbolize")]
mod debug_object;
mod stacks;
mod symbols;

use std::ffi::{c_int, c_void};
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;
use std::{mem, process, ptr};

use jitport_core::internal::extension::FATAL_SIGNALS;
use jitport_core::platform::Addr;

pub(super) use backtrace::Registers;
pub(super) use stacks::{prepare_thread, prepare_worker, stack_limit};
pub(super) use symbols::{check_loader, demangled, is_executors, loader_is_free};

use super::event_count::EventCount;
use super::{isolation, recovery};
use crate::Cause;
use crate::deadline::Deadline;
use crate::diagnostics::print_from_handler;
use crate::executor::services::code_pages::try_code_segment_at;
use crate::os::lock;

/// How long a crashed thread waits for the monitor.
const REPORT_TIMEOUT: Duration = Duration::from_secs(3);

/// Stops a worker whose call has timed out, so that its registers can be read.
pub(super) const STOP_SIGNAL: c_int = libc::SIGXCPU;

/// Wakes the monitor, for a pending report or a change of its limits.
pub(super) static MONITOR_WAKEUP: EventCount = EventCount(AtomicU32::new(0));
static REPORTED: EventCount = EventCount(AtomicU32::new(0));

/// What to report. Only the monitor and the one thread that has claimed the report take this lock.
static PENDING: Mutex<Option<(Cause, Culprit)>> = Mutex::new(None);

/// The process that has a monitor. A forked child does not.
static MONITORED: OnceLock<u32> = OnceLock::new();
static IS_CLAIMED: AtomicBool = AtomicBool::new(false);
static EXIT_IS_OURS: AtomicBool = AtomicBool::new(false);

/// What is known of the thread that has ended the executor.
#[derive(Clone, Copy, Default)]
pub(super) struct Culprit {
    pub(super) registers: Option<Registers>,
    /// The id of the isolated call that it was running.
    pub(super) call: Option<u64>,
}

/// Sends fatal signals and calls of `exit` to the monitor.
pub(super) fn install() -> io::Result<()> {
    MONITORED.set(process::id()).map_err(|_| io::Error::other("it has a monitor already"))?;
    FATAL_SIGNALS.iter().for_each(|&(signal, _)| set_handler(signal, on_fatal_signal));
    #[cfg(target_env = "gnu")]
    {
        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(c_int, *mut c_void), arg: *mut c_void) -> c_int;
        }
        extern "C" fn exiting(status: c_int, _: *mut c_void) {
            if !EXIT_IS_OURS.load(Ordering::Relaxed) {
                report_and_wait(Cause::Exit(status), None);
            }
        }
        // SAFETY: the handler ignores its argument.
        unsafe { on_exit(exiting, ptr::null_mut()) };
    }
    Ok(())
}

/// The executor itself is about to exit, which is nothing to report.
pub(super) fn expect_exit() {
    EXIT_IS_OURS.store(true, Ordering::Relaxed);
}

/// Claims the right to report, which only the first cause gets. Returns `false` if it is taken.
pub(super) fn claim_report() -> bool {
    !IS_CLAIMED.swap(true, Ordering::Relaxed)
}

/// Whether this process reports its crashes.
pub(super) fn are_reported() -> bool {
    MONITORED.get().is_some_and(|&monitored| monitored == process::id())
}

/// Called by the monitor. If a thread is waiting for its report, calls `report` and wakes it.
pub(super) fn report_pending(report: impl FnOnce(Cause, Culprit)) {
    let pending = lock(&PENDING).take();
    if let Some((cause, culprit)) = pending {
        report(cause, culprit);
        REPORTED.notify();
    }
}

/// Stops a worker for good, and returns its registers if they come in time.
pub(super) fn stop_worker(worker: libc::pthread_t, deadline: Deadline) -> Option<Registers> {
    static REGISTERS: OnceLock<Option<Registers>> = OnceLock::new();
    static STOPPED: EventCount = EventCount(AtomicU32::new(0));
    extern "C" fn on_stop_signal(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
        // SAFETY: the kernel passes the context of the interrupted code.
        let _ = REGISTERS.set(unsafe { Registers::of(context) });
        STOPPED.notify();
        loop {
            std::thread::sleep(REPORT_TIMEOUT);
        }
    }
    set_handler(STOP_SIGNAL, on_stop_signal);
    // SAFETY: workers never exit, so the thread exists.
    unsafe { libc::pthread_kill(worker, STOP_SIGNAL) };
    STOPPED.wait(0, Some(deadline));
    *REGISTERS.get()?
}

pub(super) fn set_handler(
    signal: c_int,
    handler: extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void),
) {
    // SAFETY: the action is fully initialised, and every handler here is async-signal-safe.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = handler as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigfillset(&raw mut action.sa_mask);
        libc::sigaction(signal, &raw const action, ptr::null_mut());
    }
}

extern "C" fn on_fatal_signal(number: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both. JIT'd code that chains to this handler may pass null.
    let (address, registers) = unsafe {
        let from_cpu = info.as_ref().filter(|info| (1..libc::SI_KERNEL).contains(&info.si_code));
        (from_cpu.map(|info| Addr::from_ptr(info.si_addr())), Registers::of(context))
    };
    let overflowed =
        |&address: &Addr| stacks::is_overflow(address, registers.map(Registers::stack_pointer));
    let cause = match address.filter(|address| number == libc::SIGSEGV && overflowed(address)) {
        Some(address) => Cause::stack_overflow(address),
        None => Cause::signal(number, address),
    };
    // SAFETY: as above.
    if unsafe { recovery::on_fault(cause, context) } {
        return;
    }
    report_and_wait(cause, registers);
    // SAFETY: both calls are async-signal-safe. The signal arrives as this handler returns.
    unsafe {
        libc::signal(number, libc::SIG_DFL);
        libc::raise(number);
    }
}

/// Passes `cause` to the monitor, and waits until it has been reported.
pub(super) fn report_and_wait(cause: Cause, registers: Option<Registers>) {
    if !are_reported() {
        return;
    }
    if !claim_report() {
        // Another thread crashed first, and the process is to die of that one's signal.
        return std::thread::sleep(REPORT_TIMEOUT + Duration::from_secs(1));
    }
    let reports = REPORTED.count();
    *lock(&PENDING) = Some((cause, Culprit { registers, call: isolation::current_call() }));
    MONITOR_WAKEUP.notify();
    let was_reported = REPORTED.wait(reports, Some(Deadline::after(REPORT_TIMEOUT)));
    if matches!(cause, Cause::Exit(_)) {
        // The libraries' destructors have yet to run, and may crash or exceed a limit.
        IS_CLAIMED.store(false, Ordering::Relaxed);
    } else if !was_reported {
        report_briefly(cause, registers.map(Registers::pc));
    }
}

/// Prints a one-line report without the monitor, which may be waiting for a lock of this thread's.
pub(super) fn report_briefly(cause: Cause, pc: Option<Addr>) {
    let mut line = io::Cursor::new([0; 256]);
    let _ = write!(line, "jitport: {cause}");
    let _ = match pc.map(|pc| (pc, try_code_segment_at(pc).map(|segment| segment.start()))) {
        Some((pc, Some(start))) => {
            write!(line, " in allocation {start}+{:#x}", pc.get() - start.get())
        }
        Some((pc, None)) => write!(line, " in code at {pc}"),
        None => Ok(()),
    };
    let _ = writeln!(line, "\nno backtrace: the process is too damaged");
    print_from_handler(&line.get_ref()[..line.position() as usize]);
}
