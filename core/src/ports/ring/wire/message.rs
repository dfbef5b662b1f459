//! Splitting messages into records, and reassembling them.
//!
//! The first record has the message's kind, and its payload begins with the two words of its
//! [`Envelope`]. Any further records are [`Kind::Bytes`], and all but the last have the `more` bit.
//! A sender that gives up half way just begins its next message, and the receiver drops the part.

use super::record::HEADER_WORDS;
use super::{HAS_SHORTCUTS, Kind, Reader, Record, Region, Writer};
use crate::collections::List;
use crate::platform::{Doorbell, Platform};
use crate::ports::copy::{self, LINE, WORD};
use crate::ports::ring::{Refusal, RingError, Violation};
use crate::sync::AtomicU32;

const ENVELOPE_WORDS: usize = 2;
pub(crate) const ENVELOPE_LEN: usize = ENVELOPE_WORDS * WORD;

/// The longest message that fits in the call line.
pub(crate) const SHORT_LEN: usize = LINE - HEADER_WORDS * WORD - ENVELOPE_LEN;

/// A buffer that has grown past this is freed when the next short message comes.
pub(crate) const LARGEST_IDLE_BUFFER: usize = 4 << 20;

/// A message's header.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Envelope {
    pub(crate) kind: Kind,
    /// The opcode, the code of a failure, or the limit that a reply was over.
    pub(crate) code: u32,
    /// The client's name for a request, which the reply repeats.
    pub(crate) ticket: u32,
}

impl Envelope {
    pub(crate) fn refusing(ticket: u32, refusal: Refusal) -> Self {
        let (kind, code) = match refusal {
            Refusal::Unhandled(opcode) => (Kind::Unhandled, opcode),
            Refusal::Failed(code) => (Kind::Failed, code),
            Refusal::ReplyTooLarge { limit } => (Kind::ReplyTooLarge, limit),
            Refusal::Unanswered => (Kind::Unanswered, 0),
        };
        Self { kind, code, ticket }
    }

    #[inline]
    pub(crate) fn words(self) -> [u32; ENVELOPE_WORDS] {
        [self.code, self.ticket]
    }
}

/// The first record of a message that has been received, and the envelope's words from it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Received {
    pub(crate) first: Record,
    pub(crate) code: u32,
    pub(crate) ticket: u32,
}

impl Received {
    /// Whether the request succeeded or was refused. Fails if this message is not a reply.
    #[inline]
    pub(crate) fn status(self) -> Result<Result<(), Refusal>, Violation> {
        if self.first.is(Kind::Reply) { Ok(Ok(())) } else { self.refusal().map(Err) }
    }

    #[cold]
    fn refusal(self) -> Result<Refusal, Violation> {
        match self.first {
            first if first.is(Kind::Unhandled) => Ok(Refusal::Unhandled(self.code)),
            first if first.is(Kind::Unanswered) => Ok(Refusal::Unanswered),
            first if first.is(Kind::Failed) => Ok(Refusal::Failed(self.code)),
            first if first.is(Kind::ReplyTooLarge) => {
                Ok(Refusal::ReplyTooLarge { limit: self.code })
            }
            _ => Err(Violation::RecordKind),
        }
    }
}

/// The envelope's words of a message that [`Inbox::copy_short`] has copied.
pub(crate) struct Short {
    pub(crate) code: u32,
    pub(crate) ticket: u32,
}

/// What is still to be written of a message.
pub(crate) struct Unsent<'a> {
    pub(crate) envelope: Option<Envelope>,
    pub(crate) bytes: &'a [u8],
}

