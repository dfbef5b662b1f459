//! A file that one process appends to for a profiler.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::process;

use jitport_core::platform::PlatformError;
use rustix::io::Errno;

use crate::os::{Descriptor, check_file_size, refused};

pub(super) struct AppendFile {
    file: Descriptor,
    len: usize,
    writer: u32,
}

impl AppendFile {
    /// `file` is open for appending.
    pub(super) fn new(file: File) -> io::Result<Self> {
        let len = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        Ok(Self { file: Descriptor::new(file)?, len, writer: process::id() })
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

    /// Fails if the program has closed it.
    pub(super) fn descriptor(&self) -> io::Result<BorrowedFd<'_>> {
        self.file.get()
    }

    /// Appends all of `record` or none of it, since a partial record would corrupt those that follow.
    pub(super) fn append(&mut self, record: &[u8]) -> io::Result<()> {
        self.len = self.file.with_file(|mut file| {
            // Another JIT in this process may write to the same file.
            let before = file.metadata()?.len();
            let len = usize::try_from(before).map_err(io::Error::other)? + record.len();
            check_file_size(len).map_err(io::Error::other)?;
            file.write_all(record).inspect_err(|_| drop(file.set_len(before)))?;
            Ok(len)
        })?;
        Ok(())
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
