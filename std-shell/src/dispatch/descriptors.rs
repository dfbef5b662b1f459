//! A transport over pipes or a socket.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{io, mem};

use jitport_core::platform::Lanes;
use rustix::event::{PollFd, PollFlags, Secs, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, Shutdown, recv, shutdown};
use rustix::pipe::fcntl_setpipe_size;
use rustix::thread::sched_getaffinity;

use super::Transport;
use super::nonblocking::NonBlocking;
use crate::Os;
use crate::deadline::Deadline;
use crate::os::{Descriptor, Waker, generation};

/// How long a reader spins before it sleeps. Sleeping and being woken takes about as long, and the
/// next message often comes sooner.
const SPIN: Duration = Duration::from_micros(50);

/// Yielding lets a peer on the same CPU run, but delays the next try.
const TRIES_PER_YIELD: u64 = 4;

/// How long a write waits for room after an interrupt.
const LAST_WRITES: Duration = Duration::from_secs(1);

/// `poll` looks its descriptors up by number each time it wakes. If the program has given those
/// numbers to files that stay quiet, nothing ends the wait, so it must end by itself. The number of
/// seconds doubles between these two, so that an idle process hardly runs.
const FIRST_RECHECK: Secs = 2;
const LAST_RECHECK: Secs = 64;

/// The capacity asked for an input pipe: the most that an unprivileged process gets by default.
const PIPE_LEN: usize = 1 << 20;

/// A [`Transport`] over file descriptors, blocking or not. Their flags are left as they are.
///
/// It never raises `SIGPIPE`. If the program closes the descriptors, reading and writing fail, and
/// files that get the same numbers are left alone. Across a `fork` it works only in the process
/// that used it first.
#[derive(Debug)]
pub struct Descriptors {
    input: Arc<Polled>,
    output: Arc<Polled>,
    /// Holds one byte until a process claims the transport by taking it. After that it becomes
    /// readable only through an interrupt, or when the program closes it.
    waker: Waker,
    waker_number: LastNumber,
    /// The [`generation`] of the process that took the byte, or `None` if another process did.
    owner: OnceLock<Option<u32>>,
    is_interrupted: AtomicBool,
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
        let input = Polled::new(input)?;
        // This only makes it faster, and fails on other kinds of file.
        let _ = fcntl_setpipe_size(input.get()?, PIPE_LEN);
        Self::over(Arc::new(input), Arc::new(Polled::new(output)?))
    }

    /// Reads from and writes to one socket.
    ///
    /// # Errors
    ///
    /// If the process has no descriptor to spare.
    pub fn socket(socket: impl Into<OwnedFd>) -> io::Result<Self> {
        let socket = Arc::new(Polled::new(socket)?);
        Self::over(Arc::clone(&socket), socket)
    }

    fn over(input: Arc<Polled>, output: Arc<Polled>) -> io::Result<Self> {
        let waker = Waker::new()?;
        waker.wake();
        Ok(Self {
            waker_number: LastNumber::of(waker.receiver()?),
            input,
            output,
            waker,
            owner: OnceLock::new(),
            is_interrupted: AtomicBool::new(false),
            // The call fails where there are more CPUs than its set has room for.
            spins: sched_getaffinity(None).map_or(true, |cpus| cpus.count() > 1),
        })
    }

    /// Fails unless this process is the first to use the transport. A program may well make both
    /// ends of a channel, fork, and use one end in each process.
    fn claim(&self) -> io::Result<()> {
        let (this_process, mut owner) = (generation(), self.owner.get());
        if owner.is_none() {
            let receiver = self.waker.receiver()?;
            let take_byte = || matches!(recv(receiver, &mut [0], RecvFlags::DONTWAIT), Ok((1, _)));
            // A `fork` waits for this, so that no child inherits the cell half set.
            owner =
                Some(Os.enter(|_| self.owner.get_or_init(|| take_byte().then_some(this_process))));
        }
        if owner == Some(&Some(this_process)) {
            return Ok(());
        }
        Err(io::Error::other("the descriptors belong to the process on the other side of a fork"))
    }

    /// Waits until `file` is ready and returns it, or `None` after an interrupt.
    ///
    /// Polling a number that now belongs to the program does no harm, so the descriptors are checked
    /// only after the wait.
    fn sleep<'a>(&self, file: &'a Polled, events: PollFlags) -> io::Result<Option<BorrowedFd<'a>>> {
        let mut recheck = FIRST_RECHECK;
        // The flag guards no other data, and the waker wakes a thread that has missed it.
        while !self.is_interrupted.load(Relaxed) {
            let (polled, waker) = (file.number.get(), self.waker_number.get());
            let mut both = [PollFd::new(&polled, events), PollFd::new(&waker, PollFlags::IN)];
            match poll(&mut both, Some(&Timespec { tv_sec: recheck, tv_nsec: 0 })) {
                Ok(0) => recheck = LAST_RECHECK.min(2 * recheck),
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            let checked = file.get()?;
            if !both[1].revents().is_empty() || !is_ready(&both[0]) {
                self.waker_number.set(self.waker.receiver()?);
            } else if checked.as_raw_fd() == polled.as_raw_fd() {
                return Ok(Some(checked));
            }
        }
        Ok(None)
    }

    fn wait_for_room(&self) -> io::Result<()> {
        let has_room = self.sleep(&self.output, PollFlags::OUT)?.is_some()
            || Deadline::after(LAST_WRITES)
                .poll(&mut [PollFd::new(&self.output.get()?, PollFlags::OUT)])?;
        if has_room { Ok(()) } else { Err(Errno::PIPE.into()) }
    }
}

