//! The trait that a server's user implements, and the request that it is given.

use core::fmt;

use super::{ClientId, Deferred};
use crate::ports::Handled;
use crate::ports::ring::{Refusal, RingError};

/// Serves some opcodes. Any `FnMut(&mut Request) -> Handled` is one.
///
/// Handlers run on the server's thread, so one that cannot answer soon should
/// [`defer`](Request::defer). A handler's panic unwinds through the call that serves, and its request
/// fails with [`Refusal::Unanswered`].
pub trait Handler {
    /// Deals with `request`, if its opcode is one of this handler's.
    ///
    /// A request that is handled, but neither answered nor deferred, gets an empty reply.
    fn handle(&mut self, request: &mut Request<'_>) -> Handled;

    /// A client has come. None of its messages has been handled yet.
    fn attached(&mut self, _client: ClientId) {}

    /// A client has gone, after the last of its messages was handled. `why` is
    /// [`RingError::Closed`] if all went well.
    fn detached(&mut self, _client: ClientId, _why: RingError) {}
}

impl<F: FnMut(&mut Request<'_>) -> Handled> Handler for F {
    fn handle(&mut self, request: &mut Request<'_>) -> Handled {
        self(request)
    }
}

/// A port's `Outbox`, as a trait object, so that [`Request`] needs no type parameters.
pub(super) trait Answers {
    fn answer(&mut self, ticket: u32, outcome: Result<&[u8], Refusal>);

    /// Arranges for `request` to fail if it is dropped.
    fn defer(&mut self, request: &mut Deferred);
}

/// A request or a one-way message, copied out of the client's reach.
///
/// The first answer counts. Any other, and any answer to a one-way message, is ignored.
pub struct Request<'a> {
    pub(super) client: ClientId,
    pub(super) opcode: u32,
    pub(super) bytes: &'a [u8],
    /// `None` for a one-way message, and once the request has been answered or deferred.
    pub(super) ticket: Option<u32>,
    pub(super) answers: &'a mut dyn Answers,
}

impl<'a> Request<'a> {
    /// Who sent it.
    #[inline]
    pub fn client(&self) -> ClientId {
        self.client
    }

    /// What it asks for.
    #[inline]
    pub fn opcode(&self) -> u32 {
        self.opcode
    }

    /// Its bytes.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Answers with `bytes`. This never waits: what the ring cannot take is sent later.
    #[inline]
    pub fn reply(&mut self, bytes: &[u8]) {
        self.answer(Ok(bytes));
    }

    /// Answers with [`Refusal::Failed`].
    pub fn fail(&mut self, code: u32) {
        self.answer(Err(Refusal::Failed(code)));
    }

    /// Leaves the answer for later. Returns `None` if none is owed.
    #[must_use = "dropping it fails the request"]
    pub fn defer(&mut self) -> Option<Deferred> {
        let mut request = Deferred::new(self.client, self.ticket.take()?);
        self.answers.defer(&mut request);
        Some(request)
    }

    #[inline]
    pub(super) fn answer(&mut self, outcome: Result<&[u8], Refusal>) {
        if let Some(ticket) = self.ticket.take() {
            self.answers.answer(ticket, outcome);
        }
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("client", &self.client)
            .field("opcode", &self.opcode)
            .field("len", &self.bytes.len())
            .finish_non_exhaustive()
    }
}
