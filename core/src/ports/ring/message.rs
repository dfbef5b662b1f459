//! Messages, which take as many records as they need.
//!
//! The first record has the message's kind, and its payload begins with three words: the code, the
//! ticket and the whole length. The rest are [`Kind::Bytes`]. A sender that gives up half way just
//! begins its next message, and the receiver drops the part.

use super::layout::{Region, WORD};
use super::reader::Reader;
use super::record::{Kind, Record};
use super::writer::Writer;
use super::{Error, Refusal, Violation, copy};
use crate::collections::List;
use crate::platform::{Doorbell, Platform, PlatformError};

const ENVELOPE_WORDS: usize = 3;
pub(super) const ENVELOPE_LEN: usize = ENVELOPE_WORDS * WORD;

/// A buffer that has grown past this is not kept for messages that are much shorter.
pub(super) const LARGEST_IDLE_BUFFER: usize = 4 << 20;

/// What a message says about itself.
#[derive(Clone, Copy, Debug)]
pub(super) struct Envelope {
    pub(super) kind: Kind,
    /// The opcode, or the code of a failure.
    pub(super) code: u32,
    /// The client's name for a request, which the reply repeats.
    pub(super) ticket: u32,
    pub(super) len: u32,
}

impl Envelope {
    pub(super) fn refusing(ticket: u32, refusal: Refusal) -> Self {
        let (kind, code) = match refusal {
            Refusal::Unhandled(opcode) => (Kind::Unhandled, opcode),
            Refusal::Failed(code) => (Kind::Failed, code),
            Refusal::ReplyTooLarge => (Kind::ReplyTooLarge, 0),
        };
        Self { kind, code, ticket, len: 0 }
    }

    /// How the request fared, if this is a reply.
    #[inline]
    pub(super) fn verdict(self) -> Result<Result<(), Refusal>, Violation> {
        match self.kind {
            Kind::Reply => Ok(Ok(())),
            Kind::Unhandled => Ok(Err(Refusal::Unhandled(self.code))),
            Kind::Failed => Ok(Err(Refusal::Failed(self.code))),
            Kind::ReplyTooLarge => Ok(Err(Refusal::ReplyTooLarge)),
            Kind::Bytes | Kind::Post | Kind::Request => Err(Violation::RecordKind),
        }
    }
}

/// What is still to be written of a message.
pub(super) struct Unsent<'a> {
    pub(super) envelope: Option<Envelope>,
    pub(super) bytes: &'a [u8],
}

impl Unsent<'_> {
    /// Writes as much as the ring takes. Returns whether that was all.
    #[inline]
    pub(super) fn write(
        &mut self,
        writer: &mut Writer<impl Region>,
        doorbell: &impl Doorbell,
    ) -> Result<bool, Error> {
        if let Some(Envelope { kind, code, ticket, len }) = self.envelope {
            let Some(taken) = writer.push(kind, [code, ticket, len], self.bytes, doorbell)? else {
                return Ok(false);
            };
            (self.envelope, self.bytes) = (None, &self.bytes[taken..]);
        }
        if self.bytes.is_empty() { Ok(true) } else { self.write_rest(writer, doorbell) }
    }

    #[inline(never)]
    fn write_rest(
        &mut self,
        writer: &mut Writer<impl Region>,
        doorbell: &impl Doorbell,
    ) -> Result<bool, Error> {
        while !self.bytes.is_empty()
            && let Some(taken) = writer.push(Kind::Bytes, [], self.bytes, doorbell)?
        {
            self.bytes = &self.bytes[taken..];
        }
        Ok(self.bytes.is_empty())
    }
}

/// Puts records together into messages, in memory that the peer cannot reach.
pub(super) struct Inbox<P: Platform> {
    buffer: List<u8, P>,
    filled: usize,
    /// The message that is partly here.
    begun: Option<Envelope>,
    max_message: usize,
}

impl<P: Platform> Inbox<P> {
    pub(super) fn new(platform: &P, max_message: usize) -> Self {
        Self { buffer: List::new(platform), filled: 0, begun: None, max_message }
    }

    /// Copies and consumes `record`. If that completes a message, returns its envelope.
    #[inline]
    pub(super) fn take(
        &mut self,
        reader: &mut Reader<impl Region>,
        record: Record,
        doorbell: &impl Doorbell,
    ) -> Result<Option<Envelope>, Error> {
        let payload = reader.payload(record);
        let (envelope, body, len) = if record.kind == Kind::Bytes {
            (self.begun.ok_or(Violation::RecordKind)?, payload, record.len)
        } else {
            let body_len = record.len.checked_sub(ENVELOPE_LEN).ok_or(Violation::RecordLength)?;
            let [code, ticket, len] = core::array::from_fn(|at| copy::load_word(&payload[at]));
            self.begin(len as usize)?;
            (
                Envelope { kind: record.kind, code, ticket, len },
                &payload[ENVELOPE_WORDS..],
                body_len,
            )
        };
        let missing = &mut self.buffer[self.filled..envelope.len as usize];
        let is_whole = len == missing.len();
        copy::load(body, 0, missing.get_mut(..len).ok_or(Violation::MessageLength)?);
        reader.consume(record, doorbell);
        self.filled += len;
        self.begun = (!is_whole).then_some(envelope);
        Ok(is_whole.then_some(envelope))
    }

    /// The bytes of the message that [`take`](Self::take) has just completed.
    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        &self.buffer[..self.filled]
    }

    #[inline]
    fn begin(&mut self, len: usize) -> Result<(), Error> {
        if len > self.max_message {
            return Err(Violation::MessageLength.into());
        }
        self.filled = 0;
        let held = self.buffer.len();
        if len > held || (held > LARGEST_IDLE_BUFFER && len < held / 4) {
            self.resize(len)?;
        }
        Ok(())
    }

    #[cold]
    fn resize(&mut self, len: usize) -> Result<(), PlatformError> {
        let roomy = len.checked_next_power_of_two().unwrap_or(len).min(self.max_message);
        self.buffer = List::to_fill(self.buffer.platform(), roomy)?;
        Ok(())
    }
}
