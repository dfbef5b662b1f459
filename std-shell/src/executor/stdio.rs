//! The standard streams, which the executor shares with the code that it runs.

#![allow(unsafe_code, reason = "only libc has C's streams")]

use std::fmt::Display;
use std::io::Write;

use libc::{FILE, c_int};

unsafe extern "C" {
    static mut stdout: *mut FILE;
    fn __fpending(stream: *mut FILE) -> usize;
    fn ftrylockfile(stream: *mut FILE) -> c_int;
    fn funlockfile(stream: *mut FILE);
}

/// Writes what `printf` and `std::cout` have buffered, unless another thread is using the stream.
pub(crate) fn flush_stdout() {
    // SAFETY: libc's `stdout` lives as long as the process, and is locked while it is used.
    unsafe {
        let stream = stdout;
        if ftrylockfile(stream) == 0 {
            if __fpending(stream) > 0 {
                libc::fflush(stream);
            }
            funlockfile(stream);
        }
    }
}

/// Prints `message` on standard error, in one write so that other threads cannot cut into it.
pub(crate) fn complain(message: impl Display) {
    // With standard error gone, there is no one left to tell.
    let _ = std::io::stderr().write_all(format!("jitport: {message}\n").as_bytes());
}
