//! Records, the units that a ring holds, and the word through which its reader closes it.
//!
//! ```text
//!  | stamp | kind, more, length | payload ...            | unused |
//!  0       4                    8                                 a multiple of 64
//! ```

use crate::ports::copy::{LINE, WORD};
use crate::ports::ring::Violation;

pub(crate) const HEADER_WORDS: usize = 2;
const HEADER_LEN: usize = HEADER_WORDS * WORD;

/// What a record's payload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Part of a byte stream, or more of the message that an earlier record began.
    Bytes = 1,
    Post,
    Request,
    Reply,
    Failed,
    Unhandled,
    ReplyTooLarge,
}

/// A record's second word: the kind in bits 0 to 6, `more` in bit 7, and the length above.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Record(u32);

impl Record {
    const MORE: u32 = 0x80;

    /// A record of `len` bytes of payload. `more` says that the next one continues its message.
    #[inline]
    pub(crate) fn new(kind: Kind, len: usize, more: bool) -> Self {
        Self((len as u32) << 8 | if more { Self::MORE } else { 0 } | kind as u32)
    }

    /// The record that `word` describes, if it has a payload and fits in `lines` lines.
    #[inline]
    pub(crate) fn parse(word: u32, lines: u32) -> Result<Self, Violation> {
        let record = Self(word);
        if record.len() > 0 && record.lines() <= lines {
            Ok(record)
        } else {
            Err(Violation::RecordLength)
        }
    }

    #[inline]
    pub(crate) fn emit(self) -> u32 {
        self.0
    }

    #[inline]
    pub(crate) fn is(self, kind: Kind) -> bool {
        self.0 & (Self::MORE - 1) == kind as u32
    }

    #[inline]
    pub(crate) fn has_more(self) -> bool {
        self.0 & Self::MORE != 0
    }

    #[inline]
    pub(crate) fn len(self) -> usize {
        (self.0 >> 8) as usize
    }

    #[inline]
    pub(crate) fn lines(self) -> u32 {
        lines_for(self.len()) as u32
    }
}

/// The lines of a record with `len` bytes of payload.
#[inline]
pub(crate) fn lines_for(len: usize) -> usize {
    1 + (HEADER_LEN - 1 + len) / LINE
}

/// The most payload in a record of `lines` lines, of which there is at least one.
#[inline]
pub(crate) fn max_payload(lines: u32) -> usize {
    lines as usize * LINE - HEADER_LEN
}

/// The values of the control word that says whether the reader still takes records.
///
/// ```text
///  OPEN --reader--> CLOSING --writer, after a record--> LAST_RECORD
///                      '------reader, on finding none--> closed_at(its position)
/// ```
///
/// The writer loads the word after each record. If it is `OPEN`, the reader will find that record
/// before it closes. Otherwise both sides try to compare-and-swap `CLOSING`, and the loser learns
/// from the winner's value whether the record is read. Neither waits for the other.
pub(crate) struct ReaderState;

impl ReaderState {
    pub(crate) const OPEN: u32 = 0;
    pub(crate) const CLOSING: u32 = 1;
    pub(crate) const LAST_RECORD: u32 = 2;

    /// The reader has taken the records before `position`, and will take no more.
    pub(crate) fn closed_at(position: u32) -> u32 {
        position << 2 | 3
    }

    pub(crate) fn is_valid(reader_state: u32) -> bool {
        reader_state <= Self::LAST_RECORD || reader_state & 3 == 3
    }
}
