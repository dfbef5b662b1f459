//! The reading side of one ring. The rules are in [`record`](super::record).

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{FIRST_POSITION, Region, Ring};
use super::record::{Gate, HEADER_WORDS, Record};
use super::{Error, Violation, copy};
use crate::platform::Doorbell;
use crate::ports::sync::AtomicU32;
use crate::ports::wait::{Awaited, wake_sleeper};

pub(super) struct Reader<R> {
    ring: Ring<R>,
    position: u32,
    /// Lines that were read, and that the writer has not been told of.
    unreleased: u32,
    /// Once the gate is closing: the most records that an honest writer can have left.
    allowance: Option<u32>,
}

impl<R: Region> Reader<R> {
    pub(super) fn new(ring: Ring<R>) -> Self {
        Self { ring, position: FIRST_POSITION, unreleased: 0, allowance: None }
    }

    /// The next record, if it has come. Fails with [`Error::Closed`] after the last.
    #[inline]
    pub(super) fn peek(&mut self) -> Result<Option<Record>, Error> {
        if self.allowance == Some(0) {
            return Err(Error::Closed);
        }
        if !self.has_record() {
            if !self.is_ending() {
                return Ok(None);
            }
            self.expect_last_record()?;
        }
        let record = Record::parse(copy::load_word(&self.ring.words(self.position, 1)[1]))?;
        // R1.
        if record.lines() > self.ring.lines_to_end(self.position) {
            return Err(Violation::RecordLength.into());
        }
        Ok(Some(record))
    }

    /// The words after the header of `record`, which [`peek`](Self::peek) has just returned.
    #[inline]
    pub(super) fn payload(&self, record: Record) -> &[AtomicU32] {
        &self.ring.words(self.position, record.lines())[HEADER_WORDS..]
    }

    /// Moves past `record`, which [`peek`](Self::peek) has just returned.
    #[inline]
    pub(super) fn consume(&mut self, record: Record, doorbell: &impl Doorbell) {
        self.position = self.position.wrapping_add(record.lines());
        self.unreleased += record.lines();
        if let Some(allowance) = &mut self.allowance {
            *allowance -= 1;
        }
        // R4.
        if self.unreleased >= self.ring.lines() / 4 {
            self.unreleased = 0;
            let control = self.ring.control();
            control.released.store(self.position, Release);
            wake_sleeper(control.writer_asleep, doorbell);
        }
    }

    /// Turns the writer away. What it has sent with success can still be read (R5).
    pub(super) fn begin_closing(&mut self, doorbell: &impl Doorbell) {
        if self.allowance.is_none() {
            self.allowance = Some(self.most_records() + 1);
            self.set_gate(Gate::CLOSING, doorbell);
        }
    }

    /// Turns the writer away, and reads no more.
    pub(super) fn close(&mut self, doorbell: &impl Doorbell) {
        self.allowance = Some(0);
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

    fn set_gate(&self, gate: u32, doorbell: &impl Doorbell) {
        let control = self.ring.control();
        control.gate.store(gate, Relaxed);
        // The fence of the wake-up also orders the next look for a record after the store.
        wake_sleeper(control.writer_asleep, doorbell);
    }

    /// R2.
    #[inline]
    fn has_record(&self) -> bool {
        self.ring.stamp(self.position).load(Acquire) == self.position
    }

    #[inline]
    fn is_ending(&self) -> bool {
        self.allowance.is_some() || self.ring.control().writer_closed.load(Relaxed) != 0
    }

    /// One side is closing, and the ring looked empty. Succeeds if a record has come after all.
    #[cold]
    fn expect_last_record(&mut self) -> Result<(), Error> {
        let control = self.ring.control();
        let writer_was_first = if self.allowance.is_some() {
            let shut = Gate::shut_at(self.position);
            control.gate.compare_exchange(Gate::CLOSING, shut, Acquire, Acquire).is_err()
        } else if control.writer_closed.load(Acquire) == 1 {
            true
        } else {
            return Err(Violation::ControlWord.into());
        };
        if writer_was_first && self.has_record() {
            return Ok(());
        }
        self.allowance = Some(0);
        Err(Error::Closed)
    }
}

/// A record, or the end.
impl<R: Region> Awaited for Reader<R> {
    #[inline]
    fn is_ready(&mut self) -> bool {
        self.has_record() || self.is_ending()
    }

    fn set_asleep(&mut self, asleep: bool) {
        self.ring.control().reader_asleep.store(asleep.into(), Relaxed);
    }
}
