//! The caller's descriptors, and how using one fails.

use core::ffi::c_int;
use std::io::{self, ErrorKind};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use crate::status::*;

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

/// A [`duplicate`] of a Unix socket. No other kind can carry a ring's memory.
pub(crate) fn unix_socket(fd: c_int, name: &str) -> Result<UnixStream> {
    let socket = UnixStream::from(duplicate(fd, name)?);
    match socket.local_addr() {
        Ok(_) => Ok(socket),
        Err(_) => Err(Failure::invalid(format_args!("{name} ({fd}) is not a Unix socket"))),
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        let code = error.raw_os_error().unwrap_or(0);
        let status = match (code, error.kind()) {
            (_, ErrorKind::TimedOut) => JITPORT_ERROR_TIMED_OUT,
            (_, ErrorKind::BrokenPipe) => JITPORT_ERROR_CLOSED,
            (_, ErrorKind::ConnectionReset) => JITPORT_ERROR_PEER,
            (1.., _) => return Self::refused(code, error),
            // These are how a ring server that has stopped, or is full, turns a client away.
            (_, ErrorKind::ConnectionAborted) => JITPORT_ERROR_CLOSED,
            (_, ErrorKind::QuotaExceeded) => JITPORT_ERROR_OVER_LIMIT,
            (_, ErrorKind::InvalidInput) => JITPORT_ERROR_INVALID,
            (_, ErrorKind::InvalidData | ErrorKind::UnexpectedEof) => JITPORT_ERROR_PEER,
            _ => JITPORT_ERROR_REFUSED,
        };
        Self::record(status, code, &error)
    }
}
