//! A server's replies to one client.
//!
//! A reply goes straight into the ring if it fits. Otherwise the rest of it joins a backlog in the
//! server's own memory, which later turns flush. So sending never waits for the client.

use core::task::Waker;

use super::Deferred;
use super::deferred::DeferredRequests;
use super::handler::Answers;
use crate::collections::List;
use crate::platform::{Doorbell, Platform};
use crate::ports::ring::wire::{
    ENVELOPE_LEN, Envelope, Kind, LARGEST_IDLE_BUFFER, Region, Unsent, Writer,
};
use crate::ports::ring::{Refusal, RingError, Room};

/// What the ring could not take of a reply. Its bytes lie in [`Outbox::bytes`].
#[derive(Clone, Copy)]
struct Queued {
    envelope: Option<Envelope>,
    start: usize,
    end: usize,
}

#[derive(Clone, Copy)]
enum State {
    Open,
    /// The client reads no more, so replies are dropped.
    Discarding,
    /// A reply was lost, so the port must end.
    Failed(RingError),
}

pub(super) struct Outbox<P: Platform, R, D> {
    pub(super) writer: Writer<R>,
    pub(super) doorbell: D,
    pub(super) deferred: DeferredRequests<P>,
    /// Whether the call line is this side's to write.
    pub(super) holds_line: bool,
    backlog: List<Queued, P>,
    /// How many of `backlog` have been sent. They are removed when all have.
    sent: usize,
    bytes: List<u8, P>,
    state: State,
    pub(super) max_message: usize,
}

impl<P: Platform, R: Region, D: Doorbell> Outbox<P, R, D> {
    pub(super) fn new(
        platform: &P,
        writer: Writer<R>,
        doorbell: D,
        waker: Waker,
        max_message: usize,
    ) -> Self {
        let (backlog, bytes) = (List::new(platform), List::new(platform));
        let deferred = DeferredRequests::new(waker);
        Self {
            writer,
            doorbell,
            deferred,
            holds_line: false,
            backlog,
            sent: 0,
            bytes,
            state: State::Open,
            max_message,
        }
    }

    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    #[inline]
    pub(super) fn check(&self) -> Result<(), RingError> {
        if let State::Failed(error) = self.state { Err(error) } else { Ok(()) }
    }

    /// Sends as much of the backlog as the ring takes.
    #[inline(never)]
    pub(super) fn flush(&mut self) {
        while let Some(queued) = self.backlog.get_mut(self.sent) {
            let mut unsent =
                Unsent { envelope: queued.envelope, bytes: &self.bytes[queued.start..queued.end] };
            match unsent.write(&mut self.writer, &self.doorbell) {
                Ok(true) => self.sent += 1,
                Ok(false) => {
                    (queued.envelope, queued.start) =
                        (unsent.envelope, queued.end - unsent.bytes.len());
                    return;
                }
                Err(error) => self.stop_sending(error),
            }
        }
        self.clear();
    }

    /// Fails the requests whose [`Deferred`] has been dropped.
    #[inline(never)]
    pub(super) fn fail_dropped(&mut self) {
        for ticket in self.deferred.take_dropped(self.backlog.platform()) {
            self.refuse(ticket, Refusal::Unanswered);
        }
    }

