//! A client's requests that have not been answered, or whose replies have not been collected.

use core::mem;

use super::{Refusal, RingError, Violation};
use crate::collections::{Bytes, List};
use crate::platform::{Platform, PlatformError};

/// Names a request until its reply is received. After that a new request may get the same ticket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub(super) u32);

impl Ticket {
    /// The name as a number.
    pub fn to_bits(self) -> u32 {
        self.0
    }
}

/// A reply that had to be put aside.
pub(super) type Kept<P> = Result<Bytes<P>, Refusal>;

enum Flight<P: Platform> {
    Free {
        next: Option<Ticket>,
    },
    Awaited,
    /// Kept for the next call. That call knows its own reply, so any that is checked here is false.
    Reserved,
    /// Its caller has given up, so the reply is dropped.
    Abandoned,
    Landed {
        reply: Kept<P>,
        next: Option<Ticket>,
    },
}

/// A table by ticket. The free entries form a stack, and the landed ones a queue.
pub(super) struct Flights<P: Platform> {
    table: List<Flight<P>, P>,
    free: Option<Ticket>,
    /// The oldest and the newest.
    landed: Option<(Ticket, Ticket)>,
    awaited: usize,
    reserved: Option<Ticket>,
}

impl<P: Platform> Flights<P> {
    pub(super) fn new(platform: &P) -> Self {
        Self { table: List::new(platform), free: None, landed: None, awaited: 0, reserved: None }
    }

    pub(super) fn any_awaited(&self) -> bool {
        self.awaited > 0
    }

    /// A ticket that is now awaited.
    #[inline]
    pub(super) fn issue(&mut self) -> Result<Ticket, PlatformError> {
        let ticket = match self.free {
            Some(ticket) => ticket,
            None => self.grow()?,
        };
        if let Flight::Free { next } = self.replace(ticket, Flight::Awaited) {
            self.free = next;
        }
        self.awaited += 1;
        Ok(ticket)
    }

    /// Frees an awaited ticket: its request was not sent, or its reply goes straight to the caller.
    #[inline]
    pub(super) fn retire(&mut self, ticket: Ticket) {
        self.awaited -= 1;
        self.free(ticket);
    }

    /// The ticket for a call. One serves call after call, which spares them the table.
    #[inline]
    pub(super) fn reserved(&mut self) -> Result<Ticket, PlatformError> {
        self.reserved.map_or_else(|| self.reserve(), Ok)
    }

    /// Gives up on the call that was sent last. Its ticket is free once the server has answered.
    #[cold]
    pub(super) fn abandon_call(&mut self) {
        if let Some(ticket) = self.reserved.take() {
            self.replace(ticket, Flight::Abandoned);
        }
    }

    /// Checks the ticket on a reply. Returns it if it is awaited, and frees it if it is abandoned.
    #[inline]
    pub(super) fn answered(&mut self, ticket: u32) -> Result<Option<Ticket>, Violation> {
        match self.table.get(ticket as usize) {
            Some(Flight::Awaited) => Ok(Some(Ticket(ticket))),
            Some(Flight::Abandoned) => {
                self.free(Ticket(ticket));
                Ok(None)
            }
            _ => Err(Violation::Ticket),
        }
    }

    /// Keeps a copy of the reply to an awaited ticket.
    pub(super) fn land(
        &mut self,
        ticket: Ticket,
        reply: Result<&[u8], Refusal>,
    ) -> Result<(), RingError> {
        let reply = match reply {
            Ok(bytes) => Ok(Bytes::copy_of(self.table.platform(), bytes)?),
            Err(refusal) => Err(refusal),
        };
        self.awaited -= 1;
        self.replace(ticket, Flight::Landed { reply, next: None });
        let (oldest, newest) = self.landed.unzip();
        if let Some(newest) = newest
            && let Flight::Landed { next, .. } = &mut self.table[newest.0 as usize]
        {
            *next = Some(ticket);
        }
        self.landed = Some((oldest.unwrap_or(ticket), ticket));
        Ok(())
    }

    /// Takes the reply that has been kept longest, and frees its ticket.
    #[inline]
    pub(super) fn collect(&mut self) -> Option<(Ticket, Kept<P>)> {
        let (oldest, newest) = self.landed?;
        let Flight::Landed { reply, next } = self.free(oldest) else {
            unreachable!("the queue links only landed flights");
        };
        self.landed = next.map(|next| (next, newest));
        Some((oldest, reply))
    }

    #[cold]
    fn reserve(&mut self) -> Result<Ticket, PlatformError> {
        let ticket = self.issue()?;
        self.awaited -= 1;
        self.replace(ticket, Flight::Reserved);
        Ok(*self.reserved.insert(ticket))
    }

    #[cold]
    fn grow(&mut self) -> Result<Ticket, PlatformError> {
        let ticket = u32::try_from(self.table.len()).map_err(|_| PlatformError::TOO_LARGE)?;
        self.table.push(Flight::Free { next: None })?;
        Ok(Ticket(ticket))
    }

    #[inline]
    fn free(&mut self, ticket: Ticket) -> Flight<P> {
        let next = self.free.replace(ticket);
        self.replace(ticket, Flight::Free { next })
    }

    #[inline]
    fn replace(&mut self, ticket: Ticket, flight: Flight<P>) -> Flight<P> {
        mem::replace(&mut self.table[ticket.0 as usize], flight)
    }
}
