//! A port as a stream of bytes in each direction. Its records are all [`Kind::Bytes`].

#![allow(unsafe_code, reason = "lends memory that the peer can write")]

use core::fmt;

use super::wait::{Deadline, Wait};
use super::wire::{Kind, Port, Reader, Record, Region, Writer};
use super::{RingError, Violation};
use crate::platform::Doorbell;
use crate::ports::copy;

impl<R: Region> Port<R> {
    /// Makes this end a duplex byte stream, as the other end must.
    ///
    /// The halves may sleep at the same time, so each has a doorbell. The sender's is joined to
    /// that of the peer's receiver, and the receiver's to that of the peer's sender.
    pub fn into_stream<S: Doorbell, D: Doorbell>(
        self,
        sender: S,
        receiver: D,
    ) -> (Sender<R, S>, Receiver<R, D>) {
        (
            Sender { writer: Writer::new(self.outgoing()), doorbell: sender },
            Receiver { reader: Reader::new(self.incoming()), begun: None, doorbell: receiver },
        )
    }
}

/// The writing half of a byte stream. Dropping it ends the stream.
pub struct Sender<R: Region, D: Doorbell> {
    writer: Writer<R>,
    doorbell: D,
}

impl<R: Region, D: Doorbell> Sender<R, D> {
    /// Writes some of `bytes`, and returns how many: at least one, unless there are none.
    ///
    /// # Errors
    ///
    /// If the ring stays full for the whole wait, or the stream has ended.
    #[inline]
    pub fn write(&mut self, bytes: &[u8], wait: Wait) -> Result<usize, RingError> {
        if bytes.is_empty() {
            return Ok(0);
        }
        let mut deadline = Deadline::new(wait);
        while !self.doorbell.peer_is_gone() {
            if let Some(len) = self.writer.push(Kind::Bytes, [], bytes, &self.doorbell)? {
                return Ok(len);
            }
            deadline.wait_for(&mut self.writer, &self.doorbell)?;
        }
        Err(RingError::PeerGone)
    }
}

impl<R: Region, D: Doorbell> fmt::Debug for Sender<R, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").finish_non_exhaustive()
    }
}

impl<R: Region, D: Doorbell> Drop for Sender<R, D> {
    fn drop(&mut self) {
        self.writer.close(&self.doorbell);
    }
}

/// The reading half of a byte stream. Dropping it turns the sender away.
pub struct Receiver<R: Region, D: Doorbell> {
    reader: Reader<R>,
    /// A record that is partly read, and how far. Its header is not loaded again.
    begun: Option<(Record, usize)>,
    doorbell: D,
}

impl<R: Region, D: Doorbell> Receiver<R, D> {
    /// Copies what has arrived to `buffer`, and returns how much: at least a byte, if that fits.
    ///
    /// # Errors
    ///
    /// If nothing comes within the wait, or the stream has ended. [`RingError::Closed`] and
    /// [`RingError::PeerGone`] come only after all that the peer wrote.
    #[inline]
    pub fn read(&mut self, buffer: &mut [u8], wait: Wait) -> Result<usize, RingError> {
        let mut filled = 0;
        while filled < buffer.len() {
            let (record, offset) = if filled == 0 {
                self.wait_for_record(wait)?
            } else if let Ok(Some(next)) = self.next_record() {
                next
            } else {
                // If this was an error, the next read will meet it again and report it.
                break;
            };
            let len = (record.len() - offset).min(buffer.len() - filled);
            copy::load(self.reader.payload(), offset, &mut buffer[filled..][..len]);
            self.advance(record, offset + len);
            filled += len;
        }
        Ok(filled)
    }

    /// Lends `look` the next bytes where they lie, and moves past them. There is at least one.
    ///
    /// # Errors
    ///
    /// As for [`read`](Self::read).
    ///
    /// # Safety
    ///
    /// The peer can write these bytes, and only the protocol keeps it from doing so. It must be
    /// trusted to follow the protocol for as long as `look` runs.
    #[cfg(not(loom))]
    pub unsafe fn read_in_place<T>(
        &mut self,
        wait: Wait,
        look: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, RingError> {
        let (record, offset) = self.wait_for_record(wait)?;
        // A region's `Deref` is safe code, and may now give fewer words, so check the bounds.
        let words = &self.reader.payload()[..record.len().div_ceil(copy::WORD)];
        let payload = words.as_ptr().cast::<u8>();
        // SAFETY: the payload's words hold `record.len()` bytes, and by the caller's promise nothing
        // writes them before the record is consumed.
        let seen = look(unsafe { &core::slice::from_raw_parts(payload, record.len())[offset..] });
        self.advance(record, record.len());
        Ok(seen)
    }

    #[inline]
    fn wait_for_record(&mut self, wait: Wait) -> Result<(Record, usize), RingError> {
        let mut deadline = Deadline::new(wait);
        loop {
            if let Some(next) = self.next_record()? {
                return Ok(next);
            }
            deadline.wait_for(&mut self.reader, &self.doorbell)?;
        }
    }

    #[inline]
    fn next_record(&mut self) -> Result<Option<(Record, usize)>, RingError> {
        if self.begun.is_some() {
            return Ok(self.begun);
        }
        match self.reader.peek()?.map(|(record, _)| record) {
            Some(record) if !record.is(Kind::Bytes) => Err(Violation::RecordKind.into()),
            record => Ok(record.map(|record| (record, 0))),
        }
    }

    #[inline]
    fn advance(&mut self, record: Record, offset: usize) {
        self.begun = (offset < record.len()).then_some((record, offset));
        if self.begun.is_none() {
            self.reader.consume(record, &self.doorbell);
        }
    }
}

impl<R: Region, D: Doorbell> fmt::Debug for Receiver<R, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").finish_non_exhaustive()
    }
}

impl<R: Region, D: Doorbell> Drop for Receiver<R, D> {
    fn drop(&mut self) {
        self.reader.close(&self.doorbell);
    }
}
