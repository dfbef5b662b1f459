//! The protocol's state machine.

use core::task::{Poll, Waker};
use core::{fmt, mem};

use super::frame::{HEADER_LEN, Header, Opcode};
use super::sps::{self, AnyEncode, Displayed, Encode, Raw, Status};
use super::{CallError, Ending, Frame, Limits, Reply, ReplyError, Setup, Violation};
use crate::collections::{Escaped, PendingTable};
use crate::platform::{Addr, Platform};
use crate::{Bytes, Text};

/// The kinds of Result, in its tag. LLVM up to 23 disconnects on any but the first.
const BYTES: u64 = 0;
const OUT_OF_BAND_ERROR: u64 = 1;

/// Replies pile up while the peer sends calls and reads nothing. It is disconnected at this many bytes.
const MAX_BACKLOG: usize = 1 << 30;

type Answer<P> = Result<Bytes<P>, CallError<P>>;

/// The claim to one call's result. Its sequence number is reused once the call is over.
#[derive(Debug)]
#[must_use = "the result is kept until it is polled or forgotten"]
pub struct Ticket(pub(super) Option<u32>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Executor,
    ControllerAwaitingSetup,
    Controller,
}

/// One side of a connection, without I/O, clocks or threads.
///
/// | To | Call |
/// |---|---|
/// | take input | [`handle_frame`](Self::handle_frame), and [`end`](Self::end) when there is no more |
/// | answer the peer's call | [`finish_call`](Self::finish_call), in any order |
/// | call the peer | [`begin_call`](Self::begin_call), then [`poll_result`](Self::poll_result) |
/// | give output | [`take_output`](Self::take_output), after any of the others |
///
/// At the end pending calls fail and later ones are refused. Calls that are running may still be
/// finished, since a peer that has closed its output may still read.
pub struct Connection<P: Platform> {
    platform: P,
    role: Role,
    limits: Limits,
    /// Whether the peer reads out-of-band errors and sends a Hangup.
    peer_is_explicit: bool,
    /// The calls that this side has made and not yet collected, by sequence number.
    pending: PendingTable<Option<Waker>, Answer<P>, P>,
    running: usize,
    output: Bytes<P>,
    ending: Option<Ending<P>>,
}

/// What a frame meant.
#[derive(Debug)]
#[must_use]
#[non_exhaustive]
pub enum Event<P: Platform> {
    /// The executor's first message, which decodes as a [`Setup`].
    Setup(Bytes<P>),
    /// The peer calls a function.
    Call(IncomingCall<P>),
    /// A result is ready to be polled. If its ticket left a waker, wake that.
    Answered(Option<Waker>),
    /// The connection has ended.
    Ended,
}

/// A call from the peer. It counts as running until it is [finished](Connection::finish_call).
#[derive(Debug)]
#[must_use]
pub struct IncomingCall<P: Platform>(Frame<P>);

impl<P: Platform> IncomingCall<P> {
    /// In an executor, the function's address. In a controller, the key of a handler.
    pub fn function(&self) -> Addr {
        Addr::new(self.0.header.tag)
    }

    /// The argument bytes.
    pub fn args(&self) -> &[u8] {
        &self.0.payload
    }
}

impl<P: Platform> Connection<P> {
    /// The executor's side. It speaks first, with [`send_setup`](Self::send_setup).
    pub fn executor(platform: &P, limits: Limits) -> Self {
        Self {
            platform: platform.clone(),
            role: Role::Executor,
            limits,
            peer_is_explicit: false,
            pending: PendingTable::new(platform),
            running: 0,
            output: Bytes::new(platform),
            ending: None,
        }
    }

    /// The controller's side. Its first event is the Setup.
    pub fn controller(platform: &P, limits: Limits) -> Self {
        Self { role: Role::ControllerAwaitingSetup, ..Self::executor(platform, limits) }
    }

    /// Queues the Setup that [`Services::setup`](super::Services::setup) made.
    pub fn send_setup(&mut self, setup: &impl Encode) {
        self.send(Header { opcode: Opcode::Setup, sequence: 0, tag: 0 }, setup);
    }

    /// Notes that the peer is *explicit*: it reads out-of-band errors and ends with a Hangup, as
    /// jitport and LLVM's development line do. No message says so, so a service must infer it.
    pub fn expect_explicit_peer(&mut self) {
        self.peer_is_explicit = true;
    }

