//! A server's replies to one client. Sending never waits for that client.

use core::task::Waker;

use super::deferred::Deferrals;
use super::handler::Answers;
use super::layout::Region;
use super::message::{ENVELOPE_LEN, Envelope, LARGEST_IDLE_BUFFER, Unsent};
use super::record::Kind;
use super::writer::Writer;
use super::{Deferred, Refusal, RingError};
use crate::collections::List;
use crate::platform::{Doorbell, Platform};

/// What the ring could not take of a reply. Its bytes lie in [`Outbox::bytes`].
#[derive(Clone, Copy)]
struct Held {
    envelope: Option<Envelope>,
    start: usize,
    end: usize,
}

#[derive(Clone, Copy)]
enum State {
    Open,
    /// The client reads no more, so replies are dropped.
    Unheard,
    /// A reply was lost, so the port must end.
    Failed(RingError),
}

pub(super) struct Outbox<P: Platform, R, D> {
    pub(super) writer: Writer<R>,
    pub(super) doorbell: D,
    pub(super) deferrals: Deferrals<P>,
    held: List<Held, P>,
    /// How many of `held` have been sent since.
    sent: usize,
    bytes: List<u8, P>,
    state: State,
    max_message: usize,
}

impl<P: Platform, R: Region, D: Doorbell> Outbox<P, R, D> {
    pub(super) fn new(
        platform: &P,
        writer: Writer<R>,
        doorbell: D,
        waker: Waker,
        max_message: usize,
    ) -> Self {
        let (held, bytes) = (List::new(platform), List::new(platform));
        let deferrals = Deferrals::new(waker);
        Self { writer, doorbell, deferrals, held, sent: 0, bytes, state: State::Open, max_message }
    }

    #[inline]
    pub(super) fn is_backed_up(&self) -> bool {
        !self.held.is_empty()
    }

    #[inline]
    pub(super) fn check(&self) -> Result<(), RingError> {
        if let State::Failed(error) = self.state { Err(error) } else { Ok(()) }
    }

    /// Sends as much of what is held as the ring takes.
    #[inline(never)]
    pub(super) fn flush(&mut self) {
        while let Some(held) = self.held.get_mut(self.sent) {
            let mut unsent =
                Unsent { envelope: held.envelope, bytes: &self.bytes[held.start..held.end] };
            match unsent.write(&mut self.writer, &self.doorbell) {
                Ok(true) => self.sent += 1,
                Ok(false) => {
                    (held.envelope, held.start) = (unsent.envelope, held.end - unsent.bytes.len());
                    return;
                }
                Err(error) => self.give_up(error),
            }
        }
        self.clear();
    }

    /// Fails the requests whose [`Deferred`] has been dropped.
    #[inline(never)]
    pub(super) fn fail_dropped(&mut self) {
        for ticket in self.deferrals.take_dropped(self.held.platform()) {
            self.answer(ticket, Err(Refusal::Unanswered));
        }
    }

    /// Drops what is held, and every later reply.
    #[cold]
    pub(super) fn give_up(&mut self, why: RingError) {
        self.clear();
        if let State::Open = self.state {
            self.state = if why == RingError::Closed { State::Unheard } else { State::Failed(why) };
        }
    }

    #[inline(always)]
    fn send(&mut self, envelope: Envelope, bytes: &[u8]) {
        if !matches!(self.state, State::Open) {
            return;
        }
        if self.is_backed_up() || !self.writer.fits(ENVELOPE_LEN + bytes.len()) {
            return self.send_slowly(envelope, bytes);
        }
        let Self { writer, doorbell, .. } = self;
        if let Err(shut_out) =
            writer.publish(envelope.kind, envelope.words(), bytes, false, doorbell)
        {
            self.give_up(shut_out.into());
        }
    }

    #[cold]
    fn send_slowly(&mut self, envelope: Envelope, bytes: &[u8]) {
        let mut unsent = Unsent { envelope: Some(envelope), bytes };
        let is_sent = if self.is_backed_up() {
            Ok(false)
        } else {
            unsent.write(&mut self.writer, &self.doorbell)
        };
        if let Err(error) =
            is_sent.and_then(|is_sent| if is_sent { Ok(()) } else { self.hold(unsent) })
        {
            self.give_up(error);
        }
    }

    fn hold(&mut self, Unsent { envelope, bytes }: Unsent<'_>) -> Result<(), RingError> {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(bytes)?;
        Ok(self.held.push(Held { envelope, start, end: self.bytes.len() })?)
    }

    fn clear(&mut self) {
        if self.bytes.len() > LARGEST_IDLE_BUFFER {
            self.bytes = List::new(self.bytes.platform());
        }
        self.bytes.truncate(0);
        self.held.truncate(0);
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
            Err(refusal) => {
                // One byte tells this from a handler's own failure.
                let len = usize::from(matches!(refusal, Refusal::Unanswered)).min(self.max_message);
                (Envelope::refusing(ticket, refusal), &[0][..len])
            }
        };
        self.send(envelope, bytes);
    }

    fn defer(&mut self, request: &mut Deferred) {
        if let Err(error) = self.deferrals.link(self.held.platform(), request) {
            self.give_up(error.into());
        }
    }
}
