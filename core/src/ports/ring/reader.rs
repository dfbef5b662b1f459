//! The reading side of one ring. The rules are in [`record`](super::record).

use core::cell::Cell;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{FIRST_POSITION, LINE_WORDS, Region, Ring};
use super::record::{Gate, Record};
use super::{RingError, Violation, copy};
use crate::platform::Doorbell;
use crate::ports::wait::{Awaited, wake_sleeper};
use crate::prefetch;
use crate::sync::AtomicU32;

pub(super) struct Reader<R> {
    ring: Ring<R>,
    position: u32,
    /// Lines to read before the next release.
    until_release: u32,
    phase: Cell<Phase>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Open,
    /// An honest writer can have left no more than this many records.
    Closing(u32),
    Shut,
}

impl<R: Region> Reader<R> {
    pub(super) fn new(ring: Ring<R>) -> Self {
        let until_release = ring.lines() / 4;
        Self { ring, position: FIRST_POSITION, until_release, phase: Cell::new(Phase::Open) }
    }

    /// The next record and its [`payload`](Self::payload), if it has come. Fails with
    /// [`RingError::Closed`] after the last.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn peek(&self) -> Result<Option<(Record, &[AtomicU32])>, RingError> {
        let (position, lines_to_end) = (self.position, self.ring.lines_to_end(self.position));
        let ([stamp, description], payload) = self.ring.record(position);
        // R2.
        if stamp.load(Acquire) != position || self.phase.get() == Phase::Shut {
            if !self.is_ending() {
                return Ok(None);
            }
            self.expect_last_record()?;
        }
        Ok(Some((Record::parse(copy::load_word(description), lines_to_end)?, payload)))
    }

    /// The words after the header of the current record. Only those within its lines may be used.
    #[inline]
    pub(super) fn payload(&self) -> &[AtomicU32] {
        self.ring.record(self.position).1
    }

    /// Moves past `record`, which [`peek`](Self::peek) has just returned.
    #[inline(always)]
    pub(super) fn consume(&mut self, record: Record, doorbell: &impl Doorbell) {
        // The writer can fetch many lines at once from a core that has written them, but must take
        // those that were only read one at a time, which on a Zen 4 is seven times slower. Each
        // gets its old position, which is no stamp of the next lap (R2).
        for _ in 0..record.lines() {
            self.ring.stamp(self.position).store(self.position, Relaxed);
            self.position = self.position.wrapping_add(1);
        }
        if record.lines() < self.until_release {
            self.until_release -= record.lines();
        } else {
            self.release(doorbell);
        }
    }

    /// Starts to fetch lines that a streaming writer has probably finished with.
    #[inline(always)]
    pub(super) fn read_ahead(&self) {
        let ahead = self.ring.lines_ahead(self.position);
        prefetch::will_load(ahead);
        prefetch::will_load(ahead.wrapping_add(LINE_WORDS));
    }

    /// Turns the writer away. What it has sent with success can still be read (R5).
    pub(super) fn begin_closing(&mut self, doorbell: &impl Doorbell) {
        if self.phase.get() == Phase::Open {
            self.phase.set(Phase::Closing(self.most_records() + 1));
            self.until_release = 0;
            self.set_gate(Gate::CLOSING, doorbell);
        }
    }

    /// Turns the writer away, and reads no more.
    pub(super) fn close(&mut self, doorbell: &impl Doorbell) {
        self.phase.set(Phase::Shut);
        self.set_gate(Gate::shut_at(self.position), doorbell);
    }

    /// The most records that the ring holds.
    #[inline]
    pub(super) fn most_records(&self) -> u32 {
        self.ring.lines()
    }

    pub(super) fn writer_has_closed(&self) -> bool {
        self.ring.control().writer_closed.load(Relaxed) == 1
    }

    /// R4. While the gate is closing no writer needs room, and this counts the records instead.
    #[cold]
    fn release(&mut self, doorbell: &impl Doorbell) {
        match self.phase.get() {
            Phase::Open => {
                self.until_release = self.ring.lines() / 4;
                let control = self.ring.control();
                control.released.store(self.position, Release);
                wake_sleeper(control.writer_asleep, doorbell);
            }
            Phase::Closing(left @ 2..) => self.phase.set(Phase::Closing(left - 1)),
            Phase::Closing(_) | Phase::Shut => self.phase.set(Phase::Shut),
        }
    }

    fn set_gate(&self, gate: u32, doorbell: &impl Doorbell) {
        let control = self.ring.control();
        control.gate.store(gate, Relaxed);
        // The fence of the wake-up also orders the next look for a record after the store.
        wake_sleeper(control.writer_asleep, doorbell);
    }

    /// Only a hint: an acquire load of something else must come before the record is read.
    #[inline(always)]
    fn has_record(&self) -> bool {
        self.ring.stamp(self.position).load(Relaxed) == self.position
    }

    #[inline(always)]
    fn is_ending(&self) -> bool {
        self.phase.get() != Phase::Open || self.ring.control().writer_closed.load(Relaxed) != 0
    }

    /// One side is closing, and the ring looked empty. Succeeds if a record has come after all.
    #[cold]
    fn expect_last_record(&self) -> Result<(), RingError> {
        let Self { ring, position, phase, .. } = self;
        let writer_was_first = match phase.get() {
            Phase::Open if ring.control().writer_closed.load(Acquire) == 1 => true,
            Phase::Open => return Err(Violation::ControlWord.into()),
            Phase::Closing(_) => {
                let (gate, shut) = (ring.control().gate, Gate::shut_at(*position));
                gate.compare_exchange(Gate::CLOSING, shut, Acquire, Acquire).is_err()
            }
            Phase::Shut => false,
        };
        if writer_was_first && self.has_record() {
            return Ok(());
        }
        phase.set(Phase::Shut);
        Err(RingError::Closed)
    }
}

/// A record, or the end.
impl<R: Region> Awaited for Reader<R> {
    #[inline(always)]
    fn is_ready(&mut self) -> bool {
        self.has_record() || self.is_ending()
    }

    fn set_asleep(&mut self, asleep: bool) {
        self.ring.control().reader_asleep.store(asleep.into(), Relaxed);
    }
}
