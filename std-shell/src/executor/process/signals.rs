//! What a dying thread does: tell the monitor, wait for it, and die.
//!
//! The thread may hold any lock, `malloc`'s included, so this code takes none and allocates
//! nothing. The monitor does the rest on its own thread, and is not waited for if it gets stuck.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{mem, process, ptr};

use jitport_core::connection::sps::Encode;
use jitport_core::platform::{Addr, Pages};
use rustix::net::{RecvFlags, SendFlags, recv, send, sockopt};

use super::backtrace::Registers;
use crate::report::FATAL_SIGNALS;
use crate::{Cause, Os};

/// How long a dying thread waits for the monitor.
const PATIENCE: Duration = Duration::from_secs(3);

/// Sent to a thread that has run past its time, to learn where it is.
const WHERE_ARE_YOU: c_int = libc::SIGXCPU;

/// Room for the kernel's frame with the largest vector registers, and for the handler.
const SIGNAL_STACK_LEN: usize = 64 * 1024;

/// How far below its stack a thread may touch when it overflows.
const GUARD_LEN: u64 = 64 * 1024;

/// A message to the monitor. With neither part, it only wakes the monitor up.
pub(super) type Notice = (Option<Cause>, Option<Registers>);
pub(super) const NOTICE_LEN: usize = 512;

/// The socket to the monitor, and the process that has one. A forked child does not.
static MONITOR: OnceLock<(OwnedFd, u32)> = OnceLock::new();
static DYING: AtomicBool = AtomicBool::new(false);
static EXIT_IS_OURS: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The lowest address of this thread's stack, once it is prepared.
    static STACK_LIMIT: Cell<u64> = const { Cell::new(0) };
}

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

/// Lets this thread report a stack overflow. Workers never exit, so nothing is undone.
pub(super) fn prepare_thread() {
    if STACK_LIMIT.get() != 0 {
        return;
    }
    // SAFETY: the attributes are initialised before they are read, and the new pages are ours.
    unsafe {
        let (mut attributes, mut lowest, mut len) = (mem::zeroed(), ptr::null_mut(), 0);
        if libc::pthread_getattr_np(libc::pthread_self(), &raw mut attributes) == 0 {
            libc::pthread_attr_getstack(&raw const attributes, &raw mut lowest, &raw mut len);
            libc::pthread_attr_destroy(&raw mut attributes);
        }
        STACK_LIMIT.set(Addr::from_ptr(lowest).get().max(1));
        if let Ok(stack) = Os.reserve(SIGNAL_STACK_LEN)
            && Os.commit(stack).is_ok()
        {
            let stack =
                libc::stack_t { ss_sp: stack.start().as_ptr(), ss_flags: 0, ss_size: stack.len() };
            libc::sigaltstack(&raw const stack, ptr::null_mut());
        }
    }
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
    let limit = STACK_LIMIT.get();
    let overflowed = |address: &Addr| {
        // A frame larger than the guard leaves the stack pointer below the limit.
        let stack_pointer = registers.map_or(limit, |registers| registers.stack_pointer());
        (stack_pointer.min(limit).saturating_sub(GUARD_LEN)..limit).contains(&address.get())
    };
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
    if MONITOR.get().is_none_or(|(_, owner)| *owner != process::id()) {
        return;
    }
    if !begin_dying() {
        // The first cause is the one to die of.
        return std::thread::sleep(PATIENCE + Duration::from_secs(1));
    }
    let heard = notify(&(Some(cause), registers)).is_some_and(|socket| {
        rustix::io::retry_on_intr(|| recv(socket, &mut [0], RecvFlags::empty())).is_ok()
    });
    if !heard && !matches!(cause, Cause::Exit(_)) {
        let mut line = io::Cursor::new([0; 128]);
        let _ = writeln!(line, "jitport: {cause}");
        let _ =
            rustix::io::write(rustix::stdio::stderr(), &line.get_ref()[..line.position() as usize]);
    }
}
