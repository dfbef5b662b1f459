//! The requests that have been sent to a peer and whose replies have not been collected.
//!
//! This is a slot table with a free list: a request's id is the index of its slot, so a reply is
//! matched without a search, and ids are reused. A slot is freed only after the peer has answered,
//! even if the caller has given up. A late reply therefore cannot be taken for another request's.

use core::mem;

use super::List;
use crate::platform::{Platform, PlatformError};

enum Slot<W, R> {
    Free {
        next: Option<u32>,
    },
    Waiting(W),
    Answered(R),
    /// The caller has given up, so the reply will be dropped.
    Abandoned,
}

/// The peer has answered a request that is not waiting for an answer.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct UnexpectedReply;

/// Holds a waiter `W` for each request until its reply comes, and then the reply `R`.
///
/// Only [`match_reply`](Self::match_reply) takes an id from the peer. The other methods take one
/// that [`insert`](Self::insert) has returned and that has not been freed since.
pub(crate) struct PendingTable<W, R, P: Platform> {
    slots: List<Slot<W, R>, P>,
    first_free: Option<u32>,
}

impl<W, R, P: Platform> PendingTable<W, R, P> {
    pub(crate) fn new(platform: &P) -> Self {
        Self { slots: List::new(platform), first_free: None }
    }

    pub(crate) fn platform(&self) -> &P {
        self.slots.platform()
    }

    /// Adds a request, and returns its id.
    #[inline]
    pub(crate) fn insert(&mut self, waiter: W) -> Result<u32, PlatformError> {
        let id = match self.first_free {
            Some(id) => id,
            None => self.grow()?,
        };
        if let Slot::Free { next } = self.replace(id, Slot::Waiting(waiter)) {
            self.first_free = next;
        }
        Ok(id)
    }

    /// The waiter for a reply that has come. If the request was abandoned, this frees its id and
    /// returns `None`.
    #[inline]
    pub(crate) fn match_reply(&mut self, id: u32) -> Result<Option<&mut W>, UnexpectedReply> {
        if let Some(Slot::Abandoned) = self.slots.get(id as usize) {
            self.remove(id);
            return Ok(None);
        }
        self.waiter(id).ok_or(UnexpectedReply).map(Some)
    }

    /// The request's waiter, unless it has been answered.
    #[inline]
    pub(crate) fn waiter(&mut self, id: u32) -> Option<&mut W> {
        if let Slot::Waiting(waiter) = self.slots.get_mut(id as usize)? {
            Some(waiter)
        } else {
            None
        }
    }

    /// Keeps `reply` in place of the request's waiter.
    pub(crate) fn set_reply(&mut self, id: u32, reply: R) {
        self.replace(id, Slot::Answered(reply));
    }

    /// The reply that is kept for the request, if there is one.
    pub(crate) fn reply(&mut self, id: u32) -> Option<&mut R> {
        if let Slot::Answered(reply) = &mut self.slots[id as usize] { Some(reply) } else { None }
    }

    /// Frees the id of a request that the peer will not answer again. Returns any kept reply.
    #[inline]
    pub(crate) fn remove(&mut self, id: u32) -> Option<R> {
        let free = Slot::Free { next: self.first_free.replace(id) };
        if let Slot::Answered(reply) = self.replace(id, free) { Some(reply) } else { None }
    }

    /// Drops the request's reply and frees its id, now or when the reply comes.
    pub(crate) fn abandon(&mut self, id: u32) {
        if let Slot::Answered(_) = self.replace(id, Slot::Abandoned) {
            self.remove(id);
        }
    }

    /// The waiters of all the requests that have not been answered.
    pub(crate) fn waiters(&mut self) -> impl Iterator<Item = &mut W> {
        self.slots
            .iter_mut()
            .filter_map(|it| if let Slot::Waiting(it) = it { Some(it) } else { None })
    }

    #[cold]
    fn grow(&mut self) -> Result<u32, PlatformError> {
        let id = u32::try_from(self.slots.len()).map_err(|_| PlatformError::TOO_LARGE)?;
        self.slots.push(Slot::Free { next: None })?;
        Ok(id)
    }

    #[inline]
    fn replace(&mut self, id: u32, slot: Slot<W, R>) -> Slot<W, R> {
        mem::replace(&mut self.slots[id as usize], slot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::fake::Fake;

    #[test]
    fn an_id_is_reused_only_after_its_reply_has_come() {
        let mut table = PendingTable::new(&Fake::with_page_size(4096));
        let [abandoned, answered] = ['a', 'b'].map(|waiter| table.insert(waiter).unwrap());
        table.abandon(abandoned);
        assert_eq!(table.match_reply(answered), Ok(Some(&mut 'b')));
        table.set_reply(answered, "reply");
        assert_eq!(table.insert('c'), Ok(2));
        assert!(table.waiters().eq([&mut 'c']));

        assert_eq!(table.match_reply(abandoned), Ok(None));
        for id in [abandoned, answered, 3, u32::MAX] {
            assert_eq!(table.match_reply(id), Err(UnexpectedReply));
        }
        assert_eq!(table.insert('d'), Ok(abandoned));
        table.abandon(answered);
        assert_eq!(table.insert('e'), Ok(answered));
    }
}
