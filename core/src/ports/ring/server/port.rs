//! The server's end of one port: it reads requests, and runs the handlers on them.
//!
//! There is backpressure instead of waiting. A reply that does not fit the ring is queued in the
//! [`Outbox`], and no more of that client's requests are read until the queue is empty.

use core::task::Waker;
use core::{hint, mem};

use super::outbox::Outbox;
use super::{ClientId, Handler, Request};
use crate::platform::{Doorbell, Platform};
use crate::ports::ring::wait::Waitable;
use crate::ports::ring::wire::{Inbox, Kind, Port, Reader, Received, Region, Writer};
use crate::ports::ring::{Refusal, RingError, Violation};
use crate::ports::{Chain, Handled};

/// The most records that the server reads from one port before another gets a turn.
pub(crate) const RECORDS_PER_TURN: u32 = 32;

/// After this many posts in a row, the server expects the client to go on with a burst of them.
const BURST: u32 = 64;

/// In `spin_loop` hints, of which this many take a few microseconds.
const LONGEST_BACKOFF: u32 = 128;

/// A server's handlers, how many messages none of them knew, and whether one has ever panicked.
pub(super) struct Handlers<H> {
    pub(super) chain: Chain<H>,
    pub(super) unhandled: u64,
    pub(super) has_panicked: bool,
}

/// Fails the request if its handler panics. Only unwinding drops it: a normal return forgets it.
struct PanicGuard<'a> {
    request: Request<'a>,
    has_panicked: &'a mut bool,
}

impl Drop for PanicGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        *self.has_panicked = true;
        self.request.answer(Err(Refusal::Unanswered));
    }
}

pub(super) struct ServerPort<P: Platform, R: Region, D: Doorbell> {
    pub(super) client: ClientId,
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
            reader: Reader::new(port.incoming()),
            inbox: Inbox::new(platform, port.max_message()),
            posts_in_a_row: 0,
            outbox: Outbox::new(platform, writer, doorbell, waker, port.max_message()),
        }
    }

    /// Serves the client for one turn. Returns how many records it read, or why the port ended.
    #[cfg_attr(not(target_os = "none"), inline(always))]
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
        let mut records = 0;
        while records < RECORDS_PER_TURN
            && !self.outbox.has_backlog()
            && let Some((record, payload)) = self.reader.peek()?
        {
            records += 1;
            if self.is_in_burst() {
                self.reader.read_ahead();
            }
            let whole = self.inbox.take(record, payload)?;
            self.reader.consume(record, &self.outbox.doorbell);
            if let Some(message) = whole {
                self.handle(message, handlers)?;
            }
        }
        Ok(records)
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
        let (client, bytes) = (self.client, self.inbox.bytes());
        let mut guard = PanicGuard {
            request: Request { client, opcode, bytes, ticket, answers: &mut self.outbox },
            has_panicked: &mut handlers.has_panicked,
        };
        match handlers.chain.offer(|handler| handler.handle(&mut guard.request)) {
            // This does nothing if the handler has answered or deferred, or the message is a post.
            Handled::Yes => guard.request.reply(&[]),
            Handled::No => {
                handlers.unhandled += 1;
                guard.request.answer(Err(Refusal::Unhandled(opcode)));
            }
        }
        mem::forget(guard);
        self.outbox.check()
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
        if is_ready {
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
