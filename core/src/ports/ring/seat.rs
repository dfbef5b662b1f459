//! The server's end of one port.

use super::layout::{Port, Region};
use super::message::{Envelope, Inbox};
use super::outbox::Outbox;
use super::reader::Reader;
use super::record::Kind;
use super::writer::Writer;
use super::{ClientId, Error, Handler, Refusal, Request, Violation};
use crate::platform::{Doorbell, Platform};
use crate::ports::wait::Awaited;
use crate::ports::{Chain, Handled};

/// The most records that one client has read before another gets a turn.
pub(super) const TURN: u32 = 32;

/// A server's handlers, and what slipped past them.
pub(super) struct Dispatch<H> {
    pub(super) chain: Chain<H>,
    pub(super) unhandled: u64,
}

pub(super) struct Seat<P: Platform, R: Region, D: Doorbell> {
    pub(super) client: ClientId,
    reader: Reader<R>,
    inbox: Inbox<P>,
    pub(super) outbox: Outbox<P, R, D>,
}

impl<P: Platform, R: Region, D: Doorbell> Seat<P, R, D> {
    pub(super) fn new(platform: &P, client: ClientId, port: Port<R>, doorbell: D) -> Self {
        let writer = Writer::new(port.outgoing());
        Self {
            client,
            reader: Reader::new(port.incoming()),
            inbox: Inbox::new(platform, port.max_message()),
            outbox: Outbox::new(platform, writer, doorbell, port.max_message()),
        }
    }

    /// Serves the client for one turn. Returns how many records it read, or why the port is over.
    ///
    /// A client that leaves its replies unread gets no more requests handled, so it cannot make
    /// them pile up.
    #[inline]
    pub(super) fn serve(&mut self, dispatch: &mut Dispatch<impl Handler>) -> Result<u32, Error> {
        if self.outbox.is_backed_up() {
            self.outbox.flush();
        }
        self.outbox.check()?;
        let mut records = 0;
        while records < TURN
            && !self.outbox.is_backed_up()
            && let Some(record) = self.reader.peek()?
        {
            records += 1;
            let whole = self.inbox.take(&mut self.reader, record, &self.outbox.doorbell)?;
            if let Some(envelope) = whole {
                self.handle(envelope, dispatch)?;
            }
        }
        Ok(records)
    }

    /// Turns the client away. What it has sent with success is still served.
    pub(super) fn begin_closing(&mut self) {
        self.reader.begin_closing(&self.outbox.doorbell);
    }

    /// Handles all that was sent with success, and drops the replies. Returns how the port ended.
    pub(super) fn drain(&mut self, dispatch: &mut Dispatch<impl Handler>) -> Error {
        self.begin_closing();
        self.outbox.give_up(Error::Closed);
        loop {
            if let Err(why) = self.serve(dispatch) {
                return why;
            }
        }
    }

    pub(super) fn client_has_closed(&self) -> bool {
        self.reader.writer_has_closed()
    }

    #[inline]
    fn handle(
        &mut self,
        Envelope { kind, code: opcode, ticket, .. }: Envelope,
        dispatch: &mut Dispatch<impl Handler>,
    ) -> Result<(), Error> {
        let ticket = match kind {
            Kind::Post => None,
            Kind::Request => Some(ticket),
            _ => return Err(Violation::RecordKind.into()),
        };
        let (client, bytes) = (self.client, self.inbox.bytes());
        let mut request = Request { client, opcode, bytes, ticket, answers: &mut self.outbox };
        match dispatch.chain.offer(|handler| handler.handle(&mut request)) {
            Handled::Yes => request.reply(&[]),
            Handled::No => {
                dispatch.unhandled += 1;
                request.answer(Err(Refusal::Unhandled(opcode)));
            }
        }
        self.outbox.check()
    }
}

/// Whatever [`Seat::serve`] needs to get on.
impl<P: Platform, R: Region, D: Doorbell> Awaited for Seat<P, R, D> {
    #[inline]
    fn is_ready(&mut self) -> bool {
        if self.outbox.is_backed_up() {
            self.outbox.writer.is_ready()
        } else {
            self.reader.is_ready()
        }
    }

    fn set_asleep(&mut self, asleep: bool) {
        let needs_room = self.outbox.is_backed_up();
        self.outbox.writer.set_asleep(asleep && needs_room);
        self.reader.set_asleep(asleep && !needs_room);
    }
}

impl<P: Platform, R: Region, D: Doorbell> Drop for Seat<P, R, D> {
    fn drop(&mut self) {
        self.reader.close(&self.outbox.doorbell);
        self.outbox.writer.close(&self.outbox.doorbell);
    }
}
