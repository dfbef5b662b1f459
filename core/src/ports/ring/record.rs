//! Records, and the rules by which a ring's two sides share them.
//!
//! ```text
//!  | stamp | kind, length | payload ...                  | unused |
//!  0       4              8                                       a multiple of 64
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
use super::layout::{LINE, WORD};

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

/// A record's second word: the kind in the low byte, and above it the payload's length.
#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    pub(super) kind: Kind,
    pub(super) len: usize,
}

impl Record {
    /// The longest record of at most `len` bytes that `lines` lines hold.
    #[inline]
    pub(super) fn fitting(kind: Kind, len: usize, lines: u32) -> Self {
        Self { kind, len: len.min(lines as usize * LINE - HEADER_LEN) }
    }

    #[inline]
    pub(super) fn parse(word: u32) -> Result<Self, Violation> {
        let kind = match word & 0xff {
            1 => Kind::Bytes,
            2 => Kind::Post,
            3 => Kind::Request,
            4 => Kind::Reply,
            5 => Kind::Failed,
            6 => Kind::Unhandled,
            7 => Kind::ReplyTooLarge,
            _ => return Err(Violation::RecordKind),
        };
        match (word >> 8) as usize {
            0 => Err(Violation::RecordLength),
            len => Ok(Self { kind, len }),
        }
    }

    #[inline]
    pub(super) fn emit(self) -> u32 {
        (self.len as u32) << 8 | self.kind as u32
    }

    #[inline]
    pub(super) fn lines(self) -> u32 {
        (HEADER_LEN + self.len).div_ceil(LINE) as u32
    }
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
}
