//! The streams that a device can name.
//!
//! A device's `FILE *` is a number from here: an index into the table, above two bits that are 0.
//! The device sets those bits to name a standard stream. No index is given out twice, so a closed
//! file stays closed.

use std::collections::HashMap;
use std::io;
use std::sync::{Mutex, TryLockError};

use super::fault::Fault;
use super::stream::Stream;
use crate::device::ImageId;
use crate::device::console::HostOutput;
use crate::fork_locks::PerProcess;
use crate::os::{generation, lock};

const TAG_BITS: u32 = 2;
const STDIN: u64 = 1;
pub(super) const STDOUT: u64 = 2;
pub(super) const STDERR: u64 = 3;

pub(super) struct Table {
    pub(super) stdin: Mutex<Stream>,
    pub(super) stdout: Mutex<Stream>,
    pub(super) stderr: Mutex<Stream>,
    pub(super) max_files: usize,
    files: PerProcess<Files>,
    made_in: u32,
}

#[derive(Default)]
struct Files {
    open: HashMap<u64, OpenFile>,
    last_index: u64,
}

struct OpenFile {
    stream: Stream,
    opener: Option<ImageId>,
}

impl Table {
    pub(super) fn new(max_files: usize) -> Self {
        Self {
            stdin: Mutex::new(Stream::input(io::stdin())),
            stdout: Mutex::new(Stream::output(HostOutput::Stdout)),
            stderr: Mutex::new(Stream::output(HostOutput::Stderr)),
            max_files,
            files: PerProcess::default(),
            made_in: generation(),
        }
    }

    pub(super) fn with<T>(
        &self,
        handle: u64,
        act: impl FnOnce(&mut Stream) -> T,
    ) -> Result<T, Fault> {
        let standard = match handle % (1 << TAG_BITS) {
            STDIN => &self.stdin,
            STDOUT => &self.stdout,
            STDERR => &self.stderr,
            _ => {
                let mut files = self.files.lock();
                let file = files.open.get_mut(&handle).ok_or(Fault::NotOpen(handle))?;
                return Ok(act(&mut file.stream));
            }
        };
        // In a forked child, the holder of the lock may be a thread that was left behind.
        if self.made_in != generation()
            && matches!(standard.try_lock(), Err(TryLockError::WouldBlock))
        {
            return Err(Fault::InUseAtFork);
        }
        Ok(act(&mut lock(standard)))
    }

    /// Calls `open` only if there is room, since opening may create or empty a file.
    pub(super) fn add(
        &self,
        opener: Option<ImageId>,
        open: impl FnOnce() -> Result<Stream, Fault>,
    ) -> Result<u64, Fault> {
        let mut files = self.files.lock();
        if files.open.len() >= self.max_files {
            return Err(Fault::TooManyFiles(self.max_files));
        }
        let stream = open()?;
        files.last_index += 1;
        let handle = files.last_index << TAG_BITS;
        files.open.insert(handle, OpenFile { stream, opener });
        Ok(handle)
    }

    pub(super) fn close(&self, handle: u64) -> Result<(), Fault> {
        self.files.lock().open.remove(&handle).map(drop).ok_or(Fault::NotOpen(handle))
    }

    pub(super) fn close_all_of(&self, image: ImageId) {
        self.files.lock().open.retain(|_, file| file.opener != Some(image));
        let _ = self.with(STDIN, Stream::cancel_read);
    }
}
