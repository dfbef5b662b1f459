//! The server's end of one port: it reads requests, and runs the handlers on them.
//!
//! There is backpressure instead of waiting. A reply that does not fit the ring is queued in the
//! [`Outbox`], and no more of that client's requests are read until the queue is empty.

use core::task::Waker;
use core::{hint, mem};

use super::handler::Loaned;
use super::outbox::Outbox;
use super::{ClientId, Handler, Request};
use crate::platform::{Doorbell, Platform};
use crate::ports::ring::wait::Waitable;
use crate::ports::ring::wire::{
    HAS_SHORTCUTS, Inbox, Kind, Port, Reader, Received, Region, Short, Writer,
};
use crate::ports::ring::{Refusal, RingError, Violation};
use crate::ports::{Chain, Handled};

/// The most records that the server reads from one port before another gets a turn.
pub(crate) const RECORDS_PER_TURN: u32 = 32;

/// After this many posts in a row, the server expects the client to go on with a burst of them.
const BURST: u32 = if cfg!(loom) { 1 } else { 64 };

/// In `spin_loop` hints, of which this many take a few microseconds.
const LONGEST_BACKOFF: u32 = 128;

/// A server's handlers, how many messages none of them knew, and whether one has ever panicked.
pub(super) struct Handlers<H> {
    pub(super) chain: Chain<H>,
    pub(super) unhandled: u64,
    /// The length of the last loan that they were given, until the server next waits.
    pub(super) last_loan_len: usize,
    pub(super) has_panicked: bool,
}

impl<H: Handler> Handlers<H> {
    /// Offers `request` to each handler in turn, and answers it if they do not.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn handle(&mut self, request: Request<'_>) {
        let opcode = request.opcode;
        let mut guard = PanicGuard { request, has_panicked: &mut self.has_panicked };
        match self.chain.offer(|handler| handler.handle(&mut guard.request)) {
            // This does nothing if the handler has answered or deferred, or the message is a post.
            Handled::Yes => guard.request.reply(&[]),
            Handled::No => {
                self.unhandled += 1;
                guard.request.refuse(Refusal::Unhandled(opcode));
            }
        }
        mem::forget(guard);
    }
}

/// Fails the request if its handler panics. Only unwinding drops it: a normal return forgets it.
struct PanicGuard<'a, 'b> {
    request: Request<'a>,
    has_panicked: &'b mut bool,
}

impl Drop for PanicGuard<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        *self.has_panicked = true;
        self.request.refuse(Refusal::Unanswered);
    }
}

/// Returns the client's loans when it is dropped, even if a handler has panicked.
struct Borrowing<'a, P: Platform, R: Region, D: Doorbell>(&'a mut ServerPort<P, R, D>);

impl<P: Platform, R: Region, D: Doorbell> Drop for Borrowing<'_, P, R, D> {
    fn drop(&mut self) {
        self.0.reader.return_loans(&self.0.outbox.doorbell);
    }
}

pub(super) struct ServerPort<P: Platform, R: Region, D: Doorbell> {
    pub(super) client: ClientId,
    /// Whether it is on the table's list of ports that are awake, and the next slot there.
    pub(super) is_awake: bool,
    pub(super) next_awake: Option<u32>,
    reader: Reader<R>,
    inbox: Inbox<P>,
    posts_in_a_row: u32,
    pub(super) outbox: Outbox<P, R, D>,
}

