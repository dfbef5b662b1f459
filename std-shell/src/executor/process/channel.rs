//! The ways in which an executor is told where its controller is.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};

use jitport_core::internal::executor::Launch;
use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout, stderr};

use super::shown;
use super::tcp::{self, PeerPolicy};
use crate::dispatch::{Descriptors, RING_ARGUMENT, Transport};
use crate::ring::RingStream;

#[derive(Debug, PartialEq)]
pub(super) enum Channel {
    Descriptors { input: RawFd, output: RawFd },
    Ring(RawFd),
    Adopt(RawFd),
    Listen(String, Launch),
    Connect(String),
}

impl Channel {
    /// Like LLVM's executor, this ignores the words after the channel.
    pub(super) fn parse(words: &[String]) -> Result<Self, String> {
        let first = words.first().ok_or("no channel was given")?;
        let fd = |text: &str| text.parse().ok().filter(|&fd: &RawFd| fd >= 0);
        let pair =
            |(input, output)| Some(Self::Descriptors { input: fd(input)?, output: fd(output)? });
        let wants_ring = words.get(1).is_some_and(|word| word == RING_ARGUMENT);
        match first.split_once('=') {
            Some(("filedescs", both)) => match both.split_once(',') {
                Some((input, output)) if input == output && wants_ring => fd(input).map(Self::Ring),
                both => both.and_then(pair),
            },
            Some(("listen", address)) => Some(Self::Listen(address.into(), Launch::Released)),
            Some(("tcp:listen", address)) => {
                Some(Self::Listen(address.into(), Launch::Development))
            }
            Some(("tcp:connect", address)) => Some(Self::Connect(address.into())),
            Some(("socket:adopt", socket)) => fd(socket).map(Self::Adopt),
            None if first == "stdio" => pair(("0", "1")),
            _ => words.get(1).and_then(|second| pair((first, second))),
        }
        .ok_or_else(|| format!("{} is not a channel", shown(first)))
    }

    pub(super) fn launch(&self) -> Launch {
        match self {
            Self::Descriptors { .. } | Self::Ring(_) => Launch::Released,
            Self::Listen(_, launch) => *launch,
            Self::Adopt(_) | Self::Connect(_) => Launch::Development,
        }
    }

    /// # Safety
    ///
    /// Nothing else in the process uses the descriptors that the channel names.
    pub(super) unsafe fn open(&self, policy: PeerPolicy) -> io::Result<Box<dyn Transport>> {
        let descriptors = match *self {
            Self::Descriptors { input, output } if input != output => {
                check_open(input).and(check_open(output))?;
                // SAFETY: both are open, and by the caller's promise ours.
                unsafe {
                    let take = if (input, output) == (0, 1) { take } else { own };
                    Descriptors::new(take(input)?, take(output)?)
                }
            }
            Self::Descriptors { input: socket, .. } | Self::Adopt(socket) | Self::Ring(socket) => {
                check_open(socket)?;
                // SAFETY: it is open, and by the caller's promise ours.
                let socket = unsafe { take(socket) }?;
                if matches!(self, Self::Ring(_)) && RingStream::can_be_offered() {
                    return Ok(Box::new(RingStream::offer(socket.into())?));
                }
                Descriptors::socket(socket)
            }
            Self::Listen(ref address, _) => {
                let accepted = tcp::accept_one(address, policy);
                Descriptors::socket(accepted.map_err(|error| failed("listen on", address, &error))?)
            }
            Self::Connect(ref address) => {
                let connected = tcp::connect(address, policy);
                Descriptors::socket(
                    connected.map_err(|error| failed("connect to", address, &error))?,
                )
            }
        };
        Ok(Box::new(descriptors?))
    }
}

fn failed(attempt: &str, address: &str, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {attempt} {}: {error}", shown(address)))
}

pub(super) fn check_open(fd: RawFd) -> io::Result<()> {
    // SAFETY: asking for the flags of any number is harmless.
    match unsafe { libc::fcntl(fd, libc::F_GETFD) } {
        -1 => Err(io::Error::other(format!("the descriptor {fd} is not open"))),
        _ => Ok(()),
    }
}

/// Like [`take`], but if `fd` is 0, 1 or 2, nothing is put in its place. A controller's pipe has
/// such a number when the controller was started with that standard stream closed.
///
/// # Safety
///
/// As for [`take`].
unsafe fn own(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    let owned = unsafe { OwnedFd::from_raw_fd(fd) };
    fcntl_setfd(&owned, FdFlags::CLOEXEC)?;
    Ok(owned)
}

/// Takes a descriptor out of reach of JIT'd code and of the programs that it starts.
///
/// A standard stream is moved to another number. The code then reads an empty input, and its
/// output goes to standard error.
///
/// # Safety
///
/// `fd` is open, and nothing else in the process uses it.
unsafe fn take(fd: RawFd) -> io::Result<OwnedFd> {
    if fd > libc::STDERR_FILENO {
        // SAFETY: the caller's promise.
        return unsafe { own(fd) };
    }
    // SAFETY: it is open.
    let moved = fcntl_dupfd_cloexec(unsafe { BorrowedFd::borrow_raw(fd) }, 3)?;
    let nothing = || File::options().read(true).write(true).open("/dev/null");
    match fd {
        libc::STDIN_FILENO => dup2_stdin(nothing()?)?,
        libc::STDOUT_FILENO => dup2_stdout(stderr())?,
        _ => dup2_stderr(nothing()?)?,
    }
    Ok(moved)
}
