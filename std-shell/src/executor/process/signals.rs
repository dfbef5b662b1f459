//! What a dying thread does: tell the monitor, wait for it, and die.
//!
//! The thread may hold any lock, `malloc`'s included, so this code waits for none and
//! allocates nothing. The monitor does the rest on its own thread, and is not waited for if it gets stuck.

use std::ffi::{c_int, c_void};
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;
use std::{mem, process, ptr};

use jitport_core::platform::Addr;

use super::backtrace::Registers;
use super::event::Event;
use super::stacks;
use crate::Cause;
use crate::deadline::Deadline;
use crate::diagnostics::print_from_handler;
use crate::executor::services::code_pages::try_segment_at;
use crate::os::lock;
use jitport_core::connection::extension::FATAL_SIGNALS;

/// How long a dying thread waits for the monitor.
const PATIENCE: Duration = Duration::from_secs(3);

/// Sent to a thread that has run past its time, to learn where it is.
pub(super) const WHERE_ARE_YOU: c_int = libc::SIGXCPU;

/// The monitor has something new to look at.
pub(super) static NEWS: Event = Event::new();
static REPORTED: Event = Event::new();

/// What to report. Only the monitor and the one thread that has claimed the report take this lock.
static DEATH: Mutex<Option<(Cause, Option<Registers>)>> = Mutex::new(None);

/// The process that has a monitor. A forked child does not.
static MONITORED: OnceLock<u32> = OnceLock::new();
static DYING: AtomicBool = AtomicBool::new(false);
static EXIT_IS_OURS: AtomicBool = AtomicBool::new(false);

/// Sends fatal signals and calls of `exit` to the monitor.
pub(super) fn install() -> io::Result<()> {
    MONITORED.set(process::id()).map_err(|_| io::Error::other("it has a monitor already"))?;
    FATAL_SIGNALS.iter().for_each(|&(signal, _)| handle(signal, on_fatal_signal));
    #[cfg(target_env = "gnu")]
    {
        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(c_int, *mut c_void), arg: *mut c_void) -> c_int;
        }
        extern "C" fn exiting(status: c_int, _: *mut c_void) {
            if !EXIT_IS_OURS.load(Ordering::Relaxed) {
                last_words(Cause::Exit(status), None);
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

/// Claims the process's one report. Returns `false` if it was claimed before.
pub(super) fn begin_dying() -> bool {
    !DYING.swap(true, Ordering::Relaxed)
}

/// Whether this process reports its crashes.
pub(super) fn are_reported() -> bool {
    MONITORED.get().is_some_and(|&monitored| monitored == process::id())
}

/// Has the monitor `report` the death of a thread, if one waits for that, and lets the thread go on.
pub(super) fn attend(report: impl FnOnce(Cause, Option<Registers>)) {
    let death = lock(&DEATH).take();
    if let Some((cause, registers)) = death {
        report(cause, registers);
        REPORTED.signal();
    }
}

/// Stops a worker for good, and returns its registers if they come in time.
pub(super) fn stop_worker(worker: libc::pthread_t, deadline: Deadline) -> Option<Registers> {
    static PLACE: OnceLock<Option<Registers>> = OnceLock::new();
    static STOPPED: Event = Event::new();
    extern "C" fn answer(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
        // SAFETY: the kernel passes the context of the interrupted code.
        let _ = PLACE.set(unsafe { Registers::of(context) });
        STOPPED.signal();
        loop {
            std::thread::sleep(PATIENCE);
        }
    }
    handle(WHERE_ARE_YOU, answer);
    // SAFETY: workers never exit, so the thread exists.
    unsafe { libc::pthread_kill(worker, WHERE_ARE_YOU) };
    STOPPED.wait(0, Some(deadline));
    *PLACE.get()?
}

fn handle(signal: c_int, handler: extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void)) {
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
    last_words(cause, registers);
    // SAFETY: both calls are async-signal-safe. The signal arrives as this handler returns.
    unsafe {
        libc::signal(number, libc::SIG_DFL);
        libc::raise(number);
    }
}

fn last_words(cause: Cause, registers: Option<Registers>) {
    if !are_reported() {
        return;
    }
    if !begin_dying() {
        // The first cause is the one to die of.
        return std::thread::sleep(PATIENCE + Duration::from_secs(1));
    }
    let reports = REPORTED.count();
    *lock(&DEATH) = Some((cause, registers));
    NEWS.signal();
    let heard = REPORTED.wait(reports, Some(Deadline::after(PATIENCE)));
    if matches!(cause, Cause::Exit(_)) {
        // The libraries' destructors are still to come, and may crash or run away.
        DYING.store(false, Ordering::Relaxed);
    } else if !heard {
        report_briefly(cause, registers.map(Registers::pc));
    }
}

/// What can be said without the monitor, which may be stuck on a lock that this thread holds.
pub(super) fn report_briefly(cause: Cause, pc: Option<Addr>) {
    let mut line = io::Cursor::new([0; 256]);
    let _ = write!(line, "jitport: {cause}");
    let _ = match pc.map(|pc| (pc, try_segment_at(pc).map(|segment| segment.start()))) {
        Some((pc, Some(start))) => {
            write!(line, " in allocation {start}+{:#x}", pc.get() - start.get())
        }
        Some((pc, None)) => write!(line, " in code at {pc}"),
        None => Ok(()),
    };
    let _ = writeln!(line, "\nno backtrace: the process is too damaged");
    print_from_handler(&line.get_ref()[..line.position() as usize]);
}
