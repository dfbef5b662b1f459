//! A client of a server in this or another process.

use std::io::{self, ErrorKind};
use std::os::unix::net::{SocketAddr, UnixStream};

use jitport_core::ports::{Wait, ring};

use super::doorbell::FutexDoorbell;
use super::handshake::End;
use super::memory::Memory;
use super::{Credentials, Reply, RingError, Ticket};
use crate::Os;

/// One port of a [`Server`](super::Server). Give each thread that calls its own.
///
/// The server handles messages in the order in which they were sent. A send that fails is never
/// handled, and one that succeeds is handled once, even if the client is then dropped or killed,
/// or the server is stopped. A [`call`](Self::call) can also fail after its send has succeeded.
///
/// The child of a `fork` must neither use nor drop its copy: either would act on the parent's port.
#[derive(Debug)]
pub struct Client(ring::Client<Os, Memory, FutexDoorbell>);

impl Client {
    /// Attaches to the server that listens at `address`, if this user or root runs it.
    ///
    /// For any other server, or for a timeout, connect a socket and use [`over`](Self::over).
    ///
    /// # Errors
    ///
    /// If no one listens there, another user does, or as for [`over`](Self::over).
    pub fn connect(address: &SocketAddr) -> io::Result<Self> {
        let socket = UnixStream::connect_addr(address)?;
        // Anyone can take a name in the abstract namespace.
        let server = Credentials::of(&socket)?;
        if !server.is_same_user() && server.uid != 0 {
            let why = format!("the ring server belongs to another user (uid {})", server.uid);
            return Err(io::Error::new(ErrorKind::PermissionDenied, why));
        }
        Self::over(socket)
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
        let End { port, peer, own_futex, .. } = End::accept(socket)?;
        Ok(Self(ring::Client::new(&Os, port, FutexDoorbell::new(own_futex, peer))))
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
    #[inline]
    pub fn call(&mut self, opcode: u32, bytes: &[u8], wait: Wait) -> Result<&[u8], RingError> {
        self.0.call(opcode, bytes, wait)
    }

    /// Sends a message that gets no reply.
    ///
    /// # Errors
    ///
    /// If the message is too long, the ring stays full for the whole wait, or the port has ended.
    /// The message is then never handled.
    #[inline]
    pub fn post(&mut self, opcode: u32, bytes: &[u8], wait: Wait) -> Result<(), RingError> {
        self.0.post(opcode, bytes, wait)
    }

    /// Sends a request, whose reply [`receive`](Self::receive) will return. Any number may be in
    /// flight.
    ///
    /// # Errors
    ///
    /// As for [`post`](Self::post).
    #[inline]
    pub fn request(&mut self, opcode: u32, bytes: &[u8], wait: Wait) -> Result<Ticket, RingError> {
        self.0.request(opcode, bytes, wait)
    }

    /// The next reply, in the order in which the server answered.
    ///
    /// # Errors
    ///
    /// If no request is in flight, no reply comes within the wait, or the port has ended.
    #[inline]
    pub fn receive(&mut self, wait: Wait) -> Result<Reply<'_>, RingError> {
        self.0.receive(wait)
    }
}
