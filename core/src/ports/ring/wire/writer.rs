//! The producer's side of one ring. The [parent module](super) has the rules that it follows.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{FIRST_POSITION, LINE_WORDS, Region, Ring};
use super::record::{Kind, ReaderState, Record, lines_for, max_payload};
use crate::platform::Doorbell;
use crate::ports::copy::{self, LINE, WORD};
use crate::ports::ring::wait::{Waitable, wake_sleeper};
use crate::ports::ring::{RingError, Violation};
use crate::prefetch;

/// In lines. A longer message is split, so that the reader can start before all of it is written.
const LONGEST_RECORD: u32 = (32 << 10) / LINE as u32;

pub(crate) struct Writer<R> {
    ring: Ring<R>,
    position: u32,
    /// How many lines after `position` are known to be free, up to the ring's end and the longest
    /// record. The reader's position is loaded only when these run short, so seldom.
    writable_lines: u32,
    is_closed: bool,
}

impl<R: Region> Writer<R> {
    pub(crate) fn new(ring: Ring<R>) -> Self {
        Self { ring, position: FIRST_POSITION, writable_lines: 0, is_closed: false }
    }

    /// The longest message for a sender that will not wait. A longer one might never fit, because
    /// the reader releases lines only a quarter of the ring at a time.
    pub(crate) fn max_nonblocking_len(&self) -> usize {
        self.ring.lines() as usize * LINE / 2
    }

    /// Whether `len` bytes of payload can be pushed, in as many records as it takes, with no wait.
    pub(crate) fn has_room_for(&self, mut len: usize) -> Result<bool, RingError> {
        let mut lines = 0;
        while len > 0 {
            let part =
                len.min(max_payload(self.max_record_lines_at(self.position.wrapping_add(lines))));
            (len, lines) = (len - part, lines + lines_for(part) as u32);
        }
        Ok(lines <= self.room()?)
    }

    /// Whether `len` bytes of payload are known to fit in one record now.
    #[inline]
    pub(crate) fn fits(&self, len: usize) -> bool {
        lines_for(len) <= self.writable_lines as usize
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
            self.writable_lines = self.room()?.min(self.max_record_lines_at(self.position));
            if self.writable_lines == 0 {
                return Ok(None);
            }
        }
        let len = body.len().min(max_payload(self.writable_lines) - N * WORD);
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
        let len = N * WORD + body.len();
        let (position, lines) = (self.position, lines_for(len) as u32);
        let next = position.wrapping_add(lines);
        (self.position, self.writable_lines) = (next, self.writable_lines - lines);
        let ([stamp, description], payload) = self.ring.record(position);
        let (next_stamp, ahead) = (self.ring.stamp(next), self.ring.lines_ahead(next));
        let control = self.ring.control();

        // Old payload in the next line must not look like that line's stamp.
        if next_stamp.load(Relaxed) == next {
            next_stamp.store(!next, Relaxed);
        }
        let (head_words, body_words) = payload.split_at(N);
        copy::store(body_words, body);
        for (word, value) in head_words.iter().zip(head) {
            word.store(value, Relaxed);
        }
        description.store(Record::new(kind, len, more).emit(), Relaxed);
        // Pairs with the acquire load in `Reader::peek`.
        stamp.store(position, Release);

        wake_sleeper(control.reader_asleep, doorbell);
        // The fence in that call waits for any store that missed the cache, so prefetch the lines
        // of later records.
        prefetch::will_store(ahead);
        prefetch::will_store(ahead.wrapping_add(LINE_WORDS));
        // The same fence orders this load after the stamp's store, as `ReaderState` requires.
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
        (self.is_closed, self.writable_lines) = (true, 0);
        let control = self.ring.control();
        control.writer_closed.store(1, Release);
        wake_sleeper(control.reader_asleep, doorbell);
    }

    /// The most lines that a record at `position` may take.
    fn max_record_lines_at(&self, position: u32) -> u32 {
        let longest_record = (self.ring.lines() / 8).clamp(1, LONGEST_RECORD);
        self.ring.lines_to_end(position).min(longest_record)
    }

    /// How many lines are free. Fails if the ring is closed, or the reader has broken the protocol.
    fn room(&self) -> Result<u32, RingError> {
        if self.cannot_write() {
            let is_valid = ReaderState::is_valid(self.ring.control().reader_state.load(Relaxed));
            return Err(if is_valid { RingError::Closed } else { Violation::ControlWord.into() });
        }
        Ok(self.ring.lines().checked_sub(self.unreleased()).ok_or(Violation::ControlWord)?)
    }

    /// Lines that the reader has not released.
    fn unreleased(&self) -> u32 {
        self.position.wrapping_sub(self.ring.control().released.load(Acquire))
    }

    fn cannot_write(&self) -> bool {
        self.is_closed || self.ring.control().reader_state.load(Relaxed) != ReaderState::OPEN
    }

    /// Succeeds if the reader, which is closing, will still take the record that was just written.
    #[cold]
    fn race_with_closing(&mut self) -> Result<(), ReaderClosed> {
        (self.is_closed, self.writable_lines) = (true, 0);
        let state = self.ring.control().reader_state;
        match state.compare_exchange(
            ReaderState::CLOSING,
            ReaderState::LAST_RECORD,
            Release,
            Relaxed,
        ) {
            Err(closed) if closed != ReaderState::closed_at(self.position) => Err(ReaderClosed),
            _ => Ok(()),
        }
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
        self.unreleased() != self.ring.lines() || self.cannot_write()
    }

    fn set_asleep(&mut self, asleep: bool) {
        self.ring.control().writer_asleep.store(asleep.into(), Relaxed);
    }
}
