//! What real programs do to the libraries in their process. Use these in a process of one's own.

#![allow(unsafe_code, reason = "closes descriptors and installs signal handlers")]

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::{mem, ptr};

const CONTENT: &[u8] = b"the program's own data\n";

/// Files that a program opened after closing every descriptor above the standard streams.
pub struct OwnFiles(Vec<File>);

impl OwnFiles {
    /// Closes every descriptor from 3 up, as daemons do, and gives their numbers to new files.
    ///
    /// # Safety
    ///
    /// The caller itself owns no such descriptor.
    pub unsafe fn after_closing_all() -> Self {
        for number in 3..1024 {
            // SAFETY: the caller's promise.
            unsafe { libc::close(number) };
        }
        let create = |_| {
            let mut file = tempfile::tempfile().expect("a temporary file");
            file.write_all(CONTENT).expect("room for a line");
            file
        };
        Self((0..64).map(create).collect())
    }

    /// Panics unless each file is still open, and holds just what the program wrote.
    pub fn assert_intact(&self) {
        for file in &self.0 {
            let mut bytes = [0; 2 * CONTENT.len()];
            let len = file.read_at(&mut bytes, 0).expect("the file is still open");
            assert_eq!(&bytes[..len], CONTENT, "{file:?}");
        }
    }
}

/// Closes standard input and output, runs `body`, and panics if it leaves either number in use.
pub fn without_standard_streams<T>(body: impl FnOnce() -> T) -> T {
    let streams = [libc::STDIN_FILENO, libc::STDOUT_FILENO];
    // SAFETY: each stream is put back, and Rust's own treat a closed one as empty.
    unsafe {
        let saved = streams.map(|stream| libc::fcntl(stream, libc::F_DUPFD_CLOEXEC, 3));
        _ = streams.map(|stream| libc::close(stream));
        let value = body();
        for (stream, saved) in streams.into_iter().zip(saved) {
            assert_eq!(libc::fcntl(stream, libc::F_GETFD), -1, "descriptor {stream} was taken");
            libc::dup2(saved, stream);
            libc::close(saved);
        }
        value
    }
}

/// From now on interrupts this process's main thread every millisecond, as a profiler does.
pub fn start_periodic_signal() {
    extern "C" fn ignore(_: libc::c_int) {}
    let period = libc::timeval { tv_sec: 0, tv_usec: 1000 };
    let timer = libc::itimerval { it_interval: period, it_value: period };
    // SAFETY: the handler does nothing.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = ignore as *const () as usize;
        assert_eq!(libc::sigaction(libc::SIGALRM, &raw const action, ptr::null_mut()), 0);
        assert_eq!(libc::setitimer(libc::ITIMER_REAL, &raw const timer, ptr::null_mut()), 0);
    }
}
