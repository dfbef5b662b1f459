//! Sharing the descriptor table with a program that assumes it has the table to itself.
//!
//! The executor's descriptors have high numbers. JIT'd code gets versions of `close`, `closefrom`
//! and `close_range` that skip them, as if they were not open. If a library or a raw system call
//! closes one anyway, [`Descriptor`] restores it.

use std::ffi::{c_int, c_uint};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use jitport_core::platform::Addr;

use super::HELPER_STACK_LEN;
use super::channel::check_open;
use crate::diagnostics;
use crate::dispatch::spawn;
use crate::os::Descriptor;

/// Fills the standard streams that are closed, so that no new descriptor takes their numbers
/// until the result is dropped.
pub(super) fn fill_closed_streams() -> Vec<OwnedFd> {
    let filler = |_| {
        let file = File::open("/dev/null").ok()?;
        (file.as_raw_fd() <= libc::STDERR_FILENO).then(|| file.into())
    };
    (0..=libc::STDERR_FILENO).filter(|&fd| check_open(fd).is_err()).filter_map(filler).collect()
}

/// Starts guarding the executor's descriptors. It is called once, before any JIT'd code runs.
pub(super) fn protect() -> io::Result<()> {
    diagnostics::pin_stderr()?;
    // A child that lives on, as a daemon does, must close the channel, or the controller would
    // never see its end.
    extern "C" fn in_child() {
        Descriptor::close_kept_in_child();
    }
    // SAFETY: the handler is async-signal-safe.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    Descriptor::start_keeper(|keep| spawn(c"jitport-keeper", HELPER_STACK_LEN, keep))
}

pub(super) fn interposer(name: &[u8]) -> Option<Addr> {
    match name {
        b"close" => Some(Addr::from_ptr(close as *const ())),
        b"closefrom" => Some(Addr::from_ptr(closefrom as *const ())),
        b"close_range" => Some(Addr::from_ptr(close_range as *const ())),
        _ => None,
    }
}

/// It may unwind, because `close` is a cancellation point.
unsafe extern "C-unwind" fn close(number: c_int) -> c_int {
    unsafe extern "C-unwind" {
        #[link_name = "close"]
        fn libc_close(number: c_int) -> c_int;
    }
    // SAFETY: this is the call that the program made, or one that only fails with `EBADF`.
    unsafe { libc_close(if Descriptor::is_kept(number) { -1 } else { number }) }
}

unsafe extern "C" fn close_range(mut first: c_uint, last: c_uint, flags: c_int) -> c_int {
    // SAFETY: this is the call that the program made, for a part of its range.
    let call = |first: c_uint, last: c_uint| unsafe {
        libc::syscall(libc::SYS_close_range, first, last, flags) as c_int
    };
    while let Some(kept) = Descriptor::next_kept(first).filter(|&kept| kept <= last) {
        if first < kept && call(first, kept - 1) != 0 {
            return -1;
        } else if kept == last {
            return 0;
        }
        first = kept + 1;
    }
    call(first, last)
}

unsafe extern "C" fn closefrom(first: c_int) {
    let first = first.max(0);
    // SAFETY: the program has asked for these to be closed.
    unsafe {
        if close_range(first.cast_unsigned(), c_uint::MAX, 0) != 0 {
            // Linux before 5.9 has no `close_range`.
            (first..libc::getdtablesize()).for_each(|number| _ = close(number));
        }
    }
}
