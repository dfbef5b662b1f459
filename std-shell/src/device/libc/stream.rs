//! What C calls a `FILE`. Output is never held back, so none is lost however the process ends.

use std::io::{self, Seek, SeekFrom, Write};
use std::task::{Poll, ready};

use rustix::fs::OFlags;

use super::fault::Fault;
use super::input::{SlowInput, Source};
use super::read_ahead::{ReadAhead, Until, read_chunk};
use crate::os::Descriptor;

enum End {
    File { file: Descriptor, is_readable: bool },
    Input(SlowInput),
    Output(Box<dyn Write + Send>),
}

pub(super) struct Stream {
    end: End,
    ahead: ReadAhead,
    /// What `feof` returns.
    pub(super) is_at_end: bool,
    /// What `ferror` returns.
    pub(super) has_failed: bool,
}

impl Stream {
    pub(super) fn file(file: Descriptor, flags: OFlags) -> Self {
        if flags.contains(OFlags::APPEND | OFlags::WRONLY) {
            // Only `ftell` can tell, and it fails too on what cannot seek.
            let _ = file.with_file(|mut file| file.seek(SeekFrom::End(0)));
        }
        Self::new(End::File { file, is_readable: !flags.contains(OFlags::WRONLY) })
    }

    pub(super) fn input(source: impl Source + 'static) -> Self {
        Self::new(End::Input(SlowInput::new(Box::new(source))))
    }

    pub(super) fn output(sink: impl Write + Send + 'static) -> Self {
        Self::new(End::Output(Box::new(sink)))
    }

    fn new(end: End) -> Self {
        Self { end, ahead: ReadAhead::default(), is_at_end: false, has_failed: false }
    }

    /// How much of `bytes` was written.
    pub(super) fn write(&mut self, bytes: &[u8]) -> usize {
        self.give_back();
        let written = match &mut self.end {
            End::File { file, .. } => {
                file.with_file(|mut file| Ok(write_most(&mut file, bytes))).unwrap_or(0)
            }
            End::Output(sink) => write_most(sink, bytes),
            End::Input(_) => 0,
        };
        self.has_failed |= written < bytes.len();
        written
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
            let chunk = match &mut self.end {
                End::File { file, .. } => file.with_file(|file| read_chunk(file)),
                End::Input(input) => ready!(input.poll_chunk(len - self.ahead.len(), until)),
                End::Output(_) => Err(io::ErrorKind::Unsupported.into()),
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
        if let End::Input(input) = &mut self.end {
            input.cancel();
        }
    }

    pub(super) fn unread(&mut self, byte: u8) -> Result<(), Fault> {
        let is_readable = matches!(self.end, End::File { is_readable: true, .. } | End::Input(_));
        if !(is_readable && self.ahead.push_back(byte)) {
            return Err(Fault::Ordinary);
        }
        self.is_at_end = false;
        Ok(())
    }

    /// The standard streams have no position.
    pub(super) fn position(&mut self) -> Result<u64, Fault> {
        let ahead = self.ahead.len() as u64;
        Ok(self.seek_file(SeekFrom::Current(0))?.saturating_sub(ahead))
    }

    /// `whence` is C's: 0 from the start, 1 from here, 2 from the end.
    pub(super) fn seek(&mut self, offset: i64, whence: i32) -> Result<(), Fault> {
        let target = match whence {
            0 => u64::try_from(offset).ok().map(SeekFrom::Start),
            1 => self.position()?.checked_add_signed(offset).map(SeekFrom::Start),
            2 => Some(SeekFrom::End(offset)),
            _ => None,
        };
        self.move_to(target.ok_or(Fault::Ordinary)?)?;
        self.is_at_end = false;
        Ok(())
    }

    /// Returns to a file what was read ahead, so that the next access starts where the device is.
    pub(super) fn give_back(&mut self) {
        if self.ahead.len() > 0 {
            // What cannot seek keeps its input.
            let _ = self.position().and_then(|here| self.move_to(SeekFrom::Start(here)));
        }
    }

    fn move_to(&mut self, target: SeekFrom) -> Result<(), Fault> {
        self.seek_file(target)?;
        self.ahead = ReadAhead::default();
        Ok(())
    }

    fn seek_file(&self, target: SeekFrom) -> Result<u64, Fault> {
        match &self.end {
            End::File { file, .. } => Ok(file.with_file(|mut file| file.seek(target))?),
            End::Input(_) | End::Output(_) => Err(Fault::Ordinary),
        }
    }
}

/// `write_all` and `flush`, but with the count that C returns.
fn write_most(sink: &mut dyn Write, bytes: &[u8]) -> usize {
    let mut written = 0;
    while written < bytes.len() {
        match sink.write(&bytes[written..]) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Ok(0) | Err(_) => break,
            Ok(more) => written += more,
        }
    }
    if sink.flush().is_ok() { written } else { 0 }
}
