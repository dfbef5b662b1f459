//! Installing the signal handler, and passing on the signals that are not ours.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};
use std::{mem, ptr};

use libc::{SIG_DFL, SIG_IGN, siginfo_t};

use super::timer::TICK_SIGNAL;
use super::{cpu, handle_signal, sanitizers};
use crate::fork_locks::locked;
use crate::signals::Mask;

pub(super) const SIGNALS: [c_int; 6] =
    [TICK_SIGNAL, libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP];
pub(super) const FAULTS: &[c_int] = SIGNALS.split_at(1).1;

/// Held to set any `OnceLock` of this feature, so that no forked child finds one half set.
pub(super) static LOCK: Mutex<()> = Mutex::new(());
static PREVIOUS: [OnceLock<Previous>; SIGNALS.len()] = [const { OnceLock::new() }; _];

type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// The action that ours replaced.
struct Previous {
    action: libc::sigaction,
    /// Whether a handler with `SA_RESETHAND` has had its one signal.
    is_spent: AtomicBool,
}

pub(super) fn fault_handlers() {
    FAULTS.iter().for_each(|&signal| install(signal));
}

pub(super) fn tick_handler() {
    install(TICK_SIGNAL);
}

fn previous(signal: c_int) -> Option<&'static OnceLock<Previous>> {
    SIGNALS.iter().position(|&ours| ours == signal).map(|index| &PREVIOUS[index])
}

fn install(signal: c_int) {
    let previous = previous(signal).expect("it is one of ours");
    let sigaction =
        if signal == TICK_SIGNAL { sanitizers::real_sigaction() } else { libc::sigaction };
    // SAFETY: zeros are an action, the handler is async-signal-safe, and these signals can have one.
    locked(&LOCK, |()| unsafe {
        if previous.get().is_some() {
            return;
        }
        let (mut old, mut new): (libc::sigaction, libc::sigaction) = mem::zeroed();
        sigaction(signal, ptr::null(), &raw mut old);
        previous.get_or_init(|| Previous { action: old, is_spent: AtomicBool::new(false) });

        let had_handler = !matches!(old.sa_sigaction, SIG_DFL | SIG_IGN);
        let restart = if had_handler { old.sa_flags & libc::SA_RESTART } else { libc::SA_RESTART };
        new.sa_sigaction = cpu::on_signal as Handler as usize;
        new.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | restart;
        libc::sigfillset(&raw mut new.sa_mask);
        sigaction(signal, &raw const new, ptr::null_mut());
    });
}

pub(super) unsafe extern "C" fn on_signal(
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut c_void,
) {
    // SAFETY: the kernel passes both, or a later handler passes them on.
    unsafe {
        if !handle_signal(signal, info.cast(), context)
            && let Some(previous) = previous(signal).and_then(OnceLock::get)
        {
            previous.deliver(signal, info, context);
        }
    }
}

impl Previous {
    /// Does what the kernel would have done with this action.
    ///
    /// # Safety
    ///
    /// The arguments are those of a signal handler. A handler that chains may have passed null.
    unsafe fn deliver(&self, signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
        let has = |flag| self.action.sa_flags & flag != 0;
        // SAFETY: the caller's promise.
        let (details, interrupted) =
            unsafe { (info.as_ref(), context.cast::<libc::ucontext_t>().as_ref()) };
        let is_fault = details.is_some_and(|info| is_from_cpu(signal, info));
        let handler = match self.action.sa_sigaction {
            SIG_IGN if !is_fault => return,
            SIG_DFL | SIG_IGN => return default_action(signal, is_fault),
            _ if has(libc::SA_RESETHAND) && self.is_spent.swap(true, Relaxed) => {
                return default_action(signal, is_fault);
            }
            handler => handler,
        };
        let mut mask =
            interrupted.map_or_else(Mask::current, |it| Mask::of(&[]).with(&it.uc_sigmask));
        mask = mask.with(&self.action.sa_mask);
        if !has(libc::SA_NODEFER) {
            mask = mask.and(signal);
        }
        let ours = mask.install();
        // SAFETY: the flag gives the handler's type.
        unsafe {
            if has(libc::SA_SIGINFO) {
                mem::transmute::<usize, Handler>(handler)(signal, info, context);
            } else {
                mem::transmute::<usize, unsafe extern "C" fn(c_int)>(handler)(signal);
            }
        }
        ours.install();
    }
}

/// Whether the interrupted instruction caused the signal, rather than `kill` or a memory scrubber.
pub(super) fn is_from_cpu(signal: c_int, info: &siginfo_t) -> bool {
    let is_late = (signal, info.si_code) == (libc::SIGBUS, libc::BUS_MCEERR_AO);
    FAULTS.contains(&signal) && info.si_code > 0 && !is_late
}

fn default_action(signal: c_int, is_fault: bool) {
    if signal == TICK_SIGNAL {
        return;
    }
    // SAFETY: both calls are async-signal-safe.
    unsafe {
        libc::signal(signal, SIG_DFL);
        // An instruction that faulted does so again when the handler returns, which leaves the true
        // cause in a core dump. A breakpoint may not.
        if !is_fault || signal == libc::SIGTRAP {
            libc::raise(signal);
        }
    }
}