    /// Takes the next frame from the peer.
    pub fn handle_frame(&mut self, frame: Frame<P>) -> Event<P> {
        if self.ending.is_some() {
            return Event::Ended;
        }
        self.interpret(frame).unwrap_or_else(|ending| {
            self.end(ending);
            Event::Ended
        })
    }

    fn interpret(&mut self, frame: Frame<P>) -> Result<Event<P>, Ending<P>> {
        match (frame.header.opcode, self.role) {
            (Opcode::Hangup, _) => Err(self.read_hangup(&frame.payload)),
            (Opcode::Setup, Role::ControllerAwaitingSetup) => {
                sps::decode::<Setup>(&frame.payload).map_err(|_| Violation::MissingSetup)?;
                self.role = Role::Controller;
                Ok(Event::Setup(frame.payload))
            }
            (_, Role::ControllerAwaitingSetup) => Err(Violation::MissingSetup.into()),
            (Opcode::Setup, _) => Err(Violation::UnexpectedSetup.into()),
            (Opcode::Result, _) => Ok(Event::Answered(self.store_result(frame)?)),
            (Opcode::Call, _) if self.running >= self.limits.max_calls => {
                Err(Violation::TooManyCalls { limit: self.limits.max_calls }.into())
            }
            (Opcode::Call, _) => {
                self.running += 1;
                Ok(Event::Call(IncomingCall(frame)))
            }
        }
    }

    fn read_hangup(&self, payload: &[u8]) -> Ending<P> {
        match sps::decode::<Status<Escaped>>(payload) {
            Ok(Status(Ok(()))) => Ending::Hangup,
            Ok(Status(Err(error))) => Ending::PeerError(Text::new(&self.platform, error)),
            Err(_) if payload.is_empty() && !self.peer_is_explicit => Ending::Hangup,
            Err(_) => Violation::MalformedHangup.into(),
        }
    }

    /// Keeps a result for its ticket, and returns the waker of whoever waits for it.
    fn store_result(&mut self, frame: Frame<P>) -> Result<Option<Waker>, Violation> {
        let (sequence, answer) = (frame.header.sequence, self.read_result(frame)?);
        let unexpected = Violation::UnexpectedResult(sequence);
        let id = u32::try_from(sequence).map_err(|_| unexpected)?;
        let Some(waker) = self.pending.match_reply(id).map_err(|_| unexpected)? else {
            return Ok(None);
        };
        let waker = waker.take();
        self.pending.set_reply(id, answer);
        Ok(waker)
    }

    fn read_result(&self, frame: Frame<P>) -> Result<Answer<P>, Violation> {
        match frame.header.tag {
            BYTES => Ok(Ok(frame.payload)),
            OUT_OF_BAND_ERROR => {
                let text = sps::decode(&frame.payload);
                let text = text.unwrap_or(Escaped(b"the peer's error cannot be decoded"));
                Ok(Err(CallError::OutOfBand(Text::new(&self.platform, text))))
            }
            kind => Err(Violation::UnknownResultKind(kind)),
        }
    }

    /// Queues the answer to `call`.
    ///
    /// A peer that cannot read out-of-band errors gets no bytes for a failure, which it fails to
    /// decode. Where it would take that for success, the connection ends instead.
    ///
    /// # Panics
    ///
    /// It may, if the call came from another connection.
    pub fn finish_call(&mut self, call: IncomingCall<P>, reply: &Reply<P>) {
        self.running -= 1;
        let header = |tag| Header { opcode: Opcode::Result, sequence: call.0.header.sequence, tag };
        let too_long;
        let reply = match reply {
            Ok(bytes) if self.is_too_long(bytes) => {
                let (len, limit) = (bytes.len(), self.limits.max_frame_size);
                let text =
                    format_args!("a result of {len} bytes is over the frame size limit of {limit}");
                too_long = Err(ReplyError::Other(Text::new(&self.platform, text)));
                &too_long
            }
            fits => fits,
        };
        match reply {
            Ok(bytes) => self.send(header(BYTES), &Raw(bytes)),
            Err(failure) if self.peer_is_explicit => {
                self.send(header(OUT_OF_BAND_ERROR), &Displayed(failure));
            }
            Err(ReplyError::OfVoidFunction(text)) => self.end(Ending::Failed(text.clone())),
            Err(_) => self.send(header(BYTES), &()),
        }
    }

