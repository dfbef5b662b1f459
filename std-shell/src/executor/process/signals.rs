//! What a dying thread does: tell the monitor, wait for it, and die.
//!
//! The thread may hold any lock, `malloc`'s included, so this code takes none and allocates
//! nothing. The monitor does the rest on its own thread, and is not waited for if it gets stuck.

use std::ffi::{c_int, c_void};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{mem, process, ptr};

use jitport_core::connection::sps::Encode;
use jitport_core::platform::Addr;
use rustix::net::{RecvFlags, SendFlags, recv, send, sockopt};

use super::backtrace::Registers;
use super::stacks;
use crate::Cause;
use crate::executor::services::code_pages::try_segment_at;
use crate::report::FATAL_SIGNALS;

/// How long a dying thread waits for the monitor.
const PATIENCE: Duration = Duration::from_secs(3);

/// Sent to a thread that has run past its time, to learn where it is.
const WHERE_ARE_YOU: c_int = libc::SIGXCPU;

/// A message to the monitor. With neither part, it only wakes the monitor up.
pub(super) type Notice = (Option<Cause>, Option<Registers>);
pub(super) const NOTICE_LEN: usize = 512;

/// The socket to the monitor, and the process that has one. A forked child does not.
static MONITOR: OnceLock<(OwnedFd, u32)> = OnceLock::new();
static DYING: AtomicBool = AtomicBool::new(false);
static EXIT_IS_OURS: AtomicBool = AtomicBool::new(false);

/// Sends fatal signals and calls of `exit` to the monitor at the other end of `socket`.
pub(super) fn install(socket: OwnedFd) -> io::Result<()> {
    sockopt::set_socket_timeout(&socket, sockopt::Timeout::Recv, Some(PATIENCE))?;
    MONITOR
        .set((socket, process::id()))
        .map_err(|_| io::Error::other("it has a monitor already"))?;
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
    MONITOR.get().is_some_and(|(_, owner)| *owner == process::id())
}

/// Has a worker send its registers and stop for good.
pub(super) fn ask_where(worker: libc::pthread_t) {
    extern "C" fn answer(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
        // SAFETY: the kernel passes the context of the interrupted code.
        notify(&(None, unsafe { Registers::of(context) }));
        loop {
            std::thread::sleep(PATIENCE);
        }
    }
    handle(WHERE_ARE_YOU, answer);
    // SAFETY: workers never exit, so the thread exists.
    unsafe { libc::pthread_kill(worker, WHERE_ARE_YOU) };
}

/// Sends `notice` if this process has a monitor, and returns the socket to it.
pub(super) fn notify(notice: &Notice) -> Option<&'static OwnedFd> {
    let (socket, _) = MONITOR.get().filter(|(_, owner)| *owner == process::id())?;
    let mut message = io::Cursor::new([0; NOTICE_LEN]);
    notice.encode(&mut |part| _ = message.write(part));
    send(socket, message.get_ref(), SendFlags::NOSIGNAL).ok().map(|_| socket)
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
        Some(address) => Cause::StackOverflow { address },
        None => Cause::Signal { number, address },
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
    let heard = notify(&(Some(cause), registers)).is_some_and(|socket| {
        rustix::io::retry_on_intr(|| recv(socket, &mut [0], RecvFlags::empty())).is_ok()
    });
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
    let _ = rustix::io::write(rustix::stdio::stderr(), &line.get_ref()[..line.position() as usize]);
}