impl Transport for Descriptors {
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.claim()?;
        let (start, mut may_retry) = (Instant::now(), true);
        for tries in 0.. {
            // Spinning on the read itself saves a `poll`, which pays for the check in `get`.
            let outcome = if self.spins && start.elapsed() < SPIN {
                self.input.io.read(self.input.get()?, buffer)
            } else {
                let Some(input) = self.sleep(&self.input, PollFlags::IN)? else { break };
                rustix::io::read(input, &mut *buffer)
            };
            match outcome {
                Err(Errno::AGAIN) if tries % TRIES_PER_YIELD == 0 => std::thread::yield_now(),
                Err(Errno::INTR | Errno::AGAIN) => {}
                // The peer closed a socket in which it had left something unread.
                Err(Errno::CONNRESET) => break,
                // The program may have closed it since the check. The next check tells.
                Err(Errno::BADF | Errno::NOTSOCK) if mem::take(&mut may_retry) => {}
                outcome => return Ok(outcome?),
            }
        }
        Ok(0)
    }

    fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        self.claim()?;
        let mut may_retry = true;
        while !bytes.is_empty() {
            match self.output.io.write(self.output.get()?, bytes) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(len) => bytes = &bytes[len..],
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => self.wait_for_room()?,
                Err(Errno::CONNRESET) => return Err(Errno::PIPE.into()),
                // The program may have closed it since the check. The next check tells.
                Err(Errno::BADF | Errno::NOTSOCK) if mem::take(&mut may_retry) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn interrupt(&self) {
        if self.claim().is_ok() && !self.is_interrupted.swap(true, Relaxed) {
            // Sending a byte would wake the reader too, but another process could take it as a claim.
            let _ = self.waker.receiver().map(|receiver| shutdown(receiver, Shutdown::Read));
        }
    }

    fn check(&self) -> io::Result<()> {
        self.input.get().and(self.output.get()).map(drop)
    }
}

/// A descriptor that can be polled without the system call that checks it.
#[derive(Debug)]
struct Polled {
    descriptor: Descriptor,
    number: LastNumber,
    io: NonBlocking,
}

impl Polled {
    fn new(file: impl Into<OwnedFd>) -> io::Result<Self> {
        let descriptor = Descriptor::new(file)?;
        let file = descriptor.get()?;
        Ok(Self { number: LastNumber::of(file), io: NonBlocking::new(file)?, descriptor })
    }

    fn get(&self) -> io::Result<BorrowedFd<'_>> {
        self.descriptor.get().inspect(|&file| self.number.set(file))
    }
}

/// The number that a descriptor had at its last check. An executor that recovers a lost descriptor
/// may get it under another.
#[derive(Debug)]
struct LastNumber(AtomicI32);

impl LastNumber {
    fn of(file: BorrowedFd<'_>) -> Self {
        Self(file.as_raw_fd().into())
    }

    fn set(&self, file: BorrowedFd<'_>) {
        self.0.store(file.as_raw_fd(), Relaxed);
    }

    #[allow(unsafe_code, reason = "the number may no longer be ours")]
    fn get(&self) -> BorrowedFd<'_> {
        // SAFETY: it is only polled, which is harmless for any number.
        unsafe { BorrowedFd::borrow_raw(self.0.load(Relaxed)) }
    }
}

fn is_ready(watched: &PollFd<'_>) -> bool {
    !watched.revents().difference(PollFlags::NVAL).is_empty()
}
