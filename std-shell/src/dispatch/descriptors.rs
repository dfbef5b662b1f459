//! A transport over pipes or a socket.

use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::{Errno, ReadWriteFlags, pwritev2, retry_on_intr};
use rustix::net::{SendFlags, send, sockopt};
use rustix::pipe::fcntl_setpipe_size;
use rustix::thread::sched_getaffinity;

use super::Transport;

/// About as long as falling asleep and being woken takes. The next message is often nearer.
const SPIN: Duration = Duration::from_micros(50);

/// How long a write waits for room after an interrupt.
const LAST_WRITES: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// The most that an unprivileged process may ask for by default.
const PIPE_LEN: usize = 1 << 20;

/// A [`Transport`] over file descriptors, blocking or not. Their flags are left as they are.
///
/// Writing to a pipe that the peer has closed raises `SIGPIPE`, which Rust programs ignore.
#[derive(Debug)]
pub struct Descriptors {
    input: OwnedFd,
    output: OwnedFd,
    output_type: FileType,
    interrupted: OwnedFd,
    /// On one CPU the peer cannot run while this side spins.
    spins: bool,
}

impl Descriptors {
    /// Reads from `input` and writes to `output`.
    ///
    /// # Errors
    ///
    /// If the process has no descriptor to spare.
    pub fn new(input: impl Into<OwnedFd>, output: impl Into<OwnedFd>) -> io::Result<Self> {
        let (input, output) = (input.into(), output.into());
        let output_type = FileType::from_raw_mode(fstat(&output)?.st_mode);
        // Either only makes it faster, and fails on other kinds of file.
        let _ = match output_type {
            FileType::Socket => sockopt::set_tcp_nodelay(&output, true),
            _ => fcntl_setpipe_size(&input, PIPE_LEN).map(drop),
        };
        Ok(Self {
            output_type,
            input,
            output,
            interrupted: eventfd(0, EventfdFlags::CLOEXEC)?,
            // The call fails where there are more CPUs than its set has room for.
            spins: sched_getaffinity(None).map_or(true, |cpus| cpus.count() > 1),
        })
    }

    /// Reads from and writes to one socket.
    ///
    /// # Errors
    ///
    /// If the process has no descriptor to spare.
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

    fn write_without_waiting(&self, bytes: &[u8]) -> rustix::io::Result<usize> {
        const CURRENT_OFFSET: u64 = u64::MAX;
        let (output, slices) = (&self.output, [IoSlice::new(bytes)]);
        match self.output_type {
            FileType::Socket => send(output, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT),
            FileType::Fifo => {
                match pwritev2(output, &slices, CURRENT_OFFSET, ReadWriteFlags::NOWAIT) {
                    // Named pipes cannot do it, nor can any before Linux 6.4.
                    Err(Errno::OPNOTSUPP | Errno::NOSYS) => rustix::io::write(output, bytes),
                    outcome => outcome,
                }
            }
            _ => rustix::io::write(output, bytes),
        }
    }

    fn wait_for_room(&self) -> io::Result<()> {
        let mut both = [
            PollFd::new(&self.output, PollFlags::OUT),
            PollFd::new(&self.interrupted, PollFlags::IN),
        ];
        retry_on_intr(|| poll(&mut both, None))?;
        if both[0].revents().is_empty()
            && retry_on_intr(|| poll(&mut both[..1], Some(&LAST_WRITES)))? == 0
        {
            return Err(Errno::PIPE.into());
        }
        Ok(())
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
            match self.write_without_waiting(bytes) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(len) => bytes = &bytes[len..],
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => self.wait_for_room()?,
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
