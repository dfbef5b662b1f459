//! The producer's side of one ring. The [parent module](super) has the rules that it follows.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{
    CELL, FIRST_POSITION, HAS_SHORTCUTS, LINE_CELLS, LINE_WORDS, Region, Ring, line_start,
    split_line,
};
use super::record::{Kind, ReaderState, Record, cells_for, max_payload, position_after};
use crate::platform::Doorbell;
use crate::ports::copy::{self, WORD};
use crate::ports::ring::wait::{Waitable, wake_sleeper};
use crate::ports::ring::{RingError, Violation};
use crate::prefetch;
use crate::sync::AtomicU32;

/// In cells. A longer message is split, so that the reader can start before all of it is written.
const LONGEST_RECORD: u32 = (32 << 10) / CELL as u32;

pub(crate) struct Writer<R> {
    pub(super) ring: Ring<R>,
    position: u32,
    /// How many cells after `position` are known to be free, up to the ring's end and the longest
    /// record. The reader's position is loaded only when these run short, so seldom. They end
    /// with a line, so a record that fits also has room for its padding.
    writable_cells: u32,
    is_closed: bool,
    /// How many records have gone through the call line.
    line_records: u32,
    /// How many loans have been sent, and the byte of the loan area at which the last one ends.
    pub(super) loans: u32,
    pub(super) loans_end: u32,
}

impl<R: Region> Writer<R> {
    pub(crate) fn new(ring: Ring<R>) -> Self {
        Self {
            ring,
            position: FIRST_POSITION,
            writable_cells: 0,
            is_closed: false,
            line_records: 0,
            loans: 0,
            loans_end: 0,
        }
    }

    /// The longest message for a sender that will not wait. A longer one might never fit, because
    /// the reader releases lines only a quarter of the ring at a time.
    pub(crate) fn max_nonblocking_len(&self) -> usize {
        self.ring.cells() as usize * CELL / 2
    }

    /// Whether `len` bytes of payload can be pushed, in as many records as it takes, with no wait.
    pub(crate) fn has_room_for(&self, mut len: usize) -> Result<bool, RingError> {
        let mut end = self.position;
        while len > 0 {
            let part = len.min(max_payload(self.max_record_cells_at(end)));
            (len, end) = (len - part, position_after(end, part));
        }
        Ok(end.wrapping_sub(self.position) <= self.room()?)
    }

    /// Whether `len` bytes of payload are known to fit in one record now.
    #[inline]
    pub(crate) fn fits(&self, len: usize) -> bool {
        cells_for(len) <= self.writable_cells as usize
    }

    /// Writes a record of `head` and as much of `body` as fits. One of them is not empty.
    ///
    /// Returns how much of `body` that was, or `None` if the ring is full.
    #[inline]
    pub(crate) fn push<const N: usize>(
        &mut self,
        kind: Kind,
        head: [u32; N],
        body: &[u8],
        doorbell: &impl Doorbell,
    ) -> Result<Option<usize>, RingError> {
        if !self.fits(N * WORD + body.len()) {
            self.writable_cells = self.room()?.min(self.max_record_cells_at(self.position));
            if self.writable_cells == 0 {
                return Ok(None);
            }
        }
        let len = body.len().min(max_payload(self.writable_cells) - N * WORD);
        self.publish(kind, head, &body[..len], len < body.len(), doorbell)?;
        Ok(Some(len))
    }