impl<P: Platform, R: Region, D: Doorbell> ServerPort<P, R, D> {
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
            is_awake: false,
            next_awake: None,
            reader: Reader::new(port.incoming()),
            inbox: Inbox::new(platform, port.max_message()),
            posts_in_a_row: 0,
            outbox: Outbox::new(platform, writer, doorbell, waker, port.max_message()),
        }
    }

    /// Serves the client for one turn. Returns how many records it read, or why the port ended.
    #[cfg_attr(not(target_os = "none"), inline(never))]
    pub(super) fn serve(
        &mut self,
        handlers: &mut Handlers<impl Handler>,
    ) -> Result<u32, RingError> {
        if self.outbox.has_backlog() {
            self.outbox.flush();
        }
        if self.outbox.deferred.any_ended() {
            self.outbox.fail_dropped();
        }
        self.outbox.check()?;
        let mut records =
            if HAS_SHORTCUTS && self.is_in_burst() { self.serve_posts(handlers) } else { 0 };
        while records < RECORDS_PER_TURN
            && !self.outbox.has_backlog()
            && let Some((record, payload)) = self.reader.peek()?
        {
            records += 1;
            let whole = self.inbox.take(record, payload)?;
            self.reader.consume(record, &self.outbox.doorbell);
            if self.reader.is_in_line() {
                self.outbox.holds_line = true;
            }
            if let Some(message) = whole {
                self.handle(message, handlers)?;
            }
        }
        Ok(records)
    }

    /// Handles the posts that come next and are one record each, and returns how many. A post gets no
    /// reply, so this needs little of what [`serve`](Self::serve) does for a record.
    #[inline(never)]
    fn serve_posts(&mut self, handlers: &mut Handlers<impl Handler>) -> u32 {
        let mut records = 0;
        while records < RECORDS_PER_TURN
            && !self.outbox.has_backlog()
            && let Some((record, opcode)) = self.inbox.copy_post(&self.reader)
        {
            records += 1;
            self.reader.read_ahead();
            self.reader.consume_ring(record, &self.outbox.doorbell);
            self.offer_copy(opcode, None, None, handlers);
        }
        self.posts_in_a_row = self.posts_in_a_row.saturating_add(records);
        records
    }

    /// Whether the port is ready. If its client is making short calls and the next has come, this
    /// first handles that, with nothing else between finding the request and storing the reply.
    #[inline(always)]
    pub(super) fn answer_or_check(&mut self, handlers: &mut Handlers<impl Handler>) -> bool {
        if !self.reader.is_in_line() || self.outbox.has_backlog() {
            return self.quick_check();
        }
        if !self.reader.line_has_record() {
            return self.reader.ring_has_record() || self.reader.is_ending();
        }
        self.reader.prefetch_line_for_reply();
        if let Some(Short { code: opcode, ticket }) =
            self.inbox.copy_short(&self.reader, Kind::Request)
        {
            self.reader.consume_line();
            (self.posts_in_a_row, self.outbox.holds_line) = (0, true);
            self.offer_copy(
                opcode,
                Some(ticket),
                Some(self.outbox.writer.next_line_stamp()),
                handlers,
            );
        }
        true
    }

    /// Pauses if the server has caught up with a burst of posts. Polling the lines that the client is
    /// about to write would cost the client a cache miss for every message.
    #[inline]
    pub(super) fn back_off_if_caught_up(&mut self) {
        if self.is_in_burst() && !self.reader.is_ready() {
            // The pause grows with the burst, so that a short one does not delay the next request.
            (0..LONGEST_BACKOFF.min(self.posts_in_a_row / 8)).for_each(|_| hint::spin_loop());
        }
    }

    /// Makes the client's later sends fail. What it has sent with success is still served.
    pub(super) fn begin_closing(&mut self) {
        self.reader.begin_closing(&self.outbox.doorbell);
    }

    /// Handles all that was sent with success, and drops the replies. Returns how the port ended.
    pub(super) fn drain(&mut self, handlers: &mut Handlers<impl Handler>) -> RingError {
        self.begin_closing();
        self.outbox.stop_sending(RingError::Closed);
        loop {
            if let Err(why) = self.serve(handlers) {
                return why;
            }
        }
    }

    pub(super) fn client_has_closed(&self) -> bool {
        self.reader.writer_has_closed()
    }

    #[inline]
    fn is_in_burst(&self) -> bool {
        self.posts_in_a_row >= BURST
    }

    /// Offers the message that is in the inbox to the handlers, and answers it if they do not.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn handle(
        &mut self,
        Received { first, code: opcode, ticket }: Received,
        handlers: &mut Handlers<impl Handler>,
    ) -> Result<(), RingError> {
        let ticket = first.is(Kind::Request).then_some(ticket);
        if ticket.is_none() && !first.is(Kind::Post) {
            return Err(Violation::RecordKind.into());
        }
        self.posts_in_a_row =
            if ticket.is_none() { self.posts_in_a_row.saturating_add(1) } else { 0 };
        if first.is_loan() {
            self.handle_loan(opcode, ticket, handlers)?;
        } else {
            self.offer_copy(opcode, ticket, None, handlers);
        }
        self.outbox.check()
    }

    /// With a `line_stamp`, a short reply may go straight into the call line.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn offer_copy(
        &mut self,
        opcode: u32,
        ticket: Option<u32>,
        line_stamp: Option<u32>,
        handlers: &mut Handlers<impl Handler>,
    ) {
        let line = line_stamp.map(|stamp| self.reader.line_for_reply(stamp));
        let (client, bytes, answers) = (self.client, self.inbox.bytes(), &mut self.outbox);
        handlers.handle(Request { client, opcode, bytes, loaned: None, line, ticket, answers });
    }

    #[inline(never)]
    fn handle_loan(
        &mut self,
        opcode: u32,
        ticket: Option<u32>,
        handlers: &mut Handlers<impl Handler>,
    ) -> Result<(), RingError> {
        let Outbox { max_message, doorbell, .. } = &self.outbox;
        let loan = self.reader.borrow(self.inbox.bytes(), *max_message, doorbell)?;
        let port = Borrowing(self);
        let Self { client, reader, inbox, outbox: answers, .. } = &mut *port.0;
        let message = reader.view(loan);
        let loaned = Some(&Loaned::new(message, inbox.resize(message.len())?));
        handlers.handle(Request {
            client: *client,
            opcode,
            bytes: &[],
            loaned,
            line: None,
            ticket,
            answers,
        });
        // A spinning server does not see the answers that other threads have queued.
        handlers.last_loan_len = if answers.deferred.is_in_use() { 0 } else { message.len() };
        Ok(())
    }
}

/// A port is ready when [`ServerPort::serve`] can make progress. With queued replies that takes
/// room for them, and without any it takes a record to read. A dropped `Deferred` counts too.
impl<P: Platform, R: Region, D: Doorbell> Waitable for ServerPort<P, R, D> {
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn quick_check(&mut self) -> bool {
        if self.outbox.has_backlog() {
            return self.outbox.writer.is_ready();
        }
        let is_ready = self.reader.is_ready();
        if is_ready && HAS_SHORTCUTS && self.reader.ring_has_record() {
            // Fetch the reply's cache line while the request is being handled.
            self.outbox.writer.prefetch_next_line();
        }
        is_ready
    }

    #[inline]
    fn is_ready(&mut self) -> bool {
        self.quick_check() || self.outbox.deferred.any_ended()
    }

    fn set_asleep(&mut self, asleep: bool) {
        let needs_room = self.outbox.has_backlog();
        self.outbox.writer.set_asleep(asleep && needs_room);
        self.reader.set_asleep(asleep && !needs_room);
    }
}

impl<P: Platform, R: Region, D: Doorbell> Drop for ServerPort<P, R, D> {
    fn drop(&mut self) {
        self.reader.close(&self.outbox.doorbell);
        self.outbox.writer.close(&self.outbox.doorbell);
    }
}
