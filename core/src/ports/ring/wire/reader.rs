//! The consumer's side of one ring. The [parent module](super) has the rules that it follows.

use core::cell::Cell;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{
    FIRST_POSITION, HAS_SHORTCUTS, LINE_CELLS, LINE_WORDS, Region, Ring, line_start,
};
use super::record::{ReaderState, Record, position_after};
use super::writer::ReplyLine;
use crate::platform::Doorbell;
use crate::ports::copy;
use crate::ports::ring::wait::{Waitable, wake_sleeper};
use crate::ports::ring::{RingError, Violation};
use crate::prefetch;
use crate::sync::AtomicU32;

pub(crate) struct Reader<R> {
    pub(super) ring: Ring<R>,
    position: u32,
    /// Cells to read before the next release.
    until_release: u32,
    phase: Cell<Phase>,
    /// How many records have come through the call line, and whether the current one has.
    line_records: u32,
    is_in_line: Cell<bool>,
    /// How many loans have come.
    pub(super) loans: u32,
}

/// The reader's own record of how far it has closed. The writer sees only [`ReaderState`].
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Open,
    /// The reader takes at most this many more records, which covers all that an honest writer
    /// sent.
    Closing(u32),
    Closed,
}

impl<R: Region> Reader<R> {
    pub(crate) fn new(ring: Ring<R>) -> Self {
        if HAS_SHORTCUTS {
            ring.control().takes_shortcuts.store(1, Relaxed);
        }
        Self {
            until_release: ring.cells() / 4,
            ring,
            position: FIRST_POSITION,
            phase: Cell::new(Phase::Open),
            line_records: 0,
            is_in_line: Cell::new(false),
            loans: 0,
        }
    }