    /// Drops the backlog, and every later reply. Unless `why` is that the client has closed,
    /// [`check`](Self::check) then fails, which ends the port.
    #[cold]
    pub(super) fn stop_sending(&mut self, why: RingError) {
        self.clear();
        if let State::Open = self.state {
            self.state =
                if why == RingError::Closed { State::Discarding } else { State::Failed(why) };
        }
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn send(&mut self, envelope: Envelope, bytes: &[u8]) {
        if !(self.holds_line
            && self.can_send_now()
            && self.writer.fits_in_line(ENVELOPE_LEN + bytes.len()))
        {
            return self.send_in_ring(envelope, bytes);
        }
        self.holds_line = false;
        let sent =
            self.writer.publish_in_line(envelope.kind, envelope.words(), bytes, &self.doorbell);
        if let Err(closed) = sent {
            self.stop_sending(closed.into());
        }
    }

    #[inline(never)]
    fn send_in_ring(&mut self, envelope: Envelope, bytes: &[u8]) {
        if !(self.can_send_now() && self.writer.fits(ENVELOPE_LEN + bytes.len())) {
            return self.send_slowly(envelope, bytes);
        }
        let sent =
            self.writer.publish(envelope.kind, envelope.words(), bytes, false, &self.doorbell);
        if let Err(closed) = sent {
            self.stop_sending(closed.into());
        }
    }

    #[inline]
    fn can_send_now(&self) -> bool {
        matches!(self.state, State::Open) && !self.has_backlog()
    }

    #[cold]
    fn send_slowly(&mut self, envelope: Envelope, bytes: &[u8]) {
        if !matches!(self.state, State::Open) {
            return;
        }
        let mut unsent = Unsent { envelope: Some(envelope), bytes };
        let is_sent = if self.has_backlog() {
            Ok(false)
        } else {
            unsent.write(&mut self.writer, &self.doorbell)
        };
        if let Err(error) =
            is_sent.and_then(|is_sent| if is_sent { Ok(()) } else { self.enqueue(unsent) })
        {
            self.stop_sending(error);
        }
    }

    #[cold]
    fn refuse_too_large(&mut self, ticket: u32) {
        self.refuse(ticket, Refusal::ReplyTooLarge { limit: self.max_message as u32 });
    }

    fn enqueue(&mut self, Unsent { envelope, bytes }: Unsent<'_>) -> Result<(), RingError> {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(bytes)?;
        Ok(self.backlog.push(Queued { envelope, start, end: self.bytes.len() })?)
    }

    fn clear(&mut self) {
        if self.bytes.len() > LARGEST_IDLE_BUFFER {
            self.bytes = List::new(self.bytes.platform());
        }
        self.bytes.truncate(0);
        self.backlog.truncate(0);
        self.sent = 0;
    }
}

impl<P: Platform, R: Region, D: Doorbell> Answers for Outbox<P, R, D> {
    #[inline]
    fn reply(&mut self, ticket: u32, bytes: &[u8]) {
        if bytes.len() > self.max_message {
            return self.refuse_too_large(ticket);
        }
        self.send(Envelope { kind: Kind::Reply, code: 0, ticket }, bytes);
    }

    #[cfg(not(target_os = "none"))]
    fn announce_reply(&mut self) {
        self.holds_line = false;
        if let Err(closed) = self.writer.announce_line_record(&self.doorbell) {
            self.stop_sending(closed.into());
        }
    }

    #[inline(never)]
    fn refuse(&mut self, ticket: u32, refusal: Refusal) {
        self.send(Envelope::refusing(ticket, refusal), &[]);
    }

    fn reply_in_place(&mut self, ticket: u32, len: usize, fill: &mut dyn FnMut(&mut Room<'_>)) {
        if len > self.max_message {
            self.refuse_too_large(ticket);
        } else if self.writer.can_lend(len)
            && let Some(loan) = self.writer.find_room(len)
        {
            self.writer.fill(loan, fill, &self.doorbell);
            self.writer.note_sent(loan);
            self.send(Envelope { kind: Kind::LoanedReply, code: 0, ticket }, &loan.emit());
        } else {
            match Room::fill_private(self.backlog.platform(), len, fill) {
                Ok(bytes) => self.reply(ticket, &bytes),
                Err(error) => self.stop_sending(error.into()),
            }
        }
    }

    fn defer(&mut self, request: &mut Deferred) {
        if let Err(error) = self.deferred.register(self.backlog.platform(), request) {
            self.stop_sending(error.into());
        }
    }
}
