//! The two standard inputs that a device can share with the host: Rust's and C's. Each has a buffer
//! of its own.

#![allow(unsafe_code, reason = "only libc has C's streams")]

use std::ffi::c_int;
use std::io::{self, BufRead, Read, StdinLock};

use libc::FILE;

use super::input::Source;

/// Rust's standard input, which has no `ungetc`. To imitate one, the last byte of a read stays in
/// the buffer until the read is committed. The lock is held meanwhile, so the host cannot read that
/// byte a second time.
#[derive(Default)]
pub(super) struct RustStdin {
    uncommitted: Option<(StdinLock<'static>, u8)>,
}

impl Source for RustStdin {
    fn wait(&mut self) -> io::Result<bool> {
        self.commit();
        Ok(!io::stdin().lock().fill_buf()?.is_empty())
    }

    fn unread(&mut self, byte: u8) -> bool {
        self.uncommitted.take_if(|(_, last)| *last == byte).is_some()
    }

    fn commit(&mut self) {
        if let Some((mut lock, _)) = self.uncommitted.take() {
            lock.consume(1);
        }
    }
}

impl Read for RustStdin {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.commit();
        let mut lock = io::stdin().lock();
        let len = lock.fill_buf()?.read(buffer)?;
        if let Some(&last) = buffer[..len].last() {
            lock.consume(len - 1);
            self.uncommitted = Some((lock, last));
        }
        Ok(len)
    }
}

unsafe extern "C" {
    static mut stdin: *mut FILE;
    fn flockfile(stream: *mut FILE);
    fn ftrylockfile(stream: *mut FILE) -> c_int;
    fn funlockfile(stream: *mut FILE);
}

/// The start of glibc's `FILE`. Its header's inline `getc_unlocked` makes the layout part of its ABI.
#[repr(C)]
struct FileStart {
    flags: c_int,
    read_next: *const u8,
    read_end: *const u8,
}

/// The flag that is set while the pointers are in `ungetc`'s own buffer, and hide the main one.
const IN_BACKUP: c_int = 0x100;
/// How often a wait checks whether it is cancelled, or the host has filled the buffer.
const RECHECK_MILLIS: c_int = 100;

/// C's `stdin`. It waits in `poll`, without the stream's lock: the host's `fflush(NULL)` needs that
/// lock, and must not have to wait until input comes.
pub(super) struct CStdin;

/// Runs `act` with `stdin` locked, and the number of bytes that are known to be in its buffer.
fn with_c_stdin<R>(act: impl FnOnce(*mut FILE, usize) -> R) -> R {
    // SAFETY: libc's `stdin` lives as long as the process, and its fields are read under its lock.
    unsafe {
        let stream = stdin;
        flockfile(stream);
        let FileStart { flags, read_next, read_end } = stream.cast::<FileStart>().read();
        let buffered = read_end.addr().saturating_sub(read_next.addr());
        let outcome = act(stream, buffered.max(usize::from(flags & IN_BACKUP != 0)));
        funlockfile(stream);
        outcome
    }
}

impl Source for CStdin {
    fn wait(&mut self) -> io::Result<bool> {
        // SAFETY: the stream is live.
        let fd = with_c_stdin(|stream, buffered| unsafe {
            if buffered > 0 || libc::feof(stream) != 0 { -1 } else { libc::fileno(stream) }
        });
        let mut readable = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        // SAFETY: that is one record.
        if fd >= 0 && unsafe { libc::poll(&raw mut readable, 1, RECHECK_MILLIS) } <= 0 {
            return Err(io::ErrorKind::Interrupted.into());
        }
        // SAFETY: the stream is live.
        with_c_stdin(|stream, _| unsafe {
            match libc::ungetc(libc::fgetc(stream), stream) {
                libc::EOF if libc::feof(stream) == 0 => Err(io::Error::last_os_error()),
                next => Ok(next != libc::EOF),
            }
        })
    }

    fn unread(&mut self, byte: u8) -> bool {
        // SAFETY: libc's `stdin` lives as long as the process, and is unlocked only if it was locked.
        unsafe {
            // The server is waiting, so this must not wait for a host thread that is reading.
            let stream = stdin;
            ftrylockfile(stream) == 0 && {
                let was_taken = libc::ungetc(byte.into(), stream) != libc::EOF;
                funlockfile(stream);
                was_taken
            }
        }
    }
}

impl Read for CStdin {
    /// Takes only what is buffered, since `fread` waits until it has all that it was asked for.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // SAFETY: the stream is live, and the buffer is at least that long.
        Ok(with_c_stdin(|stream, buffered| unsafe {
            libc::fread(buffer.as_mut_ptr().cast(), 1, buffer.len().min(buffered.max(1)), stream)
        }))
    }
}
