//! A client's tickets: its requests that are unanswered, or whose replies are not yet collected.
//!
//! This adds two things to a [`PendingTable`]. Kept replies are linked in a queue, so that they are
//! collected in the order in which they came. And `call` uses one ticket again and again, so that
//! it does not touch the table at all.

use crate::collections::{Bytes, PendingTable, UnexpectedReply};
use crate::platform::{Platform, PlatformError};
use crate::ports::ring::{Refusal, RingError, Violation};

/// Names a request until its reply is received. After that a new request may get the same ticket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub(super) u32);

impl Ticket {
    /// The name as a number.
    pub fn to_bits(self) -> u32 {
        self.0
    }
}

/// A copy of a reply that came while the client was waiting for something else.
pub(super) type Kept<P> = Result<Bytes<P>, Refusal>;

pub(super) struct PendingRequests<P: Platform> {
    /// Each kept reply is stored with the ticket of the next one in the queue.
    table: PendingTable<(), (Kept<P>, Option<Ticket>), P>,
    /// The oldest and the newest of the kept replies.
    queue: Option<(Ticket, Ticket)>,
    /// How many requests `receive` could wait for.
    awaited: usize,
    call_ticket: Option<Ticket>,
}

impl<P: Platform> PendingRequests<P> {
    pub(super) fn new(platform: &P) -> Self {
        Self { table: PendingTable::new(platform), queue: None, awaited: 0, call_ticket: None }
    }

    pub(super) fn platform(&self) -> &P {
        self.table.platform()
    }

    pub(super) fn any_awaited(&self) -> bool {
        self.awaited > 0
    }

    /// The ticket for a new request.
    #[inline]
    pub(super) fn insert(&mut self) -> Result<Ticket, PlatformError> {
        self.table.insert(()).map(Ticket).inspect(|_| self.awaited += 1)
    }

    /// Frees an awaited ticket: its request was not sent, or its reply goes straight to the caller.
    #[inline]
    pub(super) fn remove(&mut self, ticket: Ticket) {
        self.awaited -= 1;
        self.table.remove(ticket.0);
    }

    /// The ticket that every `call` uses, until one is abandoned.
    #[inline]
    pub(super) fn call_ticket(&mut self) -> Result<Ticket, PlatformError> {
        self.call_ticket.map_or_else(|| self.new_call_ticket(), Ok)
    }

    #[cold]
    fn new_call_ticket(&mut self) -> Result<Ticket, PlatformError> {
        Ok(*self.call_ticket.insert(Ticket(self.table.insert(())?)))
    }

    /// Leaves the reply to the call that was sent last for `receive`.
    pub(super) fn await_call(&mut self) {
        self.call_ticket = None;
        self.awaited += 1;
    }

    /// Gives up on the call that was sent last. Its ticket is free once the server has answered.
    #[cold]
    pub(super) fn abandon_call(&mut self) {
        if let Some(ticket) = self.call_ticket.take() {
            self.table.abandon(ticket.0);
        }
    }

    /// Checks the ticket on a reply. Returns it if it is awaited, and frees it if it is abandoned.
    #[inline]
    pub(super) fn match_reply(&mut self, ticket: u32) -> Result<Option<Ticket>, Violation> {
        match self.table.match_reply(ticket) {
            // A call that waits recognizes its own reply, so one that gets here was not asked for.
            Ok(_) if self.call_ticket == Some(Ticket(ticket)) => Err(Violation::Ticket),
            Ok(waiter) => Ok(waiter.map(|()| Ticket(ticket))),
            Err(UnexpectedReply) => Err(Violation::Ticket),
        }
    }

    /// Keeps a copy of the reply to an awaited ticket.
    pub(super) fn keep(
        &mut self,
        ticket: Ticket,
        reply: Result<&[u8], Refusal>,
    ) -> Result<(), RingError> {
        let reply = match reply {
            Ok(bytes) => Ok(Bytes::copy_of(self.table.platform(), bytes)?),
            Err(refusal) => Err(refusal),
        };
        self.awaited -= 1;
        self.table.set_reply(ticket.0, (reply, None));
        let (oldest, newest) = self.queue.unzip();
        if let Some((_, next)) = newest.and_then(|newest| self.table.reply(newest.0)) {
            *next = Some(ticket);
        }
        self.queue = Some((oldest.unwrap_or(ticket), ticket));
        Ok(())
    }

    /// Takes the reply that has been kept longest, and frees its ticket.
    #[inline]
    pub(super) fn take_kept(&mut self) -> Option<(Ticket, Kept<P>)> {
        let (oldest, newest) = self.queue?;
        let (reply, next) = self.table.remove(oldest.0)?;
        self.queue = next.map(|next| (next, newest));
        Some((oldest, reply))
    }
}
