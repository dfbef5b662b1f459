//! The client's loans: messages that it writes in place, and replies that it reads in place.

use super::{Client, Ticket};
use crate::platform::{Doorbell, Platform};
use crate::ports::ring::wait::{Deadline, Wait};
use crate::ports::ring::wire::{Envelope, Kind, Received, Region, Returns};
use crate::ports::ring::{InPlace, Refusal, RingError, Room};

impl<P: Platform, R: Region, D: Doorbell> Client<P, R, D> {
    /// Like [`post`](Self::post), for a message of `len` bytes that `fill` writes in place.
    ///
    /// If earlier messages take up the room for loans, this waits as for a full ring. A message
    /// that is longer than all that room is written to a buffer and copied.
    ///
    /// # Errors
    ///
    /// As for [`post`](Self::post).
    pub fn post_in_place(
        &mut self,
        opcode: u32,
        len: usize,
        fill: impl FnOnce(&mut Room<'_>),
        wait: Wait,
    ) -> Result<(), RingError> {
        self.check_peer()?;
        let envelope = Envelope { kind: Kind::Post, code: opcode, ticket: 0 };
        self.lend(envelope, len, fill, &mut Deadline::new(wait), Self::send)
    }

    /// Like [`request`](Self::request), for a message that is written
    /// [in place](Self::post_in_place).
    ///
    /// # Errors
    ///
    /// As for [`post`](Self::post).
    pub fn request_in_place(
        &mut self,
        opcode: u32,
        len: usize,
        fill: impl FnOnce(&mut Room<'_>),
        wait: Wait,
    ) -> Result<Ticket, RingError> {
        self.check_peer()?;
        // The ticket is nobody's until the request is sent, so a panic in `fill` leaves none awaited.
        let ticket = self.pending.call_ticket()?;
        let envelope = Envelope { kind: Kind::Request, code: opcode, ticket: ticket.0 };
        self.lend(envelope, len, fill, &mut Deadline::new(wait), Self::send)?;
        self.pending.await_call();
        Ok(ticket)
    }

    /// Like [`call`](Self::call), for a message that is written [in place](Self::post_in_place).
    /// The reply is left where it lies.
    ///
    /// # Errors
    ///
    /// As for [`call`](Self::call).
    pub fn call_in_place(
        &mut self,
        opcode: u32,
        len: usize,
        fill: impl FnOnce(&mut Room<'_>),
        wait: Wait,
    ) -> Result<InPlace<'_>, RingError> {
        let mut deadline = Deadline::new(wait);
        let ticket = self.pending.call_ticket()?;
        let envelope = Envelope { kind: Kind::Request, code: opcode, ticket: ticket.0 };
        self.lend(envelope, len, fill, &mut deadline, Self::send_call)?;
        self.reading_in_place(|client| client.finish_call(ticket, &mut deadline))?;
        Ok(self.last_reply())
    }

    /// Like [`receive`](Self::receive), and leaves the reply where it lies.
    ///
    /// # Errors
    ///
    /// As for [`receive`](Self::receive).
    pub fn receive_in_place(
        &mut self,
        wait: Wait,
    ) -> Result<(Ticket, Result<InPlace<'_>, Refusal>), RingError> {
        self.return_loan();
        if let Some((ticket, kept)) = self.pending.take_kept() {
            let outcome = self.lent.insert(kept).as_deref().map_err(|refusal| *refusal);
            return Ok((ticket, outcome.map(InPlace::private)));
        }
        if !self.pending.any_awaited() {
            return Err(RingError::NothingInFlight);
        }
        let (ticket, status) =
            self.reading_in_place(|client| client.wait_for_arrival(&mut Deadline::new(wait)))?;
        self.pending.remove(ticket);
        Ok((ticket, status.map(|()| self.last_reply())))
    }

    /// Has `fill` write a message, and gives `send` the loan that holds it, or else the bytes.
    fn lend(
        &mut self,
        envelope: Envelope,
        len: usize,
        fill: impl FnOnce(&mut Room<'_>),
        deadline: &mut Deadline,
        send: impl FnOnce(&mut Self, Envelope, &[u8], &mut Deadline) -> Result<(), RingError>,
    ) -> Result<(), RingError> {
        self.return_loan();
        if len > self.max_message {
            return Err(RingError::TooLarge { len, limit: self.max_message });
        } else if !self.writer.can_lend(len) {
            let bytes = Room::fill_private(self.pending.platform(), len, fill)?;
            return send(self, envelope, &bytes, deadline);
        }
        let loan = loop {
            if let Some(loan) = self.writer.find_room(len) {
                self.writer.fill(loan, fill, &self.doorbell);
                break loan;
            }
            self.wait_for_loans(envelope, deadline).map_err(|error| self.fail(error))?;
        };
        let kind = if envelope.kind == Kind::Post { Kind::LoanedPost } else { Kind::LoanedRequest };
        send(self, Envelope { kind, ..envelope }, &loan.emit(), deadline)?;
        self.writer.note_sent(loan);
        self.doorbell.note_long_message(len);
        Ok(())
    }

    /// Reads replies while it waits, for the same reason as `wait_for_room`.
    #[cold]
    fn wait_for_loans(
        &mut self,
        sending: Envelope,
        deadline: &mut Deadline,
    ) -> Result<(), RingError> {
        self.keep_arrivals(sending)?;
        let mut returns = Returns(&mut self.writer);
        returns.check()?;
        Ok(deadline.wait_for(&mut (&mut returns, &mut self.reader), &self.doorbell)?)
    }

    fn reading_in_place<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> T {
        self.reads_in_place = true;
        let outcome = read(self);
        self.reads_in_place = false;
        outcome
    }

    fn last_reply(&self) -> InPlace<'_> {
        self.loan
            .map_or_else(|| InPlace::private(self.inbox.bytes()), |loan| self.reader.view(loan))
    }

    /// Returns the loan of the last reply, and takes that of `reply` if it has one.
    #[cold]
    pub(super) fn replace_loan(&mut self, reply: Received) -> Result<(), RingError> {
        self.return_loan();
        if reply.first.is_loan() {
            self.loan =
                Some(self.reader.borrow(self.inbox.bytes(), self.max_message, &self.doorbell)?);
        }
        if self.reads_in_place { Ok(()) } else { self.copy_loan() }
    }

    /// Moves the last reply to the inbox, if it is a loan.
    pub(super) fn copy_loan(&mut self) -> Result<(), RingError> {
        if let Some(loan) = self.loan {
            let reply = self.reader.view(loan);
            reply.read(0, self.inbox.resize(reply.len())?);
            self.return_loan();
        }
        Ok(())
    }

    fn return_loan(&mut self) {
        if self.loan.take().is_some() {
            self.reader.return_loans(&self.doorbell);
        }
    }
}