impl Unsent<'_> {
    /// Writes as much as the ring takes. Returns whether that was all.
    pub(crate) fn write(
        &mut self,
        writer: &mut Writer<impl Region>,
        doorbell: &impl Doorbell,
    ) -> Result<bool, RingError> {
        while self.envelope.is_some() || !self.bytes.is_empty() {
            let pushed = match self.envelope {
                Some(envelope) => {
                    writer.push(envelope.kind, envelope.words(), self.bytes, doorbell)
                }
                None => writer.push(Kind::Bytes, [], self.bytes, doorbell),
            };
            let Some(taken) = pushed? else { return Ok(false) };
            (self.envelope, self.bytes) = (None, &self.bytes[taken..]);
        }
        Ok(true)
    }
}

/// Puts records together into messages, in memory that the peer cannot reach.
pub(crate) struct Inbox<P: Platform> {
    buffer: List<u8, P>,
    filled: usize,
    /// The longest message that fits without growing. It is never over `max_message`, and the buffer
    /// is a block longer, because copies are rounded up to whole blocks.
    capacity: usize,
    /// The message of which some records have come, but not the last.
    begun: Option<Received>,
    max_message: usize,
}

impl<P: Platform> Inbox<P> {
    pub(crate) fn new(platform: &P, max_message: usize) -> Self {
        Self { buffer: List::new(platform), filled: 0, capacity: 0, begun: None, max_message }
    }

