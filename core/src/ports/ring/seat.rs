//! The server's end of one port.

use core::task::Waker;
use core::{hint, mem};

use super::layout::{Port, Region};
use super::message::{Inbox, Received};
use super::outbox::Outbox;
use super::reader::Reader;
use super::record::Kind;
use super::writer::Writer;
use super::{ClientId, Handler, Refusal, Request, RingError, Violation};
use crate::platform::{Doorbell, Platform};
use crate::ports::wait::Awaited;
use crate::ports::{Chain, Handled};

/// The most records that one client has read before another gets a turn.
pub(super) const TURN: u32 = 32;

/// This many one-way messages in a row are taken for a stream.
const STREAM: u32 = 64;

/// In pauses: a few microseconds.
const LONGEST_HEAD_START: u32 = 128;

/// A server's handlers, and what slipped past them.
pub(super) struct Dispatch<H> {
    pub(super) chain: Chain<H>,
    pub(super) unhandled: u64,
    pub(super) has_panicked: bool,
}

/// A request that a handler holds. This is dropped only if the handler panics.
struct InHandler<'a> {
    request: Request<'a>,
    has_panicked: &'a mut bool,
}

impl Drop for InHandler<'_> {
    #[inline]
    fn drop(&mut self) {
        *self.has_panicked = true;
        self.request.answer(Err(Refusal::Unanswered));
    }
}

pub(super) struct Seat<P: Platform, R: Region, D: Doorbell> {
    pub(super) client: ClientId,
    reader: Reader<R>,
    inbox: Inbox<P>,
    posts_in_a_row: u32,
    pub(super) outbox: Outbox<P, R, D>,
}

impl<P: Platform, R: Region, D: Doorbell> Seat<P, R, D> {
    pub(super) fn new(
        platform: &P,
        client: ClientId,
        port: Port<R>,
        doorbell: D,
        waker: Waker,
    ) -> Self {
        let writer = Writer::new(port.outgoing());
        Self {
            client,
            reader: Reader::new(port.incoming()),
            inbox: Inbox::new(platform, port.max_message()),
            posts_in_a_row: 0,
            outbox: Outbox::new(platform, writer, doorbell, waker, port.max_message()),
        }
    }

    /// Serves the client for one turn. Returns how many records it read, or why the port is over.
    ///
    /// A client that leaves its replies unread gets no more requests handled, so it cannot make
    /// them pile up.
    #[inline(always)]
    pub(super) fn serve(
        &mut self,
        dispatch: &mut Dispatch<impl Handler>,
    ) -> Result<u32, RingError> {
        if self.outbox.is_backed_up() {
            self.outbox.flush();
        }
        if self.outbox.deferrals.any_ended() {
            self.outbox.fail_dropped();
        }
        self.outbox.check()?;
        let mut records = 0;
        while records < TURN
            && !self.outbox.is_backed_up()
            && let Some((record, payload)) = self.reader.peek()?
        {
            records += 1;
            if self.is_streaming() {
                self.reader.read_ahead();
            }
            let whole = self.inbox.take(record, payload)?;
            self.reader.consume(record, &self.outbox.doorbell);
            if let Some(message) = whole {
                self.handle(message, dispatch)?;
            }
        }
        Ok(records)
    }

    /// Pauses if this side has caught up with a stream. Polling the lines that the client is about
    /// to write would cost it a cache miss for every message.
    #[inline]
    pub(super) fn give_head_start(&mut self) {
        if self.is_streaming() && !self.reader.is_ready() {
            // In proportion, so that a short burst does not hold up the request that follows it.
            (0..LONGEST_HEAD_START.min(self.posts_in_a_row / 8)).for_each(|_| hint::spin_loop());
        }
    }

    /// Turns the client away. What it has sent with success is still served.
    pub(super) fn begin_closing(&mut self) {
        self.reader.begin_closing(&self.outbox.doorbell);
    }

    /// Handles all that was sent with success, and drops the replies. Returns how the port ended.
    pub(super) fn drain(&mut self, dispatch: &mut Dispatch<impl Handler>) -> RingError {
        self.begin_closing();
        self.outbox.give_up(RingError::Closed);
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
    fn is_streaming(&self) -> bool {
        self.posts_in_a_row >= STREAM
    }

    #[inline(always)]
    fn handle(
        &mut self,
        Received { first, code: opcode, ticket }: Received,
        dispatch: &mut Dispatch<impl Handler>,
    ) -> Result<(), RingError> {
        let ticket = first.is(Kind::Request).then_some(ticket);
        if ticket.is_none() && !first.is(Kind::Post) {
            return Err(Violation::RecordKind.into());
        }
        self.posts_in_a_row =
            if ticket.is_none() { self.posts_in_a_row.saturating_add(1) } else { 0 };
        let (client, bytes) = (self.client, self.inbox.bytes());
        let mut held = InHandler {
            request: Request { client, opcode, bytes, ticket, answers: &mut self.outbox },
            has_panicked: &mut dispatch.has_panicked,
        };
        match dispatch.chain.offer(|handler| handler.handle(&mut held.request)) {
            Handled::Yes => held.request.reply(&[]),
            Handled::No => {
                dispatch.unhandled += 1;
                held.request.answer(Err(Refusal::Unhandled(opcode)));
            }
        }
        mem::forget(held);
        self.outbox.check()
    }
}

/// Whatever [`Seat::serve`] needs to get on.
impl<P: Platform, R: Region, D: Doorbell> Awaited for Seat<P, R, D> {
    #[inline(always)]
    fn glance(&mut self) -> bool {
        if self.outbox.is_backed_up() {
            return self.outbox.writer.is_ready();
        }
        let is_ready = self.reader.is_ready();
        if is_ready {
            // The reply's line travels while the request is being handled.
            self.outbox.writer.will_write();
        }
        is_ready
    }

    #[inline]
    fn is_ready(&mut self) -> bool {
        self.glance() || self.outbox.deferrals.any_ended()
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
