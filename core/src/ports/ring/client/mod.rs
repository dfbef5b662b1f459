//! The client: it sends requests on a port's outgoing ring, and reads replies from the other.
//!
//! A message that fits in one record takes `send_quickly`, which is inlined. Splitting a message and
//! waiting for room are in `send_slowly`. A reply that comes while the client is waiting for
//! something else is kept in [`PendingRequests`] for [`Client::receive`].

mod call;
mod in_place;
mod pending;

use core::fmt;

pub use self::pending::Ticket;
use self::pending::{Kept, PendingRequests};
use super::wait::{Deadline, Wait, Waitable};
use super::wire::{
    ENVELOPE_LEN, Envelope, HAS_SHORTCUTS, Inbox, Kind, Loan, Port, Reader, ReaderClosed, Received,
    Region, Unsent, Writer,
};
use super::{Refusal, RingError, Violation};
use crate::platform::{Doorbell, Platform};

/// The answer to a request, in the client's own memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reply<'a> {
    /// What [`Client::request`] returned.
    pub ticket: Ticket,
    /// The handler's bytes, or why there are none.
    pub outcome: Result<&'a [u8], Refusal>,
}

/// A reply to an awaited ticket, whose bytes are in the inbox.
type Arrival = (Ticket, Result<(), Refusal>);

/// The client of one port. Dropping it closes the port; what it has sent is still handled.
///
/// The server handles messages in the order in which they were sent. A send that fails is never
/// handled, and one that succeeds is handled once, even by a server that is stopping.
pub struct Client<P: Platform, R: Region, D: Doorbell> {
    writer: Writer<R>,
    reader: Reader<R>,
    inbox: Inbox<P>,
    pending: PendingRequests<P>,
    /// Owns the bytes that `receive` last returned, if they came from `pending` and not the inbox.
    lent: Option<Kept<P>>,
    /// The loan that the last reply came in, until it is returned.
    loan: Option<Loan>,
    /// Whether the caller will read such a reply where it lies.
    reads_in_place: bool,
    /// Why this side has closed the port.
    fault: Option<RingError>,
    max_message: usize,
    doorbell: D,
}

impl<P: Platform, R: Region, D: Doorbell> Client<P, R, D> {
    /// The client at this end of `port`. Copies of replies take their memory from `platform`.
    pub fn new(platform: &P, port: Port<R>, doorbell: D) -> Self {
        Self {
            writer: Writer::new(port.outgoing()),
            reader: Reader::new(port.incoming()),
            inbox: Inbox::new(platform, port.max_message()),
            pending: PendingRequests::new(platform),
            lent: None,
            loan: None,
            reads_in_place: false,
            fault: None,
            max_message: port.max_message(),
            doorbell,
        }
    }

