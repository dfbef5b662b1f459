//! The writing side of one ring. The rules are in [`record`](super::record).

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{FIRST_POSITION, LINE, LINE_WORDS, Region, Ring, WORD};
use super::record::{Gate, Kind, Record, lines_for, payload_of};
use super::{RingError, Violation, copy};
use crate::platform::Doorbell;
use crate::ports::wait::{Awaited, wake_sleeper};
use crate::prefetch;

/// The reader starts on a long message once this much of it is written.
const LONGEST_RECORD: u32 = (32 << 10) / LINE as u32;

pub(super) struct Writer<R> {
    ring: Ring<R>,
    position: u32,
    /// Lines that the next record may take. The reader is asked again only when they run short.
    window: u32,
    is_closed: bool,
}

impl<R: Region> Writer<R> {
    pub(super) fn new(ring: Ring<R>) -> Self {
        Self { ring, position: FIRST_POSITION, window: 0, is_closed: false }
    }

    /// Bytes for which [`has_room_for`](Self::has_room_for) comes true if the reader reads on.
    pub(super) fn sure_room(&self) -> usize {
        self.ring.lines() as usize * LINE / 2
    }

    /// Whether `len` bytes of payload can be pushed, in as many records as it takes, with no wait.
    pub(super) fn has_room_for(&self, mut len: usize) -> Result<bool, RingError> {
        let mut lines = 0;
        while len > 0 {
            let part = len.min(payload_of(self.most_lines_at(self.position.wrapping_add(lines))));
            (len, lines) = (len - part, lines + lines_for(part) as u32);
        }
        Ok(lines <= self.room()?)
    }

    /// Whether `len` bytes of payload are known to fit in one record now.
    #[inline]
    pub(super) fn fits(&self, len: usize) -> bool {
        lines_for(len) <= self.window as usize
    }

    /// Writes a record of `head` and as much of `body` as fits. One of them is not empty.
    ///
    /// Returns how much of `body` that was, or `None` if the ring is full.
    #[inline]
    pub(super) fn push<const N: usize>(
        &mut self,
        kind: Kind,
        head: [u32; N],
        body: &[u8],
        doorbell: &impl Doorbell,
    ) -> Result<Option<usize>, RingError> {
        if !self.fits(N * WORD + body.len()) {
            self.window = self.room()?.min(self.most_lines_at(self.position));
            if self.window == 0 {
                return Ok(None);
            }
        }
        let len = body.len().min(payload_of(self.window) - N * WORD);
        self.publish(kind, head, &body[..len], len < body.len(), doorbell)?;
        Ok(Some(len))
    }

    /// Writes a record that [`fits`](Self::fits).
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn publish<const N: usize>(
        &mut self,
        kind: Kind,
        head: [u32; N],
        body: &[u8],
        more: bool,
        doorbell: &impl Doorbell,
    ) -> Result<(), ShutOut> {
        let len = N * WORD + body.len();
        let (position, lines) = (self.position, lines_for(len) as u32);
        let next = position.wrapping_add(lines);
        (self.position, self.window) = (next, self.window - lines);
        let ([stamp, description], payload) = self.ring.record(position);
        let (next_stamp, ahead) = (self.ring.stamp(next), self.ring.lines_ahead(next));
        let control = self.ring.control();

        // R3.
        if next_stamp.load(Relaxed) == next {
            next_stamp.store(!next, Relaxed);
        }
        let (head_words, body_words) = payload.split_at(N);
        copy::store(body_words, body);
        for (word, value) in head_words.iter().zip(head) {
            word.store(value, Relaxed);
        }
        description.store(Record::new(kind, len, more).emit(), Relaxed);
        // R2.
        stamp.store(position, Release);

        wake_sleeper(control.reader_asleep, doorbell);
        // That fence waited for the stores, so have the lines of later ones at hand.
        prefetch::will_store(ahead);
        prefetch::will_store(ahead.wrapping_add(LINE_WORDS));
        // R5. The fence of the wake-up also orders this load after the stamp.
        if control.gate.load(Relaxed) == Gate::OPEN { Ok(()) } else { self.race_for_gate() }
    }

    /// Starts to take the next record's line from a reader that polls it, ahead of the record.
    #[inline(always)]
    pub(super) fn will_write(&self) {
        prefetch::will_store(self.ring.stamp(self.position));
    }

    /// Tells the reader that no more will come.
    pub(super) fn close(&mut self, doorbell: &impl Doorbell) {
        (self.is_closed, self.window) = (true, 0);
        let control = self.ring.control();
        control.writer_closed.store(1, Release);
        wake_sleeper(control.reader_asleep, doorbell);
    }

    fn most_lines_at(&self, position: u32) -> u32 {
        let longest_record = (self.ring.lines() / 8).clamp(1, LONGEST_RECORD);
        self.ring.lines_to_end(position).min(longest_record)
    }

    fn room(&self) -> Result<u32, RingError> {
        if self.is_shut_out() {
            let is_valid = Gate::is_valid(self.ring.control().gate.load(Relaxed));
            return Err(if is_valid { RingError::Closed } else { Violation::ControlWord.into() });
        }
        Ok(self.ring.lines().checked_sub(self.held()).ok_or(Violation::ControlWord)?)
    }

    /// Lines that the reader has not released (R4).
    fn held(&self) -> u32 {
        self.position.wrapping_sub(self.ring.control().released.load(Acquire))
    }

    fn is_shut_out(&self) -> bool {
        self.is_closed || self.ring.control().gate.load(Relaxed) != Gate::OPEN
    }

    /// Succeeds if the reader, which is stopping, takes the record that was just written.
    #[cold]
    fn race_for_gate(&mut self) -> Result<(), ShutOut> {
        (self.is_closed, self.window) = (true, 0);
        let gate = self.ring.control().gate;
        match gate.compare_exchange(Gate::CLOSING, Gate::LAST_CALL, Release, Relaxed) {
            Err(shut) if shut != Gate::shut_at(self.position) => Err(ShutOut),
            _ => Ok(()),
        }
    }
}

/// The reader stopped before the record that was just written.
pub(super) struct ShutOut;

impl From<ShutOut> for RingError {
    fn from(ShutOut: ShutOut) -> Self {
        Self::Closed
    }
}

/// Room for a record.
impl<R: Region> Awaited for Writer<R> {
    #[inline]
    fn is_ready(&mut self) -> bool {
        self.held() != self.ring.lines() || self.is_shut_out()
    }

    fn set_asleep(&mut self, asleep: bool) {
        self.ring.control().writer_asleep.store(asleep.into(), Relaxed);
    }
}