    /// Queues a call of the peer's `function`.
    ///
    /// # Errors
    ///
    /// If the connection has ended, the arguments are too long, or there is no memory for them.
    pub fn begin_call(&mut self, function: Addr, args: &[u8]) -> Result<Ticket, CallError<P>> {
        if let Some(ending) = &self.ending {
            return Err(CallError::Ended(ending.clone()));
        }
        if self.is_too_long(args) {
            return Err(CallError::TooLong { len: args.len(), limit: self.limits.max_frame_size });
        }
        let id = self.pending.insert(None)?;
        let header = Header { opcode: Opcode::Call, sequence: id.into(), tag: function.get() };
        if let Err(error) = header.emit(&Raw(args), &mut self.output) {
            self.pending.remove(id);
            return Err(error.into());
        }
        Ok(Ticket(Some(id)))
    }

    /// The call's result, if it has come or never will. If not, `waker` is kept until then.
    ///
    /// # Panics
    ///
    /// If the ticket's result was already taken. A ticket of another connection may panic too.
    pub fn poll_result(
        &mut self,
        ticket: &mut Ticket,
        waker: Option<&Waker>,
    ) -> Poll<Result<Bytes<P>, CallError<P>>> {
        let id = ticket.0.expect("the ticket's result was already taken");
        if let (None, Some(stored)) = (&self.ending, self.pending.waiter(id)) {
            *stored = waker.cloned();
            return Poll::Pending;
        }
        ticket.0 = None;
        let ended = || Some(Err(CallError::Ended(self.ending.clone()?)));
        Poll::Ready(self.pending.remove(id).or_else(ended).expect("it is this connection's ticket"))
    }

    /// Drops the call's result, now or when it comes.
    pub fn forget(&mut self, ticket: Ticket) {
        ticket.0.into_iter().for_each(|id| self.pending.abandon(id));
    }

    /// Ends the connection, unless it has ended, and wakes everyone who waits for a result.
    pub fn end(&mut self, ending: Ending<P>) {
        if self.ending.is_some() {
            return;
        }
        let owed_hangup = self.role == Role::Executor && self.peer_is_explicit;
        let ending = match ending {
            Ending::Closed if owed_hangup => Violation::MissingHangup.into(),
            other => other,
        };
        let tell_peer = self.peer_is_explicit
            && matches!(ending, Ending::Violation(_) | Ending::Platform(_) | Ending::Failed(_));
        if tell_peer {
            self.queue_hangup(Err(&ending));
        }
        self.ending = Some(ending);
        self.pending.waiters().filter_map(Option::take).for_each(Waker::wake);
    }

    /// Ends the connection cleanly, unless it has ended, and queues a Hangup that says so.
    pub fn hang_up(&mut self) {
        if self.ending.is_none() {
            self.queue_hangup(Ok(()));
            self.end(Ending::Hangup);
        }
    }

    fn is_too_long(&self, payload: &[u8]) -> bool {
        payload.len() > self.limits.max_frame_size.saturating_sub(HEADER_LEN)
    }

    fn queue_hangup(&mut self, status: Result<(), &Ending<P>>) {
        // If there is no memory for it, the peer still sees the channel close.
        let header = Header { opcode: Opcode::Hangup, sequence: 0, tag: 0 };
        let _ = header.emit(&Status(status), &mut self.output);
    }

    fn send(&mut self, header: Header, payload: &dyn AnyEncode) {
        if self.output.len() > MAX_BACKLOG {
            self.end(Violation::NotReading { limit: MAX_BACKLOG }.into());
        } else if let Err(error) = header.emit(payload, &mut self.output) {
            self.end(error.into());
        }
    }

    /// Why the connection ended, if it has.
    pub fn ending(&self) -> Option<&Ending<P>> {
        self.ending.as_ref()
    }

    /// How many of the peer's calls have not been finished.
    pub fn running_calls(&self) -> usize {
        self.running
    }

    /// How many bytes wait to be written.
    pub fn output_len(&self) -> usize {
        self.output.len()
    }

    /// The whole frames that wait to be written. Write them before any that are taken later.
    pub fn take_output(&mut self) -> Bytes<P> {
        mem::replace(&mut self.output, Bytes::new(&self.platform))
    }
}

impl<P: Platform> fmt::Debug for Connection<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("running_calls", &self.running)
            .field("has_ended", &self.ending.is_some())
            .finish_non_exhaustive()
    }
}
