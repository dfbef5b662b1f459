//! A client of a server in this or another process.

use std::io::{self, ErrorKind};
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use jitport_core::internal;
use jitport_core::ports::{Wait, ring};

use super::{InPlace, Refusal, Reply, RingError, Room, Ticket};
use crate::Os;
use crate::deadline::Deadline;
use crate::ring::server::Status;
use crate::ring::wire::doorbell::FutexDoorbell;
use crate::ring::wire::fork::{Origin, OwnDescriptor};
use crate::ring::wire::handshake::{self, Endpoint};
use crate::ring::wire::interrupt::Interrupt;
use crate::ring::wire::memory::Memory;
use crate::ring::wire::peer::Peer;

/// How long [`Client::connect`] waits for a place in the backlog and for the offer, together.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

type CoreClient = ring::Client<Os, Memory, FutexDoorbell>;

/// One port of a [`Server`](super::Server). Give each thread that calls its own.
///
/// The server handles messages in the order in which they were sent. A send that fails is never
/// handled, and one that succeeds is handled once, even if the client is then dropped or killed,
/// or the server is stopped. A [`call`](Self::call) can also fail after its send has succeeded.
///
/// In the child of a `fork`, every method fails with [`RingError::Inherited`], and dropping it
/// leaves the parent's port alone.
#[derive(Debug)]
pub struct Client {
    inner: CoreClient,
    origin: Origin,
    peer: Peer,
}

impl Client {
    /// Attaches to the server that listens at `address`, if this user or root runs it.
    ///
    /// It waits for up to 10 seconds. For any other server or timeout, connect a socket and use
    /// [`over`](Self::over).
    ///
    /// # Errors
    ///
    /// If no one listens there, another user does, or as for [`over`](Self::over).
    pub fn connect(address: &SocketAddr) -> io::Result<Self> {
        let deadline = Deadline::after(CONNECT_TIMEOUT);
        let (peer, server) = handshake::connect(address, deadline)?;
        // Anyone can take a name in the abstract namespace.
        if !server.is_same_user() && server.uid != 0 {
            let why = format!("the ring server belongs to another user (uid {})", server.uid);
            return Err(io::Error::new(ErrorKind::PermissionDenied, why));
        }
        Ok(Self::new(Endpoint::accept_by(peer, deadline)?, None))
    }

    /// Attaches to the server at the other end of `socket`, which may have been inherited.
    ///
    /// This waits until the server offers a port, or for the socket's read timeout.
    ///
    /// # Errors
    ///
    /// | [`ErrorKind`] | The server |
    /// |---|---|
    /// | `ConnectionAborted` | has stopped |
    /// | `QuotaExceeded` | is at its limit of clients |
    /// | `PermissionDenied` | does not admit this process |
    /// | `ConnectionRefused` | is out of memory or descriptors |
    /// | `UnexpectedEof` | closed the socket first |
    /// | `InvalidData` | offered anything but a sealed port of this version |
    /// | `TimedOut` | offered nothing before the socket's read timeout |
    pub fn over(socket: UnixStream) -> io::Result<Self> {
        Ok(Self::new(Endpoint::accept(socket)?, None))
    }

    /// Takes the port that `server` has offered already.
    pub(super) fn of_local_server(socket: OwnDescriptor, server: &Arc<Status>) -> io::Result<Self> {
        let end = Endpoint::accept_by(Peer::new(socket)?, Deadline::after(Duration::ZERO))?;
        Ok(Self::new(end, Some(Arc::clone(server))))
    }

    fn new(Endpoint { port, peer, own_futex, .. }: Endpoint, server: Option<Arc<Status>>) -> Self {
        let doorbell = FutexDoorbell::new(own_futex, peer.clone(), server);
        Self { inner: ring::Client::new(&Os, port, doorbell), origin: Origin::here(), peer }
    }

    /// Sends a request and waits for its reply. Other replies are kept for
    /// [`receive`](Self::receive).
    ///
    /// If the wait ends after the request was sent, it is still handled, and the reply is dropped.
    /// With [`Wait::Never`] that is the usual outcome: use [`request`](Self::request) instead.
    ///
    /// # Errors
    ///
    /// As for [`post`](Self::post) and [`receive`](Self::receive), and [`RingError::Refused`] if
    /// the server answers with an error.
    #[inline(always)]
    pub fn call(&mut self, opcode: u32, bytes: &[u8], wait: Wait) -> Result<&[u8], RingError> {
        self.origin.check()?;
        self.inner.call(opcode, bytes, wait).map_err(|error| explain(error, &self.peer, wait))
    }

    /// Sends a message that gets no reply.
    ///
    /// # Errors
    ///
    /// If the message is too long, the ring stays full for the whole wait, or the port has ended.
    /// The message is then never handled.
    #[inline(always)]
    pub fn post(&mut self, opcode: u32, bytes: &[u8], wait: Wait) -> Result<(), RingError> {
        self.origin.check()?;
        self.inner.post(opcode, bytes, wait).map_err(|error| explain(error, &self.peer, wait))
    }

