//! Records, the units that a ring holds, and the word through which its reader closes it.
//!
//! ```text
//!  | stamp | kind, more, length | payload ...            | unused |
//!  0       4                    8                                 a multiple of 16
//! ```
//!
//! A record of up to 64 bytes is padded to the end of a line, so that each of a series of short
//! ones has a line to itself. Longer ones are packed.
//!
//! In the second word, bits 0 to 5 are the kind, bit 6 says that the body is a loan, bit 7 says
//! that more of the message follows, and bits 8 to 31 are the payload's length. The kinds are 1
//! more bytes, 2 one-way message, 3 request, 4 reply, 5 failed, 6 unhandled, 7 reply too large and
//! 8 unanswered.
//!
//! The payload of a message's first record begins with two words: the opcode, failure code or
//! exceeded limit, and then the ticket. A loan's body is two more: its offset in the loan area, and
//! its length.

use super::layout::{CELL, HAS_SHORTCUTS, LINE_CELLS, line_start};
use crate::ports::copy::WORD;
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
    Unanswered,
    /// These are [`Post`](Self::Post) and the next two, with a [`Loan`](super::Loan) for a body.
    LoanedPost = 0x42,
    LoanedRequest,
    LoanedReply,
}

/// A record's second word: the kind in bits 0 to 5, whether its body is a loan in bit 6, `more` in
/// bit 7, and the length above.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Record(u32);

impl Record {
    const LOAN: u32 = if HAS_SHORTCUTS { 0x40 } else { 0 };
    const MORE: u32 = 0x80;

    /// A record of `len` bytes of payload. `more` says that the next one continues its message.
    #[inline]
    pub(crate) fn new(kind: Kind, len: usize, more: bool) -> Self {
        Self((len as u32) << 8 | if more { Self::MORE } else { 0 } | kind as u32)
    }

    /// The record that `word` describes, if it has a payload and fits in `cells` cells.
    #[inline]
    pub(crate) fn parse(word: u32, cells: u32) -> Result<Self, Violation> {
        let record = Self(word);
        if record.len() > 0 && cells_for(record.len()) <= cells as usize {
            Ok(record)
        } else {
            Err(Violation::RecordLength)
        }
    }

    /// The length of the payload, if `word` describes a record of `kind` that is not a loan and
    /// has no more after it. Otherwise it is 2²⁴ or more.
    #[inline]
    pub(crate) fn len_if_plain(word: u32, kind: Kind) -> usize {
        (word ^ kind as u32).rotate_right(8) as usize
    }

    #[inline]
    pub(crate) fn emit(self) -> u32 {
        self.0
    }

    #[inline]
    pub(crate) fn is(self, kind: Kind) -> bool {
        self.0 & (Self::MORE - 1) & !Self::LOAN == kind as u32
    }

    #[inline]
    pub(crate) fn is_loan(self) -> bool {
        self.0 & Self::LOAN != 0
    }

    #[inline]
    pub(crate) fn has_more(self) -> bool {
        self.0 & Self::MORE != 0
    }

    #[inline]
    pub(crate) fn len(self) -> usize {
        (self.0 >> 8) as usize
    }
}

/// The cells of a record with `len` bytes of payload, without its padding.
#[inline]
pub(crate) fn cells_for(len: usize) -> usize {
    1 + (HEADER_LEN - 1 + len) / CELL
}

/// The position after a record at `position` with `len` bytes of payload.
#[inline]
pub(crate) fn position_after(position: u32, len: usize) -> u32 {
    let cells = cells_for(len) as u32;
    let end = position.wrapping_add(cells);
    if cells <= LINE_CELLS { line_start(end.wrapping_add(LINE_CELLS - 1)) } else { end }
}

/// The most payload in a record of `cells` cells, of which there is at least one.
#[inline]
pub(crate) fn max_payload(cells: u32) -> usize {
    cells as usize * CELL - HEADER_LEN
}

/// The values of the control word that says whether the reader still takes records.
///
/// ```text
///  OPEN --reader--> CLOSING --writer, after a record--> LAST_RECORD
///                      '------reader, on finding none--> closed_at(its progress)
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

    /// The reader has taken the records before `position` and `line_records` from the call line,
    /// and will take no more.
    pub(crate) fn closed_at(position: u32, line_records: u32) -> u32 {
        position.wrapping_add(if HAS_SHORTCUTS { line_records } else { 0 }) << 2 | 3
    }

    pub(crate) fn is_valid(reader_state: u32) -> bool {
        reader_state <= Self::LAST_RECORD || reader_state & 3 == 3
    }
}
