//! The side of a port that asks.

use core::fmt;

use super::flights::{Flights, Kept, Ticket};
use super::layout::{Port, Region};
use super::message::{ENVELOPE_LEN, Envelope, Inbox, Received, Unsent};
use super::reader::Reader;
use super::record::Kind;
use super::writer::{ShutOut, Writer};
use super::{Refusal, RingError, Violation};
use crate::platform::{Doorbell, Platform};
use crate::ports::Wait;
use crate::ports::wait::{Awaited, Patience};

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
    flights: Flights<P>,
    /// The kept reply that the caller was last shown.
    lent: Option<Kept<P>>,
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
            flights: Flights::new(platform),
            lent: None,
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
    #[inline]
    pub fn post(&mut self, opcode: u32, bytes: &[u8], wait: Wait) -> Result<(), RingError> {
        self.check_pulse()?;
        let envelope = Envelope { kind: Kind::Post, code: opcode, ticket: 0 };
        match self.send_quickly(envelope, bytes) {
            Some(outcome) => Ok(outcome?),
            None => self.send_slowly(envelope, bytes, &mut Patience::new(wait)),
        }
    }

    /// Sends a request, whose reply [`receive`](Self::receive) will return. Any number may be in
    /// flight.
    ///
    /// # Errors
    ///
    /// As for [`post`](Self::post).
    #[inline]
    pub fn request(&mut self, opcode: u32, bytes: &[u8], wait: Wait) -> Result<Ticket, RingError> {
        self.check_pulse()?;
        let ticket = self.flights.issue()?;
        self.send_request(ticket, opcode, bytes, &mut Patience::new(wait))
            .inspect_err(|_| self.flights.retire(ticket))?;
        Ok(ticket)
    }

    /// The next reply, in the order in which the server answered.
    ///
    /// # Errors
    ///
    /// If no request is in flight, no reply comes within the wait, or the port has ended.
    #[inline]
    pub fn receive(&mut self, wait: Wait) -> Result<Reply<'_>, RingError> {
        if let Some((ticket, kept)) = self.flights.collect() {
            let outcome = self.lent.insert(kept).as_deref().map_err(|refusal| *refusal);
            return Ok(Reply { ticket, outcome });
        }
        if !self.flights.any_awaited() {
            return Err(RingError::NothingInFlight);
        }
        let (ticket, verdict) = self.wait_for_arrival(&mut Patience::new(wait))?;
        self.flights.retire(ticket);
        Ok(Reply { ticket, outcome: verdict.map(|()| self.inbox.bytes()) })
    }

    /// Sends a request and waits for its reply. Other replies are kept for
    /// [`receive`](Self::receive).
    ///
    /// If the wait ends after the request was sent, it is still handled, and the reply is dropped.
    ///
    /// # Errors
    ///
    /// As for [`post`](Self::post) and [`receive`](Self::receive), and [`RingError::Refused`] if
    /// the server answers with an error.
    #[inline]
    pub fn call(&mut self, opcode: u32, bytes: &[u8], wait: Wait) -> Result<&[u8], RingError> {
        let mut patience = Patience::new(wait);
        let ticket = self.flights.reserved()?;
        self.send_request(ticket, opcode, bytes, &mut patience)?;
        let verdict = self.wait_for_verdict(ticket, &mut patience);
        verdict.map_err(|error| self.abandon_call(error))??;
        Ok(self.inbox.bytes())
    }

    /// A call that waits needs no such check, for the wait makes it.
    #[inline(always)]
    fn check_pulse(&mut self) -> Result<(), RingError> {
        if self.doorbell.peer_is_gone() { Err(self.fail(RingError::PeerGone)) } else { Ok(()) }
    }

    #[inline(always)]
    fn send_request(
        &mut self,
        ticket: Ticket,
        opcode: u32,
        bytes: &[u8],
        patience: &mut Patience,
    ) -> Result<(), RingError> {
        let envelope = Envelope { kind: Kind::Request, code: opcode, ticket: ticket.0 };
        match self.send_quickly(envelope, bytes) {
            Some(outcome) => Ok(outcome?),
            None => self.send_slowly(envelope, bytes, patience),
        }
    }

    /// Sends the message if it is known to fit in one record, as nearly all do.
    #[inline(always)]
    fn send_quickly(&mut self, envelope: Envelope, bytes: &[u8]) -> Option<Result<(), ShutOut>> {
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
        patience: &mut Patience,
    ) -> Result<(), RingError> {
        let mut limit = self.max_message;
        if patience.is_none() {
            limit = limit.min(self.writer.sure_room());
        }
        if bytes.len() > limit {
            return Err(RingError::TooLarge { len: bytes.len(), limit });
        }
        self.write(envelope, bytes, patience).map_err(|error| self.fail(error))
    }

    fn write(
        &mut self,
        envelope: Envelope,
        bytes: &[u8],
        patience: &mut Patience,
    ) -> Result<(), RingError> {
        // A caller that will not wait for the rest of a message does not begin it.
        let may_begin =
            !patience.is_none() || self.writer.has_room_for(ENVELOPE_LEN + bytes.len())?;
        let mut unsent = Unsent { envelope: Some(envelope), bytes };
        while !(may_begin && unsent.write(&mut self.writer, &self.doorbell)?) {
            self.wait_for_room(envelope, patience)?;
        }
        Ok(())
    }

    /// A server takes no requests while its replies lie unread, so this reads them meanwhile.
    fn wait_for_room(
        &mut self,
        sending: Envelope,
        patience: &mut Patience,
    ) -> Result<(), RingError> {
        while let Some(arrival) = self.next_arrival()? {
            if sending.kind == Kind::Request && arrival.0 == Ticket(sending.ticket) {
                return Err(Violation::Ticket.into());
            }
            self.keep(arrival)?;
        }
        Ok(patience.wait_for(&mut (&mut self.writer, &mut self.reader), &self.doorbell)?)
    }

    #[inline(always)]
    fn wait_for_verdict(
        &mut self,
        ticket: Ticket,
        patience: &mut Patience,
    ) -> Result<Result<(), Refusal>, RingError> {
        let mut records = 0;
        loop {
            // A server that writes without end must not outlast a timeout.
            if records == self.reader.most_records() || !self.reader.is_ready() {
                patience.wait_for(&mut self.reader, &self.doorbell)?;
                records = 0;
            }
            records += 1;
            match self.inbox.read(&mut self.reader, &self.doorbell)? {
                Some(reply) if reply.ticket == ticket.0 => return Ok(reply.verdict()?),
                Some(other) => self.put_aside(other)?,
                None => {}
            }
        }
    }

    #[inline(always)]
    fn wait_for_arrival(&mut self, patience: &mut Patience) -> Result<Arrival, RingError> {
        loop {
            if let Some(arrival) = self.next_arrival().map_err(|error| self.fail(error))? {
                return Ok(arrival);
            }
            patience.wait_for(&mut self.reader, &self.doorbell)?;
        }
    }

    /// Reads until an awaited reply is whole, or the ring is empty. It stops after a ring's worth
    /// of records, so that a server that writes without end cannot outlast a timeout.
    #[inline(always)]
    fn next_arrival(&mut self) -> Result<Option<Arrival>, RingError> {
        for _ in 0..self.reader.most_records() {
            if !self.reader.is_ready() {
                break;
            }
            if let Some(reply) = self.inbox.read(&mut self.reader, &self.doorbell)?
                && let Some(arrival) = self.check(reply)?
            {
                return Ok(Some(arrival));
            }
        }
        Ok(None)
    }

    /// Returns `None` for the reply to a call that has been given up.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn check(&mut self, reply: Received) -> Result<Option<Arrival>, Violation> {
        let verdict = reply.verdict()?;
        Ok(self.flights.answered(reply.ticket)?.map(|ticket| (ticket, verdict)))
    }

    #[cold]
    fn put_aside(&mut self, reply: Received) -> Result<(), RingError> {
        self.check(reply)?.map_or(Ok(()), |arrival| self.keep(arrival))
    }

    #[cold]
    fn abandon_call(&mut self, error: RingError) -> RingError {
        self.flights.abandon_call();
        self.fail(error)
    }

    #[cold]
    fn keep(&mut self, (ticket, verdict): Arrival) -> Result<(), RingError> {
        self.flights.land(ticket, verdict.map(|()| self.inbox.bytes()))
    }

    /// Closes the port if `error` leaves it in doubt, and from then on gives that as the reason.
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
