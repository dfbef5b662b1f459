//! The streams that a device can name.
//!
//! A device's `FILE *` is a handle: an index into this table, shifted left by two bits. The device
//! sets those two bits to name a standard stream. No index is reused, so a stale handle cannot
//! reach another file.

use std::collections::HashMap;

use super::console::HostOutput;
use super::error::CallError;
use super::stdin::RustStdin;
use super::stream::Stream;
use crate::device::ImageId;
use crate::fork_locks::{Inherited, PerProcess};

const TAG_BITS: u32 = 2;
pub(super) const STDIN: u64 = 1;
pub(super) const STDOUT: u64 = 2;
pub(super) const STDERR: u64 = 3;

pub(super) struct StreamTable {
    pub(super) stdin: Inherited<Stream>,
    pub(super) stdout: Inherited<Stream>,
    pub(super) stderr: Inherited<Stream>,
    pub(super) max_files: usize,
    files: PerProcess<Files>,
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

impl StreamTable {
    pub(super) fn new(max_files: usize) -> Self {
        Self {
            stdin: Inherited::new(Stream::input(RustStdin::default)),
            stdout: Inherited::new(Stream::output(HostOutput::Stdout)),
            stderr: Inherited::new(Stream::output(HostOutput::Stderr)),
            max_files,
            files: PerProcess::default(),
        }
    }

    pub(super) fn with<T>(
        &self,
        handle: u64,
        act: impl FnOnce(&mut Stream) -> T,
    ) -> Result<T, CallError> {
        let Some(index) = ((handle % (1 << TAG_BITS)) as usize).checked_sub(1) else {
            let mut files = self.files.lock();
            let file = files.open.get_mut(&handle).ok_or(CallError::NotOpen(handle))?;
            return Ok(act(&mut file.stream));
        };
        let standard = [&self.stdin, &self.stdout, &self.stderr];
        Ok(act(&mut *standard[index].lock().ok_or(CallError::InUseAtFork)?))
    }

    /// Calls `open` only if there is room, since opening may create or empty a file.
    pub(super) fn add(
        &self,
        opener: Option<ImageId>,
        open: impl FnOnce() -> Result<Stream, CallError>,
    ) -> Result<u64, CallError> {
        let mut files = self.files.lock();
        if files.open.len() >= self.max_files {
            return Err(CallError::TooManyFiles(self.max_files));
        }
        let stream = open()?;
        files.last_index += 1;
        let handle = files.last_index << TAG_BITS;
        files.open.insert(handle, OpenFile { stream, opener });
        Ok(handle)
    }

    pub(super) fn close(&self, handle: u64) -> Result<(), CallError> {
        self.files.lock().open.remove(&handle).map(drop).ok_or(CallError::NotOpen(handle))
    }

    pub(super) fn close_all_of(&self, image: ImageId) {
        self.files.lock().open.retain(|_, file| file.opener != Some(image));
        let _ = self.with(STDIN, Stream::cancel_read);
    }
}
