//! Records, and the rules by which a ring's two sides share them.
//!
//! ```text
//!  | stamp | kind, more, length | payload ...            | unused |
//!  0       4                    8                                 a multiple of 64
//! ```
//!
//! R1. A record is whole lines, and does not pass the end of the ring.
//!
//! R2. Its stamp is its position. The writer stores that last, with release ordering, so a short
//!     message and the news of it cross between cores as one line.
//!
//! R3. Old payload may look like a stamp. Before the writer stamps a record it spoils any such
//!     word in the line that follows, which is the only place where the reader looks next.
//!
//! R4. The writer reuses a line only after an acquire load shows that the reader has released it.
//!     The reader releases a quarter of the ring at a time.
//!
//! R5. A reader that stops takes exactly the records whose writer was told of success. See [`Gate`].
//!
//! The rules keep an honest peer's messages whole. Memory safety rests on none of them: every
//! access is atomic and bounds-checked, and each shared word is loaded once and then validated.

use super::Violation;
use crate::ports::copy::{LINE, WORD};

pub(super) const HEADER_WORDS: usize = 2;
const HEADER_LEN: usize = HEADER_WORDS * WORD;

/// What a record's payload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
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
pub(super) struct Record(u32);

impl Record {
    const MORE: u32 = 0x80;

    /// `len` bytes of payload, and `more` if their writer had others that did not fit.
    #[inline]
    pub(super) fn new(kind: Kind, len: usize, more: bool) -> Self {
        Self((len as u32) << 8 | if more { Self::MORE } else { 0 } | kind as u32)
    }

    /// The record that `word` describes, if it has a payload and fits in `lines` lines (R1).
    #[inline]
    pub(super) fn parse(word: u32, lines: u32) -> Result<Self, Violation> {
        let record = Self(word);
        if record.len() > 0 && record.lines() <= lines {
            Ok(record)
        } else {
            Err(Violation::RecordLength)
        }
    }

    #[inline]
    pub(super) fn emit(self) -> u32 {
        self.0
    }

    #[inline]
    pub(super) fn is(self, kind: Kind) -> bool {
        self.0 & (Self::MORE - 1) == kind as u32
    }

    #[inline]
    pub(super) fn has_more(self) -> bool {
        self.0 & Self::MORE != 0
    }

    #[inline]
    pub(super) fn len(self) -> usize {
        (self.0 >> 8) as usize
    }

    #[inline]
    pub(super) fn lines(self) -> u32 {
        lines_for(self.len()) as u32
    }
}

/// The lines of a record with `len` bytes of payload.
#[inline]
pub(super) fn lines_for(len: usize) -> usize {
    1 + (HEADER_LEN - 1 + len) / LINE
}

/// The most payload in a record of `lines` lines, of which there is at least one.
#[inline]
pub(super) fn payload_of(lines: u32) -> usize {
    lines as usize * LINE - HEADER_LEN
}

/// Whether the reader still takes records.
///
/// ```text
///  OPEN --reader--> CLOSING --writer, after a record--> LAST_CALL
///                      '------reader, on finding none--> shut_at(its position)
/// ```
///
/// The writer looks at the gate after each record. If it is open, the reader will find the record
/// before it shuts. Otherwise the two race for the gate, and the loser learns from the winner's
/// value whether that record counts. Neither waits for the other.
pub(super) struct Gate;

impl Gate {
    pub(super) const OPEN: u32 = 0;
    pub(super) const CLOSING: u32 = 1;
    pub(super) const LAST_CALL: u32 = 2;

    /// The reader has taken the records before `position`, and will take no more.
    pub(super) fn shut_at(position: u32) -> u32 {
        position << 2 | 3
    }

    pub(super) fn is_valid(gate: u32) -> bool {
        gate <= Self::LAST_CALL || gate & 3 == 3
    }
}
