//! A call, whose client waits for the reply. A short one and its reply take the call line.
//!
//! Only `send_call` is inlined, so that a length which is a constant makes its copy a few stores.

use super::{Client, Ticket};
use crate::platform::{Doorbell, Platform};
use crate::ports::ring::wait::{Deadline, Wait, Waitable};
use crate::ports::ring::wire::{ENVELOPE_LEN, Envelope, HAS_SHORTCUTS, Kind, Received, Region};
use crate::ports::ring::{Refusal, RingError};

impl<P: Platform, R: Region, D: Doorbell> Client<P, R, D> {
    /// Sends a request and waits for its reply. Other replies are kept for
    /// [`receive`](Self::receive).
    ///
    /// If the wait ends after the request was sent, it is still handled, and the reply is dropped.
    ///
    /// # Errors
    ///
    /// As for [`post`](Self::post) and [`receive`](Self::receive), and [`RingError::Refused`] if
    /// the server answers with an error.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn call(&mut self, opcode: u32, bytes: &[u8], wait: Wait) -> Result<&[u8], RingError> {
        let mut deadline = Deadline::new(wait);
        let ticket = self.pending.call_ticket()?;
        let envelope = Envelope { kind: Kind::Request, code: opcode, ticket: ticket.0 };
        self.send_call(envelope, bytes, &mut deadline)?;
        self.finish_call(ticket, &mut deadline)?;
        Ok(self.inbox.bytes())
    }

    /// Sends through the call line if the server has passed it back, and the request fits.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn send_call(
        &mut self,
        envelope: Envelope,
        bytes: &[u8],
        deadline: &mut Deadline,
    ) -> Result<(), RingError> {
        let Self { writer, reader, doorbell, .. } = self;
        if writer.fits_in_line(ENVELOPE_LEN + bytes.len())
            && writer.line_records() == reader.line_records()
            && bytes.len() <= self.max_message
        {
            return Ok(writer.publish_in_line(envelope.kind, envelope.words(), bytes, doorbell)?);
        }
        self.send_call_in_ring(envelope, bytes, deadline)
    }

    #[cfg_attr(not(target_os = "none"), inline(never))]
    fn send_call_in_ring(
        &mut self,
        envelope: Envelope,
        bytes: &[u8],
        deadline: &mut Deadline,
    ) -> Result<(), RingError> {
        self.send(envelope, bytes, deadline)
    }

    /// Waits until the reply to the call is in the inbox. Nearly always it is the next record, and
    /// is in the call line.
    #[cfg_attr(not(target_os = "none"), inline(never))]
    pub(super) fn finish_call(
        &mut self,
        ticket: Ticket,
        deadline: &mut Deadline,
    ) -> Result<(), RingError> {
        if HAS_SHORTCUTS && self.loan.is_none() && !self.reader.is_ready() {
            let waited = deadline.wait_for(&mut self.reader, &self.doorbell);
            waited.map_err(|error| self.abandon_call(error.into()))?;
            if self.reader.line_has_record()
                && self
                    .inbox
                    .copy_short(&self.reader, Kind::Reply)
                    .is_some_and(|it| it.ticket == ticket.0)
            {
                self.reader.consume_line();
                return Ok(());
            }
        }
        self.finish_call_slowly(ticket, deadline)
    }

    #[cfg_attr(not(target_os = "none"), inline(never))]
    fn finish_call_slowly(
        &mut self,
        ticket: Ticket,
        deadline: &mut Deadline,
    ) -> Result<(), RingError> {
        // The outer error means that no reply came, and the inner one that the server refused.
        Ok(self.wait_for_reply(ticket, deadline).map_err(|error| self.abandon_call(error))??)
    }

    /// Waits until the reply to `ticket` is in the inbox, and keeps any others that come first.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn wait_for_reply(
        &mut self,
        ticket: Ticket,
        deadline: &mut Deadline,
    ) -> Result<Result<(), Refusal>, RingError> {
        let mut records = 0;
        loop {
            // Check the deadline after each ring's worth of records, in case the server never stops.
            if records == self.reader.max_records() || !self.reader.is_ready() {
                deadline.wait_for(&mut self.reader, &self.doorbell)?;
                records = 0;
            }
            records += 1;
            match self.read()? {
                Some(reply) if reply.ticket == ticket.0 => return Ok(reply.status()?),
                Some(other) => self.keep_other(other)?,
                None => {}
            }
        }
    }

    #[cold]
    fn keep_other(&mut self, reply: Received) -> Result<(), RingError> {
        self.validate(reply)?.map_or(Ok(()), |arrival| self.keep(arrival))
    }

    #[cold]
    fn abandon_call(&mut self, error: RingError) -> RingError {
        self.pending.abandon_call();
        self.fail(error)
    }
}
