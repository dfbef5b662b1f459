//! Lets a REPL's session go on after a cell that faults, throws, runs too long or is interrupted.
//!
//! LLVM's interpreters compile each cell as a static initializer, which the ORC runtime calls.
//! [`initializers`] has those calls come to [`cell`], which runs each one on a stack of its own and
//! can *abandon* it, by `siglongjmp`. The runtime then sees the initializer return, so its locks and
//! its calls to the controller stay in order.
//!
//! A signal handler cannot tell whether that is safe. It asks the [`supervisor`], a thread that
//! reads the stack, and that also finds a safe place for a cell that is to be stopped.

#![allow(unsafe_code, reason = "handles signals, and leaves frames without returning")]

mod cell;
mod exception;
mod hazards;
mod initializers;
mod link_errors;
mod locks;
mod supervisor;

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::time::Duration;
use std::{io, process};

use jitport_core::platform::Addr;

pub(super) use initializers::{adopt_initializers, adopted, forget};
pub(super) use link_errors::{note_link, note_missing_symbol};
pub(super) use supervisor::note_call;

use super::crash::{self, Registers};
use super::services::code_pages::try_code_segment_at;
use crate::Cause;
use crate::diagnostics::print_from_handler;
use crate::signals::Mask;
use supervisor::{Question, Verdict};

/// The process that recovers. A forked child does not.
static RECOVERING: OnceLock<u32> = OnceLock::new();

/// Turns recovery on, before the first call. `timeout` is how long each cell may run.
pub(super) fn enable(timeout: Option<Duration>) -> io::Result<()> {
    RECOVERING.get_or_init(process::id);
    supervisor::start(timeout)?;
    crash::set_handler(libc::SIGINT, on_stop_signal);
    crash::set_handler(crash::STOP_SIGNAL, on_stop_signal);
    // The controller must not take Ctrl-C, so it may have started this process with that blocked.
    Mask::of(&[libc::SIGINT]).unblock();
    Ok(())
}

fn is_enabled() -> bool {
    RECOVERING.get().is_some_and(|&recovering| recovering == process::id())
}

/// The function that JIT'd code gets in place of the process's `name`.
pub(super) fn interposer(name: &[u8]) -> Option<Addr> {
    let find = || locks::interposer(name).or_else(|| link_errors::stand_in(name));
    is_enabled().then(find)?.map(Addr::from_ptr)
}

/// Called by the handler of a fatal signal. Returns whether the process lives on, with the `context`
/// as this has left it.
///
/// # Safety
///
/// `context` is null or the handler's `ucontext_t`.
pub(super) unsafe fn on_fault(cause: Cause, context: *mut c_void) -> bool {
    // SAFETY: the caller's promise.
    let Some(registers) = (unsafe { Registers::of(context) }).filter(|_| is_enabled()) else {
        return false;
    };
    // The handler knows only the thread's own stack. The supervisor looks at the cell's.
    let cause = match cause {
        Cause::StackOverflow { address, .. } => Cause::signal(libc::SIGSEGV, Some(address)),
        cause => cause,
    };
    let was_fetching = cause == Cause::signal(libc::SIGSEGV, Some(registers.pc()));
    let hit_safepoint = was_fetching && supervisor::may_have_hit_safepoint();
    if !cell::is_running_here() {
        if hit_safepoint {
            supervisor::wait_for_safepoint();
        } else {
            print_from_handler(b"jitport: the session cannot go on: this is not a cell's thread\n");
        }
        return hit_safepoint;
    }
    // SAFETY: the caller's promise.
    unsafe { ask(Some(cause).filter(|_| !hit_safepoint), registers, context) }
}

/// Handles Ctrl-C on any thread, and the supervisor's signal on a cell's.
extern "C" fn on_stop_signal(number: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    if !is_enabled() {
        // SAFETY: both calls are async-signal-safe. The signal arrives as this handler returns.
        unsafe {
            libc::signal(number, libc::SIG_DFL);
            libc::raise(number);
        }
        return;
    }
    if number == libc::SIGINT {
        supervisor::note_interrupt();
    }
    // SAFETY: the kernel passes the context of the interrupted code.
    unsafe {
        if let Some(registers) = Registers::of(context).filter(|_| cell::is_running_here())
            && (try_code_segment_at(registers.pc()).is_some() || was_waiting(context))
        {
            ask(None, registers, context);
        }
    }
}

/// Whether the signal has cut a system call short.
///
/// # Safety
///
/// `context` is the handler's `ucontext_t`.
unsafe fn was_waiting(context: *mut c_void) -> bool {
    const SYSCALL: [u8; 2] = [0x0f, 0x05];
    // SAFETY: the caller's promise. Libraries and JIT'd code have readable bytes before their code.
    unsafe {
        let registers = &(*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs;
        let pc = Addr::new(registers[libc::REG_RIP as usize] as u64).as_ptr::<[u8; 2]>();
        registers[libc::REG_RAX as usize] == -i64::from(libc::EINTR) && pc.sub(1).read() == SYSCALL
    }
}

/// Does with this thread's cell as the supervisor says. Returns `false` if the process is to end.
///
/// # Safety
///
/// `context` is the handler's `ucontext_t`.
unsafe fn ask(fault: Option<Cause>, registers: Registers, context: *mut c_void) -> bool {
    let is_locking = locks::is_in_interposer();
    let verdict = supervisor::ask(Question { fault, registers, is_locking });
    if verdict == Verdict::Abandon {
        // SAFETY: the caller's promise, and the supervisor has found no hazard.
        unsafe { cell::abandon_after_handler(context) };
    }
    verdict != Verdict::End
}