    /// The next record and its [`payload`](Self::payload), if it has come. Fails with
    /// [`RingError::Closed`] after the last.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn peek(&self) -> Result<Option<(Record, &[AtomicU32])>, RingError> {
        let position = self.position;
        // These pair with the release stores in `Writer`. The call line's record is the earlier of
        // the two, so its load comes second.
        let is_in_ring = self.ring.stamp(position).load(Acquire) == position;
        let mut is_in_line = self.line_has_record();
        if !(is_in_ring || is_in_line) || self.phase.get() == Phase::Closed {
            if !self.is_ending() {
                return Ok(None);
            }
            self.check_for_last_record()?;
            is_in_line = self.line_has_record();
        }
        if HAS_SHORTCUTS {
            self.is_in_line.set(is_in_line);
        }
        let (([_, description], payload), cells) = if is_in_line {
            (self.ring.call_line(), LINE_CELLS)
        } else {
            (self.ring.record(position), self.ring.cells_to_end(position))
        };
        Ok(Some((Record::parse(copy::load_word(description), cells)?, payload)))
    }

    /// The header's second word and the payload of the record in the call line, which
    /// [has one](Self::line_has_record). Only `peek` may be used while this side is closing.
    #[inline]
    pub(crate) fn peek_line(&self) -> Option<(u32, &[AtomicU32])> {
        let ([_, description], payload) = self.ring.call_line();
        (self.phase.get() == Phase::Open).then(|| (copy::load_word(description), payload))
    }

    /// The same for the next record, if it is in the ring. The payload ends with the ring.
    #[inline(always)]
    pub(crate) fn peek_ring(&self) -> Option<(u32, &[AtomicU32])> {
        let ([stamp, description], payload) =
            self.ring.words_to_end(self.position).split_first_chunk()?;
        // The loads are in the same order as in `peek`.
        (stamp.load(Acquire) == self.position
            && !self.line_has_record()
            && self.phase.get() == Phase::Open)
            .then(|| (copy::load_word(description), payload))
    }

    /// Moves past the record that [`peek_line`](Self::peek_line) has just returned.
    #[inline]
    pub(crate) fn consume_line(&mut self) {
        self.is_in_line.set(true);
        self.line_records = self.line_records.wrapping_add(1);
    }

    /// Prefetches the call line for writing. The peer polls it, and so has it in cache.
    #[inline]
    pub(crate) fn prefetch_line_for_reply(&self) {
        prefetch::will_store(self.ring.call_line_words());
    }

    /// The call line, for a reply with this `stamp`.
    #[inline]
    pub(crate) fn line_for_reply(&self, stamp: u32) -> ReplyLine<'_> {
        ReplyLine { line: self.ring.call_line_words(), stamp }
    }

    /// The words after the header of the current record. Only those within its cells may be used.
    #[inline]
    pub(crate) fn payload(&self) -> &[AtomicU32] {
        if self.is_in_line() { self.ring.call_line().1 } else { self.ring.record(self.position).1 }
    }

    /// Whether the record that [`peek`](Self::peek) returned last came through the call line.
    #[inline]
    pub(crate) fn is_in_line(&self) -> bool {
        HAS_SHORTCUTS && self.is_in_line.get()
    }

    #[inline]
    pub(crate) fn line_records(&self) -> u32 {
        self.line_records
    }

    /// Moves past `record`, which [`peek`](Self::peek) has just returned.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn consume(&mut self, record: Record, doorbell: &impl Doorbell) {
        if self.is_in_line() {
            self.consume_line();
            self.count_towards_release(0, doorbell);
        } else {
            self.consume_ring(record, doorbell);
        }
    }

    /// Moves past `record`, which is in the ring.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn consume_ring(&mut self, record: Record, doorbell: &impl Doorbell) {
        let (start, end) = (self.position, position_after(self.position, record.len()));
        // These stores are only for speed. On the next lap, the writer's core can fetch many
        // lines at once if this core has written them, but one at a time if it has only read
        // them, which on a Zen 4 is seven times slower. An old position is no later stamp.
        // A board does without them, to save space.
        if HAS_SHORTCUTS {
            let first = line_start(start);
            let count = line_start(end).wrapping_sub(first) / LINE_CELLS;
            let lines = self.ring.words_to_end(first).as_chunks::<LINE_WORDS>().0;
            lines.iter().take(count as usize).for_each(|[word, ..]| word.store(first, Relaxed));
        }
        self.position = end;
        self.count_towards_release(end.wrapping_sub(start), doorbell);
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn count_towards_release(&mut self, cells: u32, doorbell: &impl Doorbell) {
        if cells < self.until_release {
            self.until_release -= cells;
        } else {
            self.release(doorbell);
        }
    }

    /// Prefetches lines that a writer which is far ahead has probably filled already.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn read_ahead(&self) {
        let ahead = self.ring.lines_ahead(self.position);
        prefetch::will_load(ahead);
        prefetch::will_load(ahead.wrapping_add(LINE_WORDS));
    }

    /// Makes later writes fail. What has been written with success can still be read.
    pub(crate) fn begin_closing(&mut self, doorbell: &impl Doorbell) {
        if self.phase.get() == Phase::Open {
            self.phase.set(Phase::Closing(self.max_records() + 1));
            self.until_release = 0;
            self.set_state(ReaderState::CLOSING, doorbell);
        }
    }

    /// Makes later writes fail, and reads no more.
    pub(crate) fn close(&mut self, doorbell: &impl Doorbell) {
        self.phase.set(Phase::Closed);
        self.set_state(ReaderState::closed_at(self.position, self.line_records), doorbell);
    }

    /// The most records that the ring and the call line hold. Each reaches the end of a line.
    #[inline]
    pub(crate) fn max_records(&self) -> u32 {
        self.ring.cells() / LINE_CELLS + 1
    }

    pub(crate) fn writer_has_closed(&self) -> bool {
        self.ring.control().writer_closed.load(Relaxed) == 1
    }

    /// Lets the writer reuse what has been read, and wakes it if it waits for room.
    ///
    /// While the reader is closing, this runs after every record and only counts it instead. That
    /// stops a writer which goes on writing.
    #[cold]
    fn release(&mut self, doorbell: &impl Doorbell) {
        match self.phase.get() {
            Phase::Open => {
                self.until_release = self.ring.cells() / 4;
                let control = self.ring.control();
                control.released.store(self.position, Release);
                wake_sleeper(control.writer_asleep, doorbell);
            }
            Phase::Closing(left @ 2..) => self.phase.set(Phase::Closing(left - 1)),
            Phase::Closing(_) | Phase::Closed => self.phase.set(Phase::Closed),
        }
    }

    fn set_state(&self, state: u32, doorbell: &impl Doorbell) {
        let control = self.ring.control();
        control.reader_state.store(state, Relaxed);
        // The fence of the wake-up also orders the next look for a record after the store.
        wake_sleeper(control.writer_asleep, doorbell);
    }

    /// This load is relaxed, so the caller needs an acquire load before it reads the record.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn ring_has_record(&self) -> bool {
        self.ring.stamp(self.position).load(Relaxed) == self.position
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn line_has_record(&self) -> bool {
        HAS_SHORTCUTS
            && self.ring.call_line().0[0].load(Acquire)
                == self.ring.call_line_stamp(self.position, self.line_records)
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn has_record(&self) -> bool {
        self.line_has_record() || self.ring_has_record()
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn is_ending(&self) -> bool {
        self.phase.get() != Phase::Open || self.ring.control().writer_closed.load(Relaxed) != 0
    }

    /// One side is closing, and the ring looked empty. Succeeds if a record has come after all.
    #[cold]
    fn check_for_last_record(&self) -> Result<(), RingError> {
        let Self { ring, position, phase, line_records, .. } = self;
        let writer_was_first = match phase.get() {
            Phase::Open if ring.control().writer_closed.load(Acquire) == 1 => true,
            Phase::Open => return Err(Violation::ControlWord.into()),
            Phase::Closing(_) => {
                let (state, closed) =
                    (ring.control().reader_state, ReaderState::closed_at(*position, *line_records));
                state.compare_exchange(ReaderState::CLOSING, closed, Acquire, Acquire).is_err()
            }
            Phase::Closed => false,
        };
        if writer_was_first && self.has_record() {
            return Ok(());
        }
        phase.set(Phase::Closed);
        Err(RingError::Closed)
    }
}

/// A reader is ready when a record has come, or either side is closing.
impl<R: Region> Waitable for Reader<R> {
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn is_ready(&mut self) -> bool {
        self.has_record() || self.is_ending()
    }

    fn set_asleep(&mut self, asleep: bool) {
        self.ring.control().reader_asleep.store(asleep.into(), Relaxed);
    }
}
