//! Writing to a descriptor without waiting, without `SIGPIPE`, and without changing its flags,
//! which other processes may share.

use std::io::IoSlice;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::{Errno, ReadWriteFlags, Result, ioctl_fionread, pwritev2};
use rustix::net::{SendFlags, send, sockopt};
use rustix::pipe::{PIPE_BUF, fcntl_getpipe_size};

use crate::signals::without_sigpipe;

/// `RWF_NOSIGNAL`, which rustix lacks.
const NOSIGNAL: ReadWriteFlags = ReadWriteFlags::from_bits_retain(0x100);

/// The cheapest way that the kernel has for one kind of file.
#[derive(Debug)]
pub(super) struct Writer {
    is_socket: bool,
    /// Unnamed pipes take `RWF_NOWAIT` from Linux 6.4 on, and `RWF_NOSIGNAL` from 6.18 on. Each
    /// is tried until it is refused.
    takes_nowait: AtomicBool,
    takes_nosignal: AtomicBool,
}

impl Writer {
    pub(super) fn new(output: BorrowedFd<'_>) -> Result<Self> {
        let kind = FileType::from_raw_mode(fstat(output)?.st_mode);
        let (is_socket, is_pipe) = (kind == FileType::Socket, kind == FileType::Fifo);
        if is_socket {
            // This only makes it faster, and fails on other kinds of socket.
            let _ = sockopt::set_tcp_nodelay(output, true);
        }
        Ok(Self { is_socket, takes_nowait: is_pipe.into(), takes_nosignal: is_pipe.into() })
    }

    /// Writes some of `bytes`. `AGAIN` means that there is no room, and `INTR` to try again now.
    pub(super) fn write(&self, output: BorrowedFd<'_>, bytes: &[u8]) -> Result<usize> {
        const CURRENT_OFFSET: u64 = u64::MAX;
        let attempt = |flags, is_taken: &AtomicBool| match pwritev2(
            output,
            &[IoSlice::new(bytes)],
            CURRENT_OFFSET,
            flags,
        ) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => {
                is_taken.store(false, Relaxed);
                Err(Errno::INTR)
            }
            outcome => outcome,
        };
        if self.is_socket {
            send(output, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)
        } else if self.takes_nosignal.load(Relaxed) {
            attempt(ReadWriteFlags::NOWAIT | NOSIGNAL, &self.takes_nosignal)
        } else if self.takes_nowait.load(Relaxed) {
            without_sigpipe(|| attempt(ReadWriteFlags::NOWAIT, &self.takes_nowait))
        } else {
            let len = sure_room(output, bytes.len())?;
            without_sigpipe(|| rustix::io::write(output, &bytes[..len]))
        }
    }
}

/// How many of `wanted` bytes a blocking `write` takes at once: all that an empty pipe holds, or
/// else what `poll` promises.
fn sure_room(output: BorrowedFd<'_>, wanted: usize) -> Result<usize> {
    if wanted > PIPE_BUF
        && ioctl_fionread(output) == Ok(0)
        && let Ok(capacity) = fcntl_getpipe_size(output)
    {
        return Ok(wanted.min(capacity));
    }
    match poll(&mut [PollFd::new(&output, PollFlags::OUT)], Some(&Timespec::default()))? {
        0 => Err(Errno::AGAIN),
        _ => Ok(wanted.min(PIPE_BUF)),
    }
}
