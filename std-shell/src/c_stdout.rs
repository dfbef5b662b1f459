//! C's `stdout`, which jitport shares with the program.

#![allow(unsafe_code, reason = "only libc has C's streams")]

use libc::{FILE, c_int};

unsafe extern "C" {
    static mut stdout: *mut FILE;
    fn __fpending(stream: *mut FILE) -> usize;
    fn ftrylockfile(stream: *mut FILE) -> c_int;
    fn funlockfile(stream: *mut FILE);
}

/// Writes what `printf` and `std::cout` have buffered, unless another thread is using the stream.
pub(crate) fn flush_stdout() {
    // SAFETY: libc's `stdout` lives as long as the process.
    unsafe { flush_unless_busy(stdout) }
}

/// Writes what `stream` has buffered, unless another thread is using it.
///
/// # Safety
///
/// It is open.
pub(crate) unsafe fn flush_unless_busy(stream: *mut FILE) {
    // SAFETY: the caller's promise, and it is locked while it is used.
    unsafe {
        if ftrylockfile(stream) == 0 {
            if __fpending(stream) > 0 {
                libc::fflush(stream);
            }
            funlockfile(stream);
        }
    }
}