    /// Writes a record that [`fits`](Self::fits), and wakes the reader if it is asleep.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn publish<const N: usize>(
        &mut self,
        kind: Kind,
        head: [u32; N],
        body: &[u8],
        more: bool,
        doorbell: &impl Doorbell,
    ) -> Result<(), ReaderClosed> {
        let position = self.position;
        let next = position_after(position, N * WORD + body.len());
        self.position = next;
        self.writable_cells -= next.wrapping_sub(position);
        let (next_stamp, ahead) = (self.ring.stamp(next), self.ring.lines_ahead(next));

        // Old payload after this record must not look like the next one's stamp.
        if next_stamp.load(Relaxed) == next {
            next_stamp.store(!next, Relaxed);
        }
        store_record(self.ring.record(position), position, kind, head, body, more);
        let outcome = self.announce_record(doorbell);
        // The fence in that call waits for any store that missed the cache, so prefetch the lines
        // of later records.
        prefetch::will_store(ahead);
        prefetch::will_store(ahead.wrapping_add(LINE_WORDS));
        outcome
    }

    #[inline]
    pub(crate) fn line_records(&self) -> u32 {
        self.line_records
    }

    /// Whether `len` bytes of payload can go through the call line, if it is this side's to write.
    #[inline]
    pub(crate) fn fits_in_line(&self, len: usize) -> bool {
        len <= max_payload(LINE_CELLS) && !self.is_closed && self.reader_takes_shortcuts()
    }

    /// Writes a record that [`fits_in_line`](Self::fits_in_line), which passes the line to the peer.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn publish_in_line<const N: usize>(
        &mut self,
        kind: Kind,
        head: [u32; N],
        body: &[u8],
        doorbell: &impl Doorbell,
    ) -> Result<(), ReaderClosed> {
        store_record(self.ring.call_line(), self.next_line_stamp(), kind, head, body, false);
        self.announce_line_record(doorbell)
    }

    /// The stamp of this side's next record in the call line.
    #[inline]
    pub(crate) fn next_line_stamp(&self) -> u32 {
        self.ring.call_line_stamp(self.position, self.line_records)
    }

    /// What must follow the store of a record in the call line.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn announce_line_record(
        &mut self,
        doorbell: &impl Doorbell,
    ) -> Result<(), ReaderClosed> {
        self.line_records = self.line_records.wrapping_add(1);
        self.announce_record(doorbell)
    }

    #[inline]
    pub(super) fn reader_takes_shortcuts(&self) -> bool {
        HAS_SHORTCUTS && self.ring.control().takes_shortcuts.load(Relaxed) == 1
    }

    /// Wakes the reader if it is asleep. Fails if it will not take the record just written.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn announce_record(&mut self, doorbell: &impl Doorbell) -> Result<(), ReaderClosed> {
        let control = self.ring.control();
        wake_sleeper(control.reader_asleep, doorbell);
        // The fence in that call orders this load after the stamp's store, as `ReaderState` requires.
        if control.reader_state.load(Relaxed) == ReaderState::OPEN {
            Ok(())
        } else {
            self.race_with_closing()
        }
    }

    /// Prefetches the next record's line for writing. The reader polls it, and so has it in cache.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn prefetch_next_line(&self) {
        prefetch::will_store(self.ring.stamp(self.position));
    }

    /// Tells the reader that no more will come.
    pub(crate) fn close(&mut self, doorbell: &impl Doorbell) {
        (self.is_closed, self.writable_cells) = (true, 0);
        let control = self.ring.control();
        control.writer_closed.store(1, Release);
        wake_sleeper(control.reader_asleep, doorbell);
    }

    /// The most cells that a record at `position` may take.
    fn max_record_cells_at(&self, position: u32) -> u32 {
        let longest_record = (self.ring.cells() / 8).clamp(LINE_CELLS, LONGEST_RECORD);
        self.ring.cells_to_end(position).min(longest_record - position % LINE_CELLS)
    }

    /// How many cells are free. Fails if the ring is closed, or the reader has broken the protocol.
    pub(super) fn room(&self) -> Result<u32, RingError> {
        if self.cannot_write() {
            let is_valid = ReaderState::is_valid(self.ring.control().reader_state.load(Relaxed));
            return Err(if is_valid { RingError::Closed } else { Violation::ControlWord.into() });
        }
        Ok(self.ring.cells().checked_sub(self.unreleased()).ok_or(Violation::ControlWord)?)
    }

    /// Cells from the first line that the reader has not released in full.
    fn unreleased(&self) -> u32 {
        self.position.wrapping_sub(line_start(self.ring.control().released.load(Acquire)))
    }

    pub(super) fn cannot_write(&self) -> bool {
        self.is_closed || self.ring.control().reader_state.load(Relaxed) != ReaderState::OPEN
    }

    /// Succeeds if the reader, which is closing, will still take the record that was just written.
    #[cold]
    fn race_with_closing(&mut self) -> Result<(), ReaderClosed> {
        (self.is_closed, self.writable_cells) = (true, 0);
        let state = self.ring.control().reader_state;
        match state.compare_exchange(
            ReaderState::CLOSING,
            ReaderState::LAST_RECORD,
            Release,
            Relaxed,
        ) {
            Err(closed) if closed != ReaderState::closed_at(self.position, self.line_records) => {
                Err(ReaderClosed)
            }
            _ => Ok(()),
        }
    }
}

#[cfg_attr(not(target_os = "none"), inline(always))]
fn store_record<const N: usize>(
    ([stamp_word, description], payload): (&[AtomicU32; 2], &[AtomicU32]),
    stamp: u32,
    kind: Kind,
    head: [u32; N],
    body: &[u8],
    more: bool,
) {
    let (head_words, body_words) = payload.split_at(N);
    copy::store(body_words, body);
    for (word, value) in head_words.iter().zip(head) {
        word.store(value, Relaxed);
    }
    description.store(Record::new(kind, N * WORD + body.len(), more).emit(), Relaxed);
    // Pairs with the acquire loads in `Reader::peek`.
    stamp_word.store(stamp, Release);
}

/// The call line while it is the server's to write, in a form that has no type parameters.
#[derive(Clone, Copy)]
pub(crate) struct ReplyLine<'a> {
    pub(super) line: &'a [AtomicU32; LINE_WORDS],
    pub(super) stamp: u32,
}

impl ReplyLine<'_> {
    /// Stores a reply that fits. [`Writer::announce_line_record`] must follow.
    #[inline(always)]
    pub(crate) fn store(self, ticket: u32, bytes: &[u8]) {
        store_record(split_line(self.line), self.stamp, Kind::Reply, [0, ticket], bytes, false);
    }
}

/// The reader closed before the record that was just written.
pub(crate) struct ReaderClosed;

impl From<ReaderClosed> for RingError {
    fn from(ReaderClosed: ReaderClosed) -> Self {
        Self::Closed
    }
}

/// A writer is ready when there is room for a record, or the ring is closed.
impl<R: Region> Waitable for Writer<R> {
    #[inline]
    fn is_ready(&mut self) -> bool {
        self.unreleased() != self.ring.cells() || self.cannot_write()
    }

    fn set_asleep(&mut self, asleep: bool) {
        self.ring.control().writer_asleep.store(asleep.into(), Relaxed);
    }
}
