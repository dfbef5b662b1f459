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
            self.answer(ticket, Err(Refusal::Unanswered));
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
        if !matches!(self.state, State::Open) {
            return;
        }
        let (len, is_next) = (ENVELOPE_LEN + bytes.len(), !self.has_backlog());
        let Self { writer, doorbell, holds_line, .. } = self;
        let outcome = if is_next && *holds_line && writer.fits_in_line(len) {
            *holds_line = false;
            writer.publish_in_line(envelope.kind, envelope.words(), bytes, doorbell)
        } else if is_next && writer.fits(len) {
            writer.publish(envelope.kind, envelope.words(), bytes, false, doorbell)
        } else {
            return self.send_slowly(envelope, bytes);
        };
        if let Err(closed) = outcome {
            self.stop_sending(closed.into());
        }
    }

    #[cold]
    fn send_slowly(&mut self, envelope: Envelope, bytes: &[u8]) {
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
    fn answer(&mut self, ticket: u32, outcome: Result<&[u8], Refusal>) {
        let (envelope, bytes) = match outcome {
            Ok(bytes) if bytes.len() <= self.max_message => {
                (Envelope { kind: Kind::Reply, code: 0, ticket }, bytes)
            }
            Ok(_) => {
                let refusal = Refusal::ReplyTooLarge { limit: self.max_message as u32 };
                (Envelope::refusing(ticket, refusal), &[][..])
            }
            Err(refusal) => (Envelope::refusing(ticket, refusal), &[][..]),
        };
        self.send(envelope, bytes);
    }

    fn answer_in_place(&mut self, ticket: u32, len: usize, fill: &mut dyn FnMut(&mut Room<'_>)) {
        if len > self.max_message {
            self.answer(ticket, Err(Refusal::ReplyTooLarge { limit: self.max_message as u32 }));
        } else if self.writer.can_lend(len)
            && let Some(loan) = self.writer.find_room(len)
        {
            self.writer.fill(loan, fill, &self.doorbell);
            self.writer.note_sent(loan);
            self.send(Envelope { kind: Kind::LoanedReply, code: 0, ticket }, &loan.emit());
        } else {
            match Room::fill_private(self.backlog.platform(), len, fill) {
                Ok(bytes) => self.answer(ticket, Ok(&bytes)),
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
