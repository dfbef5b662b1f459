//! A transport over pipes or a socket.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{SendFlags, sockopt};
use rustix::pipe::fcntl_setpipe_size;

use super::Transport;

/// About as long as falling asleep and being woken takes. The next message is often nearer.
const SPIN: Duration = Duration::from_micros(50);

/// The most that an unprivileged process may ask for by default.
const PIPE_LEN: usize = 1 << 20;

/// A [`Transport`] over file descriptors, blocking or not. Their flags are left as they are.
///
/// Writing to a pipe that the peer has closed raises `SIGPIPE`, which Rust programs ignore.
#[derive(Debug)]
pub struct Descriptors {
    input: OwnedFd,
    output: OwnedFd,
    output_is_socket: bool,
    interrupted: OwnedFd,
    /// On one CPU the peer cannot run while this side spins.
    spins: bool,
}

impl Descriptors {
    /// Reads from `input` and writes to `output`.
    pub fn new(input: impl Into<OwnedFd>, output: impl Into<OwnedFd>) -> io::Result<Self> {
        let (input, output) = (input.into(), output.into());
        // Both only make it faster, and fail on other kinds of file.
        let _ = fcntl_setpipe_size(&input, PIPE_LEN);
        let no_delay = sockopt::set_tcp_nodelay(&output, true);
        Ok(Self {
            input,
            output,
            output_is_socket: no_delay != Err(Errno::NOTSOCK),
            interrupted: eventfd(0, EventfdFlags::CLOEXEC)?,
            spins: rustix::thread::sched_getaffinity(None).is_ok_and(|cpus| cpus.count() > 1),
        })
    }

    /// Reads from and writes to one socket.
    pub fn socket(socket: impl Into<OwnedFd>) -> io::Result<Self> {
        let socket = socket.into();
        Self::new(socket.try_clone()?, socket)
    }

    /// Returns `false` if it was interrupted.
    fn wait_for_input(&self) -> io::Result<bool> {
        let mut both = [&self.input, &self.interrupted].map(|fd| PollFd::new(fd, PollFlags::IN));
        let start = Instant::now();
        while self.spins && start.elapsed() < SPIN {
            if retry_on_intr(|| poll(&mut both[..1], Some(&Timespec::default())))? > 0 {
                return Ok(true);
            }
            std::thread::yield_now();
        }
        retry_on_intr(|| poll(&mut both, None))?;
        Ok(both[1].revents().is_empty())
    }
}

impl Transport for Descriptors {
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.wait_for_input()? {
            match rustix::io::read(&self.input, &mut *buffer) {
                Err(Errno::INTR | Errno::AGAIN) => {}
                // The peer closed a socket in which it had left something unread.
                Err(Errno::CONNRESET) => break,
                outcome => return Ok(outcome?),
            }
        }
        Ok(0)
    }

    fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let written = if self.output_is_socket {
                rustix::net::send(&self.output, bytes, SendFlags::NOSIGNAL)
            } else {
                rustix::io::write(&self.output, bytes)
            };
            match written {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(len) => bytes = &bytes[len..],
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => {
                    retry_on_intr(|| poll(&mut [PollFd::new(&self.output, PollFlags::OUT)], None))?;
                }
                Err(Errno::CONNRESET) => return Err(Errno::PIPE.into()),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn interrupt(&self) {
        // Only a counter that is about to overflow refuses, and that is readable already.
        let _ = rustix::io::write(&self.interrupted, &1u64.to_ne_bytes());
    }
}