    /// Sends a message that gets no reply.
    ///
    /// # Errors
    ///
    /// If the message is too long, the ring stays full for the whole wait, or the port has ended.
    /// The message is then never handled.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn post(&mut self, opcode: u32, bytes: &[u8], wait: Wait) -> Result<(), RingError> {
        self.check_peer()?;
        let envelope = Envelope { kind: Kind::Post, code: opcode, ticket: 0 };
        self.send(envelope, bytes, &mut Deadline::new(wait))
    }

    /// Sends a request, whose reply [`receive`](Self::receive) will return. Any number may be in
    /// flight.
    ///
    /// # Errors
    ///
    /// As for [`post`](Self::post).
    #[inline]
    pub fn request(&mut self, opcode: u32, bytes: &[u8], wait: Wait) -> Result<Ticket, RingError> {
        self.check_peer()?;
        let ticket = self.pending.insert()?;
        let envelope = Envelope { kind: Kind::Request, code: opcode, ticket: ticket.0 };
        self.send(envelope, bytes, &mut Deadline::new(wait))
            .inspect_err(|_| self.pending.remove(ticket))?;
        Ok(ticket)
    }

    /// The next reply, in the order in which the server answered.
    ///
    /// # Errors
    ///
    /// If no request is in flight, no reply comes within the wait, or the port has ended.
    #[inline]
    pub fn receive(&mut self, wait: Wait) -> Result<Reply<'_>, RingError> {
        if let Some((ticket, kept)) = self.pending.take_kept() {
            let outcome = self.lent.insert(kept).as_deref().map_err(|refusal| *refusal);
            return Ok(Reply { ticket, outcome });
        }
        if !self.pending.any_awaited() {
            return Err(RingError::NothingInFlight);
        }
        let (ticket, status) = self.wait_for_arrival(&mut Deadline::new(wait))?;
        self.pending.remove(ticket);
        Ok(Reply { ticket, outcome: status.map(|()| self.inbox.bytes()) })
    }

    /// Fails if the server has died. `call` leaves this check to its wait for the reply.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn check_peer(&mut self) -> Result<(), RingError> {
        if self.doorbell.peer_is_gone() { Err(self.fail(RingError::PeerGone)) } else { Ok(()) }
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn send(
        &mut self,
        envelope: Envelope,
        bytes: &[u8],
        deadline: &mut Deadline,
    ) -> Result<(), RingError> {
        match self.send_quickly(envelope, bytes) {
            Some(outcome) => Ok(outcome?),
            None => self.send_slowly(envelope, bytes, deadline),
        }
    }

    /// Sends the message if it is known to fit in one record, as nearly all do. Otherwise it sends
    /// nothing and returns `None`.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn send_quickly(
        &mut self,
        envelope: Envelope,
        bytes: &[u8],
    ) -> Option<Result<(), ReaderClosed>> {
        if bytes.len() > self.max_message || !self.writer.fits(ENVELOPE_LEN + bytes.len()) {
            return None;
        }
        Some(self.writer.publish(envelope.kind, envelope.words(), bytes, false, &self.doorbell))
    }

    #[cold]
    fn send_slowly(
        &mut self,
        envelope: Envelope,
        bytes: &[u8],
        deadline: &mut Deadline,
    ) -> Result<(), RingError> {
        let mut limit = self.max_message;
        if deadline.is_nonblocking() {
            limit = limit.min(self.writer.max_nonblocking_len());
        }
        if bytes.len() > limit {
            return Err(RingError::TooLarge { len: bytes.len(), limit });
        }
        self.write(envelope, bytes, deadline).map_err(|error| self.fail(error))?;
        self.doorbell.note_long_message(bytes.len());
        Ok(())
    }

    fn write(
        &mut self,
        envelope: Envelope,
        bytes: &[u8],
        deadline: &mut Deadline,
    ) -> Result<(), RingError> {
        // A caller that will not wait for the rest of a message does not begin it.
        let may_begin =
            !deadline.is_nonblocking() || self.writer.has_room_for(ENVELOPE_LEN + bytes.len())?;
        let mut unsent = Unsent { envelope: Some(envelope), bytes };
        while !(may_begin && unsent.write(&mut self.writer, &self.doorbell)?) {
            self.wait_for_room(envelope, deadline)?;
        }
        Ok(())
    }

    /// Reads replies while it waits. A server takes no more requests while it has a reply that does
    /// not fit the ring, so otherwise both sides could wait for ever.
    fn wait_for_room(
        &mut self,
        sending: Envelope,
        deadline: &mut Deadline,
    ) -> Result<(), RingError> {
        self.keep_arrivals(sending)?;
        Ok(deadline.wait_for(&mut (&mut self.writer, &mut self.reader), &self.doorbell)?)
    }

    /// Keeps the replies that have come. None can be to the message that is not sent yet.
    #[inline]
    fn keep_arrivals(&mut self, sending: Envelope) -> Result<(), RingError> {
        let is_request = matches!(sending.kind, Kind::Request | Kind::LoanedRequest);
        while let Some(arrival) = self.next_arrival()? {
            if is_request && arrival.0 == Ticket(sending.ticket) {
                return Err(Violation::Ticket.into());
            }
            self.keep(arrival)?;
        }
        Ok(())
    }

    /// Takes the next record, if it has come. Returns the reply that this completes, if any.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn read(&mut self) -> Result<Option<Received>, RingError> {
        let reply = self.inbox.read(&mut self.reader, &self.doorbell)?;
        if let Some(reply) = reply
            && HAS_SHORTCUTS
            && (reply.first.is_loan() || self.loan.is_some())
        {
            self.replace_loan(reply)?;
        }
        Ok(reply)
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn wait_for_arrival(&mut self, deadline: &mut Deadline) -> Result<Arrival, RingError> {
        loop {
            if let Some(arrival) = self.next_arrival().map_err(|error| self.fail(error))? {
                return Ok(arrival);
            }
            deadline.wait_for(&mut self.reader, &self.doorbell)?;
        }
    }

    /// Reads until an awaited reply is whole, or the ring is empty. It stops after a ring's worth
    /// of records, so that the caller checks its deadline even if the server never stops writing.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn next_arrival(&mut self) -> Result<Option<Arrival>, RingError> {
        for _ in 0..self.reader.max_records() {
            if !self.reader.is_ready() {
                break;
            }
            if let Some(reply) = self.read()?
                && let Some(arrival) = self.validate(reply)?
            {
                return Ok(Some(arrival));
            }
        }
        Ok(None)
    }

    /// Validates a reply's kind and ticket. Returns `None` if its call has been abandoned.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn validate(&mut self, reply: Received) -> Result<Option<Arrival>, Violation> {
        let status = reply.status()?;
        Ok(self.pending.match_reply(reply.ticket)?.map(|ticket| (ticket, status)))
    }

    #[cold]
    fn keep(&mut self, (ticket, status): Arrival) -> Result<(), RingError> {
        if HAS_SHORTCUTS {
            self.copy_loan()?;
        }
        self.pending.keep(ticket, status.map(|()| self.inbox.bytes()))
    }

    /// Closes the port after a violation or a lack of memory, since a message may have been lost.
    /// Returns the error to report, which from then on is always that one.
    #[cold]
    fn fail(&mut self, error: RingError) -> RingError {
        if matches!(error, RingError::Violation(_) | RingError::Platform(_)) && self.fault.is_none()
        {
            self.fault = Some(error);
            self.close();
        }
        match self.fault.unwrap_or(error) {
            RingError::PeerGone if self.reader.writer_has_closed() => RingError::Closed,
            error => error,
        }
    }

    fn close(&mut self) {
        self.reader.close(&self.doorbell);
        self.writer.close(&self.doorbell);
    }
}

impl<P: Platform, R: Region, D: Doorbell> Drop for Client<P, R, D> {
    fn drop(&mut self) {
        self.close();
    }
}

impl<P: Platform, R: Region, D: Doorbell> fmt::Debug for Client<P, R, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("fault", &self.fault).finish_non_exhaustive()
    }
}

/// The doorbell that `client` was made with.
pub fn client_doorbell<P: Platform, R: Region, D: Doorbell>(
    client: &mut Client<P, R, D>,
) -> &mut D {
    &mut client.doorbell
}
