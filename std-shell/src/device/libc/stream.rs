//! The host's side of a device's `FILE`. Output is unbuffered, so none is lost however the process
//! ends.

use std::io::{self, Seek, SeekFrom, Write};
use std::sync::Arc;
use std::task::{Poll, ready};

use rustix::fs::OFlags;

use super::error::CallError;
use super::input::{InputThread, Source};
use super::read_ahead::{ReadAhead, Until, read_chunk};
use super::sink::{Receipt, Sink, write_most};
use crate::os::Descriptor;

enum Backing {
    File { file: Descriptor, is_readable: bool },
    Input(InputThread),
    Output(Sink),
}

pub(super) struct Stream {
    backing: Backing,
    ahead: ReadAhead,
    /// What `feof` returns.
    pub(super) is_at_end: bool,
    /// What `ferror` returns.
    pub(super) has_failed: bool,
}

impl Stream {
    pub(super) fn file(file: Descriptor, flags: OFlags) -> Self {
        if flags.contains(OFlags::APPEND | OFlags::WRONLY) {
            // This only matters to `ftell`, which also fails on a file that cannot seek.
            let _ = file.with_file(|mut file| file.seek(SeekFrom::End(0)));
        }
        Self::new(Backing::File { file, is_readable: !flags.contains(OFlags::WRONLY) })
    }

    pub(super) fn input<S: Source + 'static>(open: impl FnOnce() -> S + Send + 'static) -> Self {
        Self::new(Backing::Input(InputThread::new(Box::new(|| Box::new(open())))))
    }

    pub(super) fn output(sink: impl Write + Send + 'static) -> Self {
        Self::new(Backing::Output(Sink::new(sink)))
    }

    fn new(backing: Backing) -> Self {
        Self { backing, ahead: ReadAhead::default(), is_at_end: false, has_failed: false }
    }

    pub(super) fn is_writing(&self) -> bool {
        matches!(&self.backing, Backing::Output(sink) if sink.is_writing())
    }

    /// Whether more text may be made for it now.
    pub(super) fn has_room(&self) -> bool {
        !matches!(&self.backing, Backing::Output(sink) if !sink.has_room())
    }

    /// Starts to write `text`. Only standard output and error ever finish later.
    pub(super) fn write(&mut self, text: Vec<u8>, may_block: bool) -> Receipt {
        self.discard_read_ahead();
        let written = match &self.backing {
            _ if text.is_empty() => 0,
            Backing::File { file, .. } => {
                file.with_file(|mut file| Ok(write_most(&mut file, &text))).unwrap_or(0)
            }
            Backing::Output(sink) => return sink.write(text, may_block),
            Backing::Input(_) => 0,
        };
        Arc::new(Ok(written).into())
    }

    /// Reads at most `len` bytes. Only standard input is ever pending.
    pub(super) fn poll_read(&mut self, len: usize, until: Until) -> Poll<Vec<u8>> {
        let len = loop {
            if let Some(len) = self.ahead.complete(len, until) {
                break len;
            }
            if self.is_at_end {
                break self.ahead.len();
            }
            let chunk = match &mut self.backing {
                Backing::File { file, .. } => file.with_file(|file| read_chunk(file)),
                Backing::Input(input) => ready!(input.poll_chunk(len - self.ahead.len(), until)),
                Backing::Output(_) => Err(io::ErrorKind::Unsupported.into()),
            };
            let Ok(chunk) = chunk else {
                self.has_failed = true;
                break self.ahead.len();
            };
            self.is_at_end = chunk.is_empty();
            self.ahead.extend(&chunk);
        };
        Poll::Ready(self.ahead.take(len))
    }

    /// Leaves the standard input that has not come yet to the host.
    pub(super) fn cancel_read(&mut self) {
        if let Backing::Input(input) = &mut self.backing {
            input.cancel();
        }
    }

    /// Tells standard input that the last byte that was read will not be pushed back.
    pub(super) fn commit_read(&mut self) {
        if let Backing::Input(input) = &self.backing {
            input.commit();
        }
    }

    pub(super) fn unread(&mut self, byte: u8) -> Result<(), CallError> {
        let is_readable =
            matches!(self.backing, Backing::File { is_readable: true, .. } | Backing::Input(_));
        // A source that takes the byte back has it for the host too.
        let is_in_source = match &mut self.backing {
            Backing::Input(input) => self.ahead.len() == 0 && input.unread(byte),
            _ => false,
        };
        if !(is_in_source || is_readable && self.ahead.push_back(byte)) {
            return Err(CallError::Expected);
        }
        self.is_at_end = false;
        Ok(())
    }

    /// The standard streams have no position.
    pub(super) fn position(&mut self) -> Result<u64, CallError> {
        let ahead = self.ahead.len() as u64;
        Ok(self.seek_file(SeekFrom::Current(0))?.saturating_sub(ahead))
    }

    /// `whence` is C's: 0 from the start, 1 from here, 2 from the end.
    pub(super) fn seek(&mut self, offset: i64, whence: i32) -> Result<(), CallError> {
        let target = match whence {
            0 => u64::try_from(offset).ok().map(SeekFrom::Start),
            1 => self.position()?.checked_add_signed(offset).map(SeekFrom::Start),
            2 => Some(SeekFrom::End(offset)),
            _ => None,
        };
        self.move_to(target.ok_or(CallError::Expected)?)?;
        self.is_at_end = false;
        Ok(())
    }

    /// Seeks back over the bytes that were read ahead and discards them, so that the file's
    /// position is the one that the device sees.
    pub(super) fn discard_read_ahead(&mut self) {
        if self.ahead.len() > 0 {
            // A stream that cannot seek keeps its buffered input.
            let _ = self.position().and_then(|here| self.move_to(SeekFrom::Start(here)));
        }
    }

    fn move_to(&mut self, target: SeekFrom) -> Result<(), CallError> {
        self.seek_file(target)?;
        self.ahead = ReadAhead::default();
        Ok(())
    }

    fn seek_file(&self, target: SeekFrom) -> Result<u64, CallError> {
        match &self.backing {
            Backing::File { file, .. } => Ok(file.with_file(|mut file| file.seek(target))?),
            Backing::Input(_) | Backing::Output(_) => Err(CallError::Expected),
        }
    }
}
