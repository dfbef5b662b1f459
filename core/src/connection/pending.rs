//! The calls that this side has made and not yet collected.

use core::mem;
use core::task::{Poll, Waker};

use super::{CallError, Violation};
use crate::Bytes;
use crate::collections::List;
use crate::platform::{Platform, PlatformError};

pub(super) type Answer<P> = Result<Bytes<P>, CallError<P>>;

/// The claim to one call's result. Its sequence number is reused once the call is over.
#[derive(Debug)]
#[must_use = "the result is kept until it is polled or forgotten"]
pub struct Ticket(Option<usize>);

impl Ticket {
    fn index(&self) -> usize {
        self.0.expect("the ticket's result was already taken")
    }

    pub(super) fn sequence(&self) -> u64 {
        self.index() as u64
    }
}

enum Slot<P: Platform> {
    Free {
        next: Option<usize>,
    },
    Waiting(Option<Waker>),
    Answered(Answer<P>),
    /// No one wants the result, but its number is in use until it comes.
    Forgotten,
}

/// A slot's index is its call's sequence number.
pub(super) struct PendingCalls<P: Platform> {
    slots: List<Slot<P>, P>,
    first_free: Option<usize>,
}

impl<P: Platform> PendingCalls<P> {
    pub(super) fn new(platform: &P) -> Self {
        Self { slots: List::new(platform), first_free: None }
    }

    pub(super) fn open(&mut self) -> Result<Ticket, PlatformError> {
        let Some(index) = self.first_free else {
            self.slots.push(Slot::Waiting(None))?;
            return Ok(Ticket(Some(self.slots.len() - 1)));
        };
        if let Slot::Free { next } = mem::replace(&mut self.slots[index], Slot::Waiting(None)) {
            self.first_free = next;
        }
        Ok(Ticket(Some(index)))
    }

    /// Stores the answer, and returns the waker of whoever waits for it.
    pub(super) fn answer(
        &mut self,
        sequence: u64,
        answer: Answer<P>,
    ) -> Result<Option<Waker>, Violation> {
        let index = usize::try_from(sequence).unwrap_or(usize::MAX);
        match self.slots.get_mut(index) {
            Some(Slot::Waiting(waker)) => {
                let waker = waker.take();
                self.slots[index] = Slot::Answered(answer);
                Ok(waker)
            }
            Some(Slot::Forgotten) => {
                self.free(index);
                Ok(None)
            }
            _ => Err(Violation::UnexpectedResult(sequence)),
        }
    }

    pub(super) fn poll(&mut self, ticket: &mut Ticket, waker: Option<&Waker>) -> Poll<Answer<P>> {
        if let Slot::Waiting(stored) = &mut self.slots[ticket.index()] {
            *stored = waker.cloned();
            return Poll::Pending;
        }
        match self.close(ticket) {
            Some(answer) => Poll::Ready(answer),
            None => panic!("the ticket is another connection's"),
        }
    }

    /// Frees the ticket's number at once, for a call that the peer will not answer again.
    pub(super) fn close(&mut self, ticket: &mut Ticket) -> Option<Answer<P>> {
        match self.free(ticket.0.take()?) {
            Slot::Answered(answer) => Some(answer),
            _ => None,
        }
    }

    pub(super) fn forget(&mut self, mut ticket: Ticket) {
        match ticket.0.map(|index| &mut self.slots[index]) {
            Some(slot @ Slot::Waiting(_)) => *slot = Slot::Forgotten,
            _ => drop(self.close(&mut ticket)),
        }
    }

    pub(super) fn wake_all(&mut self) {
        for slot in self.slots.iter_mut() {
            if let Slot::Waiting(waker) = slot
                && let Some(waker) = waker.take()
            {
                waker.wake();
            }
        }
    }

    fn free(&mut self, index: usize) -> Slot<P> {
        let next = self.first_free.replace(index);
        mem::replace(&mut self.slots[index], Slot::Free { next })
    }
}
