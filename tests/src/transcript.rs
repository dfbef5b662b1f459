//! A child's output, readable while it runs.

#![expect(unsafe_code, reason = "a stream is redirected between fork and exec")]

use std::{fs, io, os::fd::AsRawFd, os::unix::process::CommandExt, process::Command};

use tempfile::NamedTempFile;

use crate::process::wait_until;

/// A file that takes the place of a child's standard output or error.
pub struct Transcript(NamedTempFile);

impl Transcript {
    /// Takes the standard output of `command`.
    pub fn of_stdout(command: &mut Command) -> Self {
        Self::of(command, libc::STDOUT_FILENO)
    }

    /// Takes the standard error of `command`.
    pub fn of_stderr(command: &mut Command) -> Self {
        Self::of(command, libc::STDERR_FILENO)
    }

    fn of(command: &mut Command, stream: libc::c_int) -> Self {
        let file = NamedTempFile::with_prefix("jitport-test-").expect("a temporary file");
        let end = file.as_file().try_clone().expect("a new descriptor");
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe {
            command.pre_exec(move || match libc::dup2(end.as_raw_fd(), stream) {
                -1 => Err(io::Error::last_os_error()),
                _ => Ok(()),
            })
        };
        Self(file)
    }

    /// What has been written so far.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.0.path()).expect("the file is there")).into_owned()
    }

    /// Waits for a whole line that starts with `start`, and returns the rest of it.
    #[track_caller]
    pub fn line_after(&self, start: &str) -> String {
        let find = || {
            let rest = |line: &str| Some(line.strip_prefix(start)?.strip_suffix('\n')?.to_owned());
            self.text().split_inclusive('\n').find_map(rest)
        };
        wait_until(&format!("a line starts with {start:?}"), || find().is_some());
        find().expect("the file only grows")
    }
}
