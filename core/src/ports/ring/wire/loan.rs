//! Messages that lie outside the ring, so that neither side has to copy them.
//!
//! Each ring has a *loan area*, which its writer allocates from the start on. The writer fills a
//! [`Loan`] there, and sends a message whose body says where it is. The reader finishes with loans
//! in the order in which they came, and counts them in a control word. When all are back, the
//! writer begins at the start again, where the lines are most likely to be in a cache.

use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::Ring;
use super::{Reader, Region, Writer};
use crate::platform::Doorbell;
use crate::ports::copy::{LINE, WORD};
use crate::ports::ring::wait::{Waitable, wake_sleeper};
use crate::ports::ring::{InPlace, RingError, Room, Violation};

/// Where in a loan area a message lies, in bytes. It starts with a line.
#[derive(Clone, Copy)]
pub(crate) struct Loan {
    offset: u32,
    len: u32,
}

impl Loan {
    /// The body of the message that sends it.
    pub(crate) fn emit(self) -> [u8; 8] {
        let mut body = [0; 8];
        body.copy_from_slice([self.offset, self.len].map(u32::to_ne_bytes).as_flattened());
        body
    }

    /// The indices of its words in the region.
    fn words_in(self, ring: &Ring<impl Region>) -> Range<usize> {
        let start = ring.loan_area_start() + self.offset as usize / WORD;
        start..start + (self.len as usize).div_ceil(WORD)
    }
}

impl<R: Region> Writer<R> {
    /// Whether a message of `len` bytes can ever be a loan. A short one is quicker in the ring.
    pub(crate) fn can_lend(&self, len: usize) -> bool {
        self.reader_takes_shortcuts() && len > LINE && len <= self.ring.loan_area().len() * WORD
    }

    /// Finds room for a message that it [can lend](Self::can_lend), unless earlier loans are in
    /// the way. The room stays free until [`note_sent`](Self::note_sent).
    pub(crate) fn find_room(&self, len: usize) -> Option<Loan> {
        let offset = if self.all_loans_are_back() { 0 } else { self.loans_end };
        let room = self.ring.loan_area().len() * WORD - offset as usize;
        (len <= room).then_some(Loan { offset, len: len as u32 })
    }

    /// Lets `fill` write the room that was found last.
    pub(crate) fn fill(
        &self,
        loan: Loan,
        fill: impl FnOnce(&mut Room<'_>),
        doorbell: &impl Doorbell,
    ) {
        let words = &self.ring.loan_area()[loan.offset as usize / WORD..];
        doorbell.note_in_place(true, loan.words_in(&self.ring));
        fill(&mut Room::shared(words, loan.len as usize));
        doorbell.note_in_place(true, 0..0);
    }

    pub(crate) fn note_sent(&mut self, loan: Loan) {
        self.loans = self.loans.wrapping_add(1);
        self.loans_end = (loan.offset + loan.len).next_multiple_of(LINE as u32);
    }

    fn all_loans_are_back(&self) -> bool {
        // Pairs with the release store in `return_loans`.
        self.ring.control().loans_returned.load(Acquire) == self.loans
    }
}

/// Ready when all of a writer's loans are back, or its ring is closed.
pub(crate) struct Returns<'a, R>(pub(crate) &'a mut Writer<R>);

impl<R: Region> Returns<'_, R> {
    /// Fails if the ring is closed.
    pub(crate) fn check(&self) -> Result<(), RingError> {
        self.0.room().map(drop)
    }
}

impl<R: Region> Waitable for Returns<'_, R> {
    fn is_ready(&mut self) -> bool {
        self.0.all_loans_are_back() || self.0.cannot_write()
    }

    fn set_asleep(&mut self, asleep: bool) {
        self.0.ring.control().writer_asleep.store(asleep.into(), Relaxed);
    }
}

impl<R: Region> Reader<R> {
    /// Checks the loan that the private copy `body` describes.
    pub(crate) fn borrow(
        &mut self,
        body: &[u8],
        max_message: usize,
        doorbell: &impl Doorbell,
    ) -> Result<Loan, Violation> {
        let (&[offset, len], []) = body.as_chunks() else { return Err(Violation::RecordLength) };
        let [offset, len] = [offset, len].map(u32::from_ne_bytes);
        let room = (self.ring.loan_area().len() * WORD).checked_sub(offset as usize);
        if !offset.is_multiple_of(LINE as u32)
            || room.is_none_or(|room| len as usize > room.min(max_message))
        {
            return Err(Violation::MessageLength);
        }
        self.loans = self.loans.wrapping_add(1);
        let loan = Loan { offset, len };
        doorbell.note_in_place(false, loan.words_in(&self.ring));
        Ok(loan)
    }

    /// The bytes of a loan that [`borrow`](Self::borrow) has checked.
    pub(crate) fn view(&self, Loan { offset, len }: Loan) -> InPlace<'_> {
        InPlace::shared(&self.ring.loan_area()[offset as usize / WORD..], len as usize)
    }

    /// Lets the writer reuse every loan that has come.
    pub(crate) fn return_loans(&self, doorbell: &impl Doorbell) {
        doorbell.note_in_place(false, 0..0);
        let control = self.ring.control();
        control.loans_returned.store(self.loans, Release);
        wake_sleeper(control.writer_asleep, doorbell);
    }
}
