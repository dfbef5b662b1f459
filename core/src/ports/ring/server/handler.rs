//! The trait that a server's user implements, and the request that it is given.

use core::cell::Cell;
use core::fmt;

use super::{ClientId, Deferred};
use crate::ports::Handled;
use crate::ports::ring::wire::{HAS_SHORTCUTS, ReplyLine, SHORT_LEN};
use crate::ports::ring::{InPlace, Refusal, RingError, Room};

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
    fn reply(&mut self, ticket: u32, bytes: &[u8]);

    /// A reply has been stored in a [`ReplyLine`], of which a board has none.
    fn announce_reply(&mut self) {}

    fn refuse(&mut self, ticket: u32, refusal: Refusal);

    /// Calls `fill` at most once.
    fn reply_in_place(&mut self, ticket: u32, len: usize, fill: &mut dyn FnMut(&mut Room<'_>));

    /// Arranges for `request` to fail if it is dropped.
    fn defer(&mut self, request: &mut Deferred);
}

/// A message that is a loan, and is copied only if a handler asks for its bytes.
pub(super) struct Loaned<'a> {
    message: InPlace<'a>,
    /// As long as the message. It is taken to make the copy.
    buffer: Cell<Option<&'a mut [u8]>>,
    copy: Cell<&'a [u8]>,
}

impl<'a> Loaned<'a> {
    pub(super) fn new(message: InPlace<'a>, buffer: &'a mut [u8]) -> Self {
        Self { message, buffer: Cell::new(Some(buffer)), copy: Cell::new(&[]) }
    }

    #[cold]
    fn copy(&self) -> &'a [u8] {
        if let Some(buffer) = self.buffer.take() {
            self.message.read(0, buffer);
            self.copy.set(buffer);
        }
        self.copy.get()
    }
}

/// A request or a one-way message.
///
/// The first answer counts. Any other, and any answer to a one-way message, is ignored.
///
/// If the handler takes a request and neither answers nor defers it, the reply is empty.
pub struct Request<'a> {
    pub(super) client: ClientId,
    pub(super) opcode: u32,
    pub(super) bytes: &'a [u8],
    /// If this is set, it stands for `bytes`.
    pub(super) loaned: Option<&'a Loaned<'a>>,
    /// If this is set, it takes any short reply.
    pub(super) line: Option<ReplyLine<'a>>,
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

    /// Its bytes, copied out of the client's reach.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        match self.loaned {
            Some(loaned) if HAS_SHORTCUTS => loaned.copy(),
            _ => self.bytes,
        }
    }

    /// Its bytes where they lie. If the client wrote them in place, they are not copied at all.
    #[inline]
    pub fn in_place(&self) -> InPlace<'a> {
        self.loaned.map_or(InPlace::private(self.bytes), |loaned| loaned.message)
    }

    /// Answers with `bytes`. This never waits: what the ring cannot take is sent later.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn reply(&mut self, bytes: &[u8]) {
        let Some(ticket) = self.ticket.take() else { return };
        match self.line {
            Some(line) if HAS_SHORTCUTS && bytes.len() <= SHORT_LEN => {
                line.store(ticket, bytes);
                self.answers.announce_reply();
            }
            _ => self.answers.reply(ticket, bytes),
        }
    }

    /// Answers with `len` bytes that `fill` writes in place. This never waits: without room for a
    /// loan, they are written to a buffer and copied. If no answer is owed, or `len` is over the
    /// port's limit, `fill` is not called.
    pub fn reply_in_place(&mut self, len: usize, fill: impl FnOnce(&mut Room<'_>)) {
        // The ticket is taken afterwards, so that a panic in `fill` fails the request.
        if let Some(ticket) = self.ticket {
            self.answers.reply_in_place(ticket, len, &mut at_most_once(fill));
            self.ticket = None;
        }
    }

    /// Answers with [`Refusal::Failed`].
    pub fn fail(&mut self, code: u32) {
        self.refuse(Refusal::Failed(code));
    }

    /// Leaves the answer for later. Returns `None` if none is owed.
    #[must_use = "dropping it fails the request"]
    pub fn defer(&mut self) -> Option<Deferred> {
        let mut request = Deferred::new(self.client, self.ticket.take()?);
        self.answers.defer(&mut request);
        Some(request)
    }

    #[inline]
    pub(super) fn refuse(&mut self, refusal: Refusal) {
        if let Some(ticket) = self.ticket.take() {
            self.answers.refuse(ticket, refusal);
        }
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("client", &self.client)
            .field("opcode", &self.opcode)
            .field("len", &self.in_place().len())
            .finish_non_exhaustive()
    }
}

/// Lets `fill` pass through [`Answers`], where a `dyn FnOnce` would need a box.
pub(super) fn at_most_once(fill: impl FnOnce(&mut Room<'_>)) -> impl FnMut(&mut Room<'_>) {
    let mut fill = Some(fill);
    move |room| fill.take().into_iter().for_each(|fill| fill(room))
}
