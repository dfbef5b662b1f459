//! The writing side of one ring. The rules are in [`record`](super::record).

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{FIRST_POSITION, LINE, Region, Ring, WORD};
use super::record::{Gate, HEADER_WORDS, Kind, Record};
use super::{Error, Violation, copy};
use crate::platform::Doorbell;
use crate::ports::wait::{Awaited, wake_sleeper};

/// The reader starts on a long message once this much of it is written.
const LONGEST_RECORD: u32 = (16 << 10) / LINE as u32;

pub(super) struct Writer<R> {
    ring: Ring<R>,
    position: u32,
    /// Lines known to be free. The reader is asked only when they run short.
    room: u32,
    longest_record: u32,
    is_closed: bool,
}

impl<R: Region> Writer<R> {
    pub(super) fn new(ring: Ring<R>) -> Self {
        let (room, longest_record) = (ring.lines(), (ring.lines() / 8).clamp(1, LONGEST_RECORD));
        Self { ring, position: FIRST_POSITION, room, longest_record, is_closed: false }
    }

    /// Bytes for which [`has_room_for`](Self::has_room_for) comes true if the reader reads on.
    pub(super) fn sure_room(&self) -> usize {
        self.ring.lines() as usize * LINE / 2
    }

    /// Whether `len` bytes of payload can be pushed, in as many records as it takes, with no wait.
    #[inline]
    pub(super) fn has_room_for(&mut self, mut len: usize) -> Result<bool, Error> {
        let mut lines = 0;
        while len > 0 {
            let most = self.most_lines_at(self.position.wrapping_add(lines));
            let record = Record::fitting(Kind::Bytes, len, most);
            (len, lines) = (len - record.len, lines + record.lines());
        }
        if self.room < lines {
            self.find_room()?;
        }
        Ok(self.room >= lines)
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
    ) -> Result<Option<usize>, Error> {
        if self.room == 0 {
            self.find_room()?;
            if self.room == 0 {
                return Ok(None);
            }
        }
        let most = self.most_lines_at(self.position).min(self.room);
        let record = Record::fitting(kind, N * WORD + body.len(), most);
        let body = &body[..record.len - N * WORD];
        let next = self.position.wrapping_add(record.lines());

        // R3.
        let next_stamp = self.ring.stamp(next);
        if next_stamp.load(Relaxed) == next {
            next_stamp.store(!next, Relaxed);
        }
        // The reader polls the first line. Writing it last, and at once, takes it away only once.
        let (first, rest) = self.ring.words(self.position, record.lines()).split_at(LINE / WORD);
        let (near, far) = body.split_at(body.len().min(LINE - (HEADER_WORDS + N) * WORD));
        copy::store(rest, far);
        copy::store(&first[HEADER_WORDS + N..], near);
        for (word, value) in first[HEADER_WORDS..].iter().zip(head) {
            word.store(value, Relaxed);
        }
        first[1].store(record.emit(), Relaxed);
        // R2.
        first[0].store(self.position, Release);
        (self.position, self.room) = (next, self.room - record.lines());

        let control = self.ring.control();
        wake_sleeper(control.reader_asleep, doorbell);
        // R5. The fence of the wake-up also orders this load after the stamp.
        if control.gate.load(Relaxed) != Gate::OPEN {
            self.race_for_gate()?;
        }
        Ok(Some(body.len()))
    }

    /// Tells the reader that no more will come.
    pub(super) fn close(&mut self, doorbell: &impl Doorbell) {
        (self.is_closed, self.room) = (true, 0);
        let control = self.ring.control();
        control.writer_closed.store(1, Release);
        wake_sleeper(control.reader_asleep, doorbell);
    }

    #[inline]
    fn most_lines_at(&self, position: u32) -> u32 {
        self.ring.lines_to_end(position).min(self.longest_record)
    }

    fn find_room(&mut self) -> Result<(), Error> {
        if self.is_shut_out() {
            return Err(Error::Closed);
        }
        self.room = self.ring.lines().checked_sub(self.held()).ok_or(Violation::ControlWord)?;
        Ok(())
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
    fn race_for_gate(&mut self) -> Result<(), Error> {
        (self.is_closed, self.room) = (true, 0);
        let gate = self.ring.control().gate;
        match gate.compare_exchange(Gate::CLOSING, Gate::LAST_CALL, Release, Relaxed) {
            Err(shut) if shut != Gate::shut_at(self.position) => Err(Error::Closed),
            _ => Ok(()),
        }
    }
}

/// Room for a record.
impl<R: Region> Awaited for Writer<R> {
    fn is_ready(&mut self) -> bool {
        self.held() != self.ring.lines() || self.is_shut_out()
    }

    fn set_asleep(&mut self, asleep: bool) {
        self.ring.control().writer_asleep.store(asleep.into(), Relaxed);
    }
}