    /// Takes the next record, if it has come. Returns the message that this completes, if any.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn read(
        &mut self,
        reader: &mut Reader<impl Region>,
        doorbell: &impl Doorbell,
    ) -> Result<Option<Received>, RingError> {
        let Some((record, payload)) = reader.peek()? else { return Ok(None) };
        let whole = self.take(record, payload)?;
        reader.consume(record, doorbell);
        Ok(whole)
    }

    /// A quicker [`read`](Self::read), for a message of `kind` that the call line has. It leaves the
    /// record for the caller to consume. If the record is anything else, or the buffer has to
    /// change its size, this returns `None`, and `read` deals with it.
    #[inline(always)]
    pub(crate) fn copy_short(&mut self, reader: &Reader<impl Region>, kind: Kind) -> Option<Short> {
        let (description, payload) = reader.peek_line()?;
        let len = Record::len_if_plain(description, kind).wrapping_sub(ENVELOPE_LEN);
        if len > SHORT_LEN || !(SHORT_LEN..=LARGEST_IDLE_BUFFER).contains(&self.capacity) {
            return None;
        }
        // A copy of a fixed length needs no branches.
        let (envelope, body) = payload.split_at(ENVELOPE_WORDS);
        copy::load_padded(body, SHORT_LEN, &mut self.buffer);
        (self.filled, self.begun) = (len, None);
        let [code, ticket] = [&envelope[0], &envelope[1]].map(copy::load_word);
        Some(Short { code, ticket })
    }

    /// The same for a post in the ring that is one record. Returns that, and the opcode.
    #[inline(always)]
    pub(crate) fn copy_post(&mut self, reader: &Reader<impl Region>) -> Option<(Record, u32)> {
        let (description, payload) = reader.peek_ring()?;
        let ([opcode, _], body) = payload.split_first_chunk()?;
        let len = Record::len_if_plain(description, Kind::Post).wrapping_sub(ENVELOPE_LEN);
        if len > self.capacity || len > body.len() * WORD || self.capacity > LARGEST_IDLE_BUFFER {
            return None;
        }
        copy::load_padded(body, len, &mut self.buffer);
        (self.filled, self.begun) = (len, None);
        Some((Record::new(Kind::Post, ENVELOPE_LEN + len, false), copy::load_word(opcode)))
    }

    /// Copies `record` from its `payload`. Returns the message that this completes, if any.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn take(
        &mut self,
        record: Record,
        payload: &[AtomicU32],
    ) -> Result<Option<Received>, RingError> {
        if record.is(Kind::Bytes) || record.has_more() {
            return self.take_part(record, payload);
        }
        if self.capacity > LARGEST_IDLE_BUFFER && !record.is_loan() {
            self.shrink();
        }
        self.begun = None;
        self.begin(record, payload).map(Some)
    }

    /// The bytes of the message that [`take`](Self::take) has just completed.
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.buffer[..self.filled]
    }

    /// Makes the message `len` bytes long, for the caller to fill.
    pub(crate) fn resize(&mut self, len: usize) -> Result<&mut [u8], RingError> {
        if len > self.capacity {
            self.grow(0, len)?;
        }
        self.filled = len;
        Ok(&mut self.buffer[..len])
    }

    #[cold]
    #[inline(never)]
    fn take_part(
        &mut self,
        record: Record,
        payload: &[AtomicU32],
    ) -> Result<Option<Received>, RingError> {
        let message = if record.is(Kind::Bytes) {
            self.append(record, payload)?
        } else {
            self.begin(record, payload)?
        };
        self.begun = record.has_more().then_some(message);
        Ok((!record.has_more()).then_some(message))
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn begin(&mut self, first: Record, payload: &[AtomicU32]) -> Result<Received, RingError> {
        let len = first.len().checked_sub(ENVELOPE_LEN).ok_or(Violation::RecordLength)?;
        if len > self.capacity {
            self.grow(0, len)?;
        }
        // The body starts with a cell, so a copy in whole blocks stays within the record.
        let (envelope, body) = payload.split_at(ENVELOPE_WORDS);
        copy::load_padded(body, len, &mut self.buffer);
        self.filled = len;
        let [code, ticket] = [&envelope[0], &envelope[1]].map(copy::load_word);
        Ok(Received { first, code, ticket })
    }

    fn append(&mut self, record: Record, payload: &[AtomicU32]) -> Result<Received, RingError> {
        let message = self.begun.ok_or(Violation::RecordKind)?;
        if record.len() > self.capacity - self.filled {
            self.grow(self.filled, record.len())?;
        }
        copy::load(payload, 0, &mut self.buffer[self.filled..][..record.len()]);
        self.filled += record.len();
        Ok(message)
    }

    #[cold]
    fn shrink(&mut self) {
        (self.buffer, self.capacity) = (List::new(self.buffer.platform()), 0);
    }

    /// Makes room for `more` bytes after the first `kept`.
    #[cold]
    fn grow(&mut self, kept: usize, more: usize) -> Result<(), RingError> {
        if more > self.max_message - kept {
            return Err(Violation::MessageLength.into());
        }
        let capacity = (kept + more).max(self.capacity.saturating_mul(2));
        let capacity =
            if HAS_SHORTCUTS { capacity.max(SHORT_LEN) } else { capacity }.min(self.max_message);
        let mut buffer =
            List::to_fill(self.buffer.platform(), capacity.saturating_add(copy::BLOCK))?;
        buffer[..kept].copy_from_slice(&self.buffer[..kept]);
        (self.buffer, self.capacity) = (buffer, capacity);
        Ok(())
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::vec::Vec;

    use super::*;
    use crate::platform::fake::Fake;

    #[test]
    fn a_large_buffer_serves_long_messages_and_goes_with_the_next_short_one() {
        const PART: usize = 1 << 20;
        let payload: Vec<_> = (0..PART / WORD + 4).map(|_| AtomicU32::new(0x0707_0707)).collect();
        let mut inbox = Inbox::new(&Fake::with_page_size(4096), usize::MAX);
        let mut take = |kind, len, more| {
            inbox.take(Record::new(kind, len, more), &payload).unwrap();
            inbox.buffer.len()
        };
        take(Kind::Post, PART, true);
        let peak = (1..=5).map(|part| take(Kind::Bytes, PART, part < 5)).max().unwrap();
        assert!(peak > LARGEST_IDLE_BUFFER);

        assert_eq!(take(Kind::Post, PART, true), peak);
        assert_eq!(take(Kind::Bytes, 1, false), peak);
        assert!(take(Kind::Post, ENVELOPE_LEN + 3, false) < 100);
        assert_eq!(inbox.bytes(), [7; 3]);
    }
}
