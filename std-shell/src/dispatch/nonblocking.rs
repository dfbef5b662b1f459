//! Reading and writing a descriptor without blocking and without `SIGPIPE`.
//!
//! `O_NONBLOCK` cannot be used, because other processes may share the open file and its flags. So
//! each call passes a flag of its own where the kernel has one, and polls first where it has none.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::{Errno, ReadWriteFlags, Result, ioctl_fionread, preadv2, pwritev2};
use rustix::net::{RecvFlags, SendFlags, recv, send, sockopt};
use rustix::pipe::{PIPE_BUF, fcntl_getpipe_size};

use crate::signals::without_sigpipe;

/// `RWF_NOSIGNAL`, which rustix lacks.
const NOSIGNAL: ReadWriteFlags = ReadWriteFlags::from_bits_retain(0x100);

const CURRENT_OFFSET: u64 = u64::MAX;

/// Which system calls work on one file. Its methods fail with `AGAIN` if the file is not ready,
/// and with `INTR` if they should be called again at once.
#[derive(Debug)]
pub(super) struct NonBlocking {
    is_socket: bool,
    /// Unnamed pipes take `RWF_NOWAIT` from Linux 6.4 on, and `RWF_NOSIGNAL` from 6.18 on. Each
    /// is tried until it is refused.
    takes_nowait: AtomicBool,
    takes_nosignal: AtomicBool,
}

impl NonBlocking {
    pub(super) fn new(file: BorrowedFd<'_>) -> Result<Self> {
        let kind = FileType::from_raw_mode(fstat(file)?.st_mode);
        let (is_socket, is_pipe) = (kind == FileType::Socket, kind == FileType::Fifo);
        if is_socket {
            // This only makes it faster, and fails on other kinds of socket.
            let _ = sockopt::set_tcp_nodelay(file, true);
        }
        Ok(Self { is_socket, takes_nowait: is_pipe.into(), takes_nosignal: is_pipe.into() })
    }

    pub(super) fn read(&self, input: BorrowedFd<'_>, buffer: &mut [u8]) -> Result<usize> {
        if self.is_socket {
            recv(input, buffer, RecvFlags::DONTWAIT).map(|(len, _)| len)
        } else if self.takes_nowait.load(Relaxed) {
            let buffers = &mut [IoSliceMut::new(buffer)];
            let outcome = preadv2(input, buffers, CURRENT_OFFSET, ReadWriteFlags::NOWAIT);
            note_refusal(outcome, &self.takes_nowait)
        } else {
            check_ready(input, PollFlags::IN).and_then(|()| rustix::io::read(input, buffer))
        }
    }

    pub(super) fn write(&self, output: BorrowedFd<'_>, bytes: &[u8]) -> Result<usize> {
        let write_with = |flags| pwritev2(output, &[IoSlice::new(bytes)], CURRENT_OFFSET, flags);
        if self.is_socket {
            send(output, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)
        } else if self.takes_nosignal.load(Relaxed) {
            note_refusal(write_with(ReadWriteFlags::NOWAIT | NOSIGNAL), &self.takes_nosignal)
        } else if self.takes_nowait.load(Relaxed) {
            note_refusal(without_sigpipe(|| write_with(ReadWriteFlags::NOWAIT)), &self.takes_nowait)
        } else {
            let len = len_that_fits(output, bytes.len())?;
            without_sigpipe(|| rustix::io::write(output, &bytes[..len]))
        }
    }
}

/// If the kernel has refused a flag, clears `is_supported` and asks for another try.
fn note_refusal(outcome: Result<usize>, is_supported: &AtomicBool) -> Result<usize> {
    if let Err(Errno::OPNOTSUPP | Errno::NOSYS) = outcome {
        is_supported.store(false, Relaxed);
        return Err(Errno::INTR);
    }
    outcome
}

/// How many of `wanted` bytes a plain `write` takes without blocking: all that an empty pipe holds,
/// or else the `PIPE_BUF` bytes that `poll` promises.
fn len_that_fits(output: BorrowedFd<'_>, wanted: usize) -> Result<usize> {
    if wanted > PIPE_BUF
        && ioctl_fionread(output) == Ok(0)
        && let Ok(capacity) = fcntl_getpipe_size(output)
    {
        return Ok(wanted.min(capacity));
    }
    check_ready(output, PollFlags::OUT).map(|()| wanted.min(PIPE_BUF))
}

fn check_ready(file: BorrowedFd<'_>, events: PollFlags) -> Result<()> {
    let ready = poll(&mut [PollFd::new(&file, events)], Some(&Timespec::default()))?;
    if ready == 0 { Err(Errno::AGAIN) } else { Ok(()) }
}
