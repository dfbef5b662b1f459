//! The host when there is `std`.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::panic::AssertUnwindSafe;
use std::io::{self, ErrorKind};
use std::os::fd::{FromRawFd, OwnedFd};
use std::panic::catch_unwind;
use std::string::String;

pub(crate) use jitport::Os as Host;

use crate::status::*;

pub(crate) const HOST: Host = Host;

pub(crate) fn thread_error() -> *mut jitport_error {
    std::thread_local! {
        static ERROR: UnsafeCell<jitport_error> = const { UnsafeCell::new(jitport_error::NONE) };
    }
    ERROR.with(UnsafeCell::get)
}

/// Runs `body`, and lets no panic out.
#[inline]
pub(crate) fn enter<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|cause| {
        let formatted = cause.downcast_ref().map(String::as_str);
        let text = formatted.or(cause.downcast_ref().copied()).unwrap_or("for no stated reason");
        Err(Failure::new(JITPORT_ERROR_INTERNAL, format_args!("jitport panicked: {text}")))
    })
}

/// A descriptor of our own for what `fd` names, so that the caller keeps its own whatever happens.
pub(crate) fn duplicate(fd: c_int, name: &str) -> Result<OwnedFd> {
    // SAFETY: asking for a duplicate of any number is harmless.
    match unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, libc::STDERR_FILENO + 1) } {
        -1 => {
            let error = io::Error::last_os_error();
            let code = error.raw_os_error().unwrap_or(0);
            Err(Failure::refused(code, format_args!("cannot duplicate {name} ({fd}): {error}")))
        }
        // SAFETY: the descriptor is new.
        copy => Ok(unsafe { OwnedFd::from_raw_fd(copy) }),
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        let code = error.raw_os_error().unwrap_or(0);
        let status = match (code, error.kind()) {
            // This is how a socket's read timeout ends.
            (_, ErrorKind::WouldBlock) => {
                return Self::record(JITPORT_ERROR_TIMED_OUT, code, &"the socket timed out");
            }
            (_, ErrorKind::TimedOut) => JITPORT_ERROR_TIMED_OUT,
            (_, ErrorKind::BrokenPipe) => JITPORT_ERROR_CLOSED,
            (_, ErrorKind::ConnectionReset) => JITPORT_ERROR_PEER,
            (1.., _) => return Self::refused(code, error),
            (_, ErrorKind::InvalidInput) => JITPORT_ERROR_INVALID,
            (_, ErrorKind::InvalidData | ErrorKind::UnexpectedEof) => JITPORT_ERROR_PEER,
            _ => JITPORT_ERROR_REFUSED,
        };
        Self::record(status, code, &error)
    }
}
