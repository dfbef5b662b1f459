//! What this process inherited, which a program that runs in it must find as it was.
//!
//! Before `main`, Rust's runtime ignores `SIGPIPE` and opens the standard streams that are closed.

#![allow(unsafe_code, reason = "runs before `main`, and only libc has signal actions")]

use std::sync::OnceLock;
use std::{mem, ptr};

use jitport::internal::Mask;
use libc::{SIG_DFL, SIGCHLD, SIGPIPE, c_int, sighandler_t};

struct Inherited {
    /// Each is the default or ignored, since `exec` removes handlers.
    actions: [(c_int, sighandler_t); 2],
    is_closed: [bool; 3],
    mask: Mask,
}

static INHERITED: OnceLock<Inherited> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static RECORD: extern "C" fn() = record;

extern "C" fn record() {
    // SAFETY: these calls only read.
    let inherited = unsafe {
        let actions = [SIGPIPE, SIGCHLD].map(|signal| {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &raw mut action);
            (signal, action.sa_sigaction)
        });
        let is_closed = [0, 1, 2].map(|fd| libc::fcntl(fd, libc::F_GETFD) == -1);
        Inherited { actions, is_closed, mask: Mask::current() }
    };
    let _ = INHERITED.set(inherited);
}

/// While `SIGCHLD` is ignored the kernel throws a child's status away, so every tool seems to fail.
pub(crate) fn allow_waiting_for_children() {
    // SAFETY: the default action is always sound.
    unsafe { libc::signal(SIGCHLD, SIG_DFL) };
}

/// Restores the inherited signal actions and mask, and closes the streams that were closed. That
/// also discards a `SIGCHLD` that is pending from our own children.
pub(crate) fn restore() {
    let Some(Inherited { actions, is_closed, mask }) = INHERITED.get() else { return };
    // SAFETY: neither action is a handler. Nothing owns the runtime's streams, and `std` treats a
    // closed one as empty.
    unsafe {
        actions.iter().for_each(|&(signal, action)| _ = libc::signal(signal, action));
        mask.install();
        (0..).zip(is_closed).filter(|(_, closed)| **closed).for_each(|(fd, _)| _ = libc::close(fd));
    }
}