    /// Sends a request, whose reply [`receive`](Self::receive) will return. Any number may be in
    /// flight.
    ///
    /// # Errors
    ///
    /// As for [`post`](Self::post).
    #[inline]
    pub fn request(&mut self, opcode: u32, bytes: &[u8], wait: Wait) -> Result<Ticket, RingError> {
        self.origin.check()?;
        self.inner.request(opcode, bytes, wait).map_err(|error| explain(error, &self.peer, wait))
    }

    /// The next reply, in the order in which the server answered.
    ///
    /// # Errors
    ///
    /// If no request is in flight, no reply comes within the wait, or the port has ended.
    #[inline]
    pub fn receive(&mut self, wait: Wait) -> Result<Reply<'_>, RingError> {
        self.origin.check()?;
        self.inner.receive(wait).map_err(|error| explain(error, &self.peer, wait))
    }

    /// Like [`post`](Self::post), for a message of `len` bytes that `fill` writes in place.
    ///
    /// If earlier messages take up the [room for loans](super::Options::loan_len), this waits as
    /// for a full ring. A message that is longer than all that room is written to a buffer and copied.
    ///
    /// # Errors
    ///
    /// As for [`post`](Self::post).
    pub fn post_in_place(
        &mut self,
        opcode: u32,
        len: usize,
        fill: impl FnOnce(&mut Room<'_>),
        wait: Wait,
    ) -> Result<(), RingError> {
        self.lend(fill, wait, |inner, fill| inner.post_in_place(opcode, len, fill, wait))
    }

    /// Like [`request`](Self::request), for a message that is written
    /// [in place](Self::post_in_place).
    ///
    /// # Errors
    ///
    /// As for [`post`](Self::post).
    pub fn request_in_place(
        &mut self,
        opcode: u32,
        len: usize,
        fill: impl FnOnce(&mut Room<'_>),
        wait: Wait,
    ) -> Result<Ticket, RingError> {
        self.lend(fill, wait, |inner, fill| inner.request_in_place(opcode, len, fill, wait))
    }

    /// Like [`call`](Self::call), for a message that is written [in place](Self::post_in_place).
    /// The reply is left where it lies.
    ///
    /// # Errors
    ///
    /// As for [`call`](Self::call).
    pub fn call_in_place(
        &mut self,
        opcode: u32,
        len: usize,
        fill: impl FnOnce(&mut Room<'_>),
        wait: Wait,
    ) -> Result<InPlace<'_>, RingError> {
        self.lend(fill, wait, |inner, fill| inner.call_in_place(opcode, len, fill, wait))
    }

    /// Like [`receive`](Self::receive), and leaves the reply where it lies.
    ///
    /// # Errors
    ///
    /// As for [`receive`](Self::receive).
    pub fn receive_in_place(
        &mut self,
        wait: Wait,
    ) -> Result<(Ticket, Result<InPlace<'_>, Refusal>), RingError> {
        self.origin.check()?;
        self.inner.receive_in_place(wait).map_err(|error| explain(error, &self.peer, wait))
    }

    /// Runs `send`, and fails in the child if `fill` forks.
    fn lend<'a, T>(
        &'a mut self,
        fill: impl FnOnce(&mut Room<'_>),
        wait: Wait,
        send: impl FnOnce(&'a mut CoreClient, &mut dyn FnMut(&mut Room<'_>)) -> Result<T, RingError>,
    ) -> Result<T, RingError> {
        let (origin, mut fill) = (self.origin, Some(fill));
        origin.check()?;
        let outcome = send(&mut self.inner, &mut |room| {
            fill.take().into_iter().for_each(|fill| fill(room));
            // This keeps even the child of a `_Fork` from sending on its parent's port.
            let _ = origin.check();
        });
        origin.check()?;
        outcome.map_err(|error| explain(error, &self.peer, wait))
    }

    /// A way for other threads to end this client's waits, which then fail with
    /// [`RingError::OwnServer`].
    pub(super) fn make_interruptible(&mut self) -> Result<Arc<Interrupt>, RingError> {
        self.origin.check()?;
        Ok(internal::ring::client_doorbell(&mut self.inner).make_interruptible())
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // Dropping `inner` closes the port. In a forked child, this check first replaces the port's
        // memory, so that the parent's port stays open.
        let _ = self.origin.check();
    }
}

/// Replaces the core's error by a cause that only this crate knows. Either the program has closed
/// the socket, or the wait was on the server's own thread, which is the only reason why a
/// caller's [`FutexDoorbell`] interrupts.
#[cold]
fn explain(error: RingError, peer: &Peer, wait: Wait) -> RingError {
    match error {
        RingError::Interrupted if wait == Wait::Never => RingError::WouldBlock,
        RingError::Interrupted => RingError::OwnServer,
        _ => peer.explain(error),
    }
}
