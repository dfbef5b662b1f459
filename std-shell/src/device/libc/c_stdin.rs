//! C's `stdin`, as the device's.

#![allow(unsafe_code, reason = "only libc has C's streams")]

use std::io::{self, Read};

use libc::FILE;

use super::input::Source;

unsafe extern "C" {
    static mut stdin: *mut FILE;
    fn flockfile(stream: *mut FILE);
    fn funlockfile(stream: *mut FILE);
}

pub(super) struct CStdin;

impl Source for CStdin {
    fn wait(&mut self) -> io::Result<bool> {
        // SAFETY: libc's `stdin` lives as long as the process.
        unsafe {
            let stream = stdin;
            flockfile(stream);
            let outcome = match libc::ungetc(libc::fgetc(stream), stream) {
                libc::EOF if libc::feof(stream) == 0 => Err(io::Error::last_os_error()),
                next => Ok(next != libc::EOF),
            };
            funlockfile(stream);
            outcome
        }
    }
}

impl Read for CStdin {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // SAFETY: as above, and the buffer has that length.
        Ok(unsafe { libc::fread(buffer.as_mut_ptr().cast(), 1, buffer.len(), stdin) })
    }
}
