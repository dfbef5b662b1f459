//! A file that one process appends to for a profiler.

use std::fs::File;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::process;

use jitport_core::platform::PlatformError;
use rustix::io::Errno;

use crate::os::{above_standard_streams, check_file_size, refused};

pub(super) struct Log {
    file: ManuallyDrop<File>,
    len: usize,
    writer: u32,
}

impl Log {
    /// `file` is open for appending.
    pub(super) fn new(file: File) -> io::Result<Self> {
        let file = File::from(above_standard_streams(file.into())?);
        let len = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        Ok(Self { file: ManuallyDrop::new(file), len, writer: process::id() })
    }

    /// The process that opened it.
    pub(super) fn writer(&self) -> u32 {
        self.writer
    }

    /// Whether this process is a forked child of the writer, and so needs a file of its own.
    pub(super) fn is_inherited(&self) -> bool {
        self.writer != process::id()
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    /// Adds all of `record` or none, since half of one would spoil those that follow.
    pub(super) fn append(&mut self, record: &[u8]) -> io::Result<()> {
        // Another JIT in this process may write to the same file.
        let before = self.file.metadata()?.len();
        let len = usize::try_from(before).map_err(io::Error::other)? + record.len();
        check_file_size(len).map_err(io::Error::other)?;
        self.file.write_all(record).inspect_err(|_| drop(self.file.set_len(before)))?;
        self.len = len;
        Ok(())
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        // A forked daemon closes all that it inherited, and then the number is someone else's.
        if !self.is_inherited() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

/// For `map_err`: the failure of `what`, with the system's code.
pub(super) fn failed(what: &'static str) -> impl Fn(io::Error) -> PlatformError {
    move |error| {
        let inner = error.get_ref().and_then(|inner| inner.downcast_ref::<PlatformError>());
        let code = inner.map(PlatformError::code).or(error.raw_os_error());
        refused(what)(code.map_or(Errno::IO, Errno::from_raw_os_error))
    }
}
