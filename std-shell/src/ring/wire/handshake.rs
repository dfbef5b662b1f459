//! Handing a port to a peer over a Unix socket.
//!
//! The offering side sends one byte: [`OFFER`] with the memory file attached, or a [`Rejection`].
//! The other side checks the file and its layout, and answers with a wake-up byte.
//!
//! An offer is `R`. A rejection is `A` (not admitted), `F` (full), `M` (no resources) or `S`
//! (stopped). Under gVisor a client also sends a byte before the offer, with `SO_PASSCRED` set.
//! Each side watches the process that sent it the first byte.
//!
//! Afterwards a client wakes the server by writing a byte to the socket. The server wakes a client
//! by setting the client's doorbell word and waking it as a futex.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;

use jitport_core::ports::ring::{Limits, Port};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_passcred, set_socket_timeout};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, recvmsg, sendmsg,
    socket_with,
};

use super::credentials::Credentials;
use super::doorbell::Futex;
use super::fork::OwnDescriptor;
use super::memory::Memory;
use super::peer::Peer;
use crate::deadline::Deadline;
use crate::os::above_standard_streams;

/// Closing a descriptor does not wake a thread that waits on it, so no wait is longer than this.
const LONGEST_WAIT: Duration = Duration::from_millis(250);

const OFFER: u8 = b'R';

/// Why a server turns a client away. The values are the byte that it sends.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub(crate) enum Rejection {
    NotAdmitted = b'A',
    Full = b'F',
    NoResources = b'M',
    Stopped = b'S',
}

impl Rejection {
    /// Tells the peer, if it still listens, and returns the error that the peer will see.
    pub(crate) fn send(self, socket: &OwnDescriptor) -> io::Error {
        let _ = socket.for_io().and_then(|socket| send(socket, self as u8, &[]));
        self.into()
    }

    fn parse(byte: u8) -> Option<Self> {
        [Self::NotAdmitted, Self::Full, Self::NoResources, Self::Stopped]
            .into_iter()
            .find(|&why| why as u8 == byte)
    }
}

impl From<Rejection> for io::Error {
    fn from(rejection: Rejection) -> Self {
        let (kind, why) = match rejection {
            Rejection::NotAdmitted => (ErrorKind::PermissionDenied, "does not admit this process"),
            Rejection::Stopped => (ErrorKind::ConnectionAborted, "has stopped"),
            Rejection::Full => (ErrorKind::QuotaExceeded, "is at its limit of clients"),
            Rejection::NoResources => {
                (ErrorKind::ConnectionRefused, "is out of memory or descriptors")
            }
        };
        Self::new(kind, format!("the ring server {why}"))
    }
}

/// One end of a port, with the socket and the futexes that its doorbells will use.
pub(crate) struct Endpoint {
    pub(crate) port: Port<Memory>,
    pub(crate) peer: Peer,
    pub(crate) own_futex: Futex,
    pub(crate) peer_futex: Futex,
}

impl Endpoint {
    /// Creates a port and sends it to the peer, without waiting for the peer.
    pub(crate) fn offer(socket: OwnDescriptor, limits: Limits) -> io::Result<Self> {
        let invalid = |error| io::Error::new(ErrorKind::InvalidInput, error);
        let (memory, file) = Memory::create(limits.region_len().map_err(invalid)?)
            .inspect_err(|_| drop(Rejection::NoResources.send(&socket)))?;
        let port = Port::create(memory.clone(), limits).map_err(invalid)?;
        let peer = Peer::new(socket)?;
        send_offer(peer.socket().for_io()?, &file)?;
        Ok(Self::new(port, &memory, peer))
    }

    /// Waits for the peer's offer, for no longer than the socket's read timeout, and checks it.
    pub(crate) fn accept(socket: UnixStream) -> io::Result<Self> {
        let deadline = Deadline::after(socket.read_timeout()?.unwrap_or(Duration::MAX));
        Self::accept_by(Peer::introduced(OwnDescriptor::new(socket)?)?, deadline)
    }

    /// Waits for the peer's offer until `deadline`, and checks it.
    pub(crate) fn accept_by(peer: Peer, deadline: Deadline) -> io::Result<Self> {
        when_ready(&peer, deadline, |socket| peer.identify(socket))?;
        let socket = peer.socket().for_io()?;
        // Otherwise the credentials would fill the control buffer, and the file would be dropped.
        set_socket_passcred(socket, false)?;
        let mut greeting = [0];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut attached = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        let received =
            recvmsg(socket, &mut [IoSliceMut::new(&mut greeting)], &mut attached, flags)?;
        let file = attached.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        let memory = match (&greeting[..received.bytes], file) {
            ([OFFER], Some(file)) => Memory::open(&above_standard_streams(file)?)?,
            (other, _) => return Err(no_offer(other)),
        };
        let port = Port::open(memory.clone())
            .map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
        // This tells the peer which process has taken the port.
        peer.wake();
        Ok(Self::new(port, &memory, peer))
    }

    fn new(port: Port<Memory>, memory: &Memory, peer: Peer) -> Self {
        let [own_futex, peer_futex] = port.doorbell_words().map(|word| Futex::new(memory, word));
        Self { port, peer, own_futex, peer_futex }
    }
}

pub(crate) fn socket_pair() -> io::Result<[OwnDescriptor; 2]> {
    let (one, other) = UnixStream::pair()?;
    Ok([OwnDescriptor::new(one)?, OwnDescriptor::new(other)?])
}

/// Connects to `address`, and learns who listens there. This waits until `deadline` at most.
pub(crate) fn connect(address: &SocketAddr, deadline: Deadline) -> io::Result<(Peer, Credentials)> {
    let peer = Peer::introduced(connected_socket(address, deadline)?)?;
    let listener = when_ready(&peer, deadline, Credentials::of)?;
    Ok((peer, listener))
}

/// Repeats `read` for as long as it lacks a byte from `peer`.
fn when_ready<T>(
    peer: &Peer,
    deadline: Deadline,
    read: impl Fn(BorrowedFd<'_>) -> Result<T, Errno>,
) -> io::Result<T> {
    loop {
        match read(peer.socket().for_io()?) {
            Err(Errno::AGAIN) => _ = peer.poll(PollFlags::IN, next_wait(deadline)?),
            outcome => return Ok(outcome?),
        }
    }
}

/// This waits while the listener's backlog is full.
fn connected_socket(address: &SocketAddr, deadline: Deadline) -> io::Result<OwnDescriptor> {
    let address = match (address.as_pathname(), address.as_abstract_name()) {
        (Some(path), _) => SocketAddrUnix::new(path.as_os_str().as_bytes())?,
        (None, Some(name)) => SocketAddrUnix::new_abstract_name(name)?,
        (None, None) => SocketAddrUnix::new_unnamed(),
    };
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    let own = OwnDescriptor::new(socket)?;
    loop {
        let socket = own.for_io()?;
        set_socket_timeout(socket, Timeout::Send, Some(next_wait(deadline)?))?;
        match rustix::net::connect(socket, &address) {
            Ok(()) => return Ok(own),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
}

fn next_wait(deadline: Deadline) -> io::Result<Duration> {
    match deadline.remaining().unwrap_or(Duration::MAX) {
        Duration::ZERO => {
            Err(io::Error::new(ErrorKind::TimedOut, "timed out before a ring was offered"))
        }
        left => Ok(left.min(LONGEST_WAIT)),
    }
}

pub(crate) fn send_offer(socket: impl AsFd, file: impl AsFd) -> io::Result<()> {
    send(socket.as_fd(), OFFER, &[file.as_fd()])
}

fn send(socket: BorrowedFd<'_>, byte: u8, files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        attached.push(SendAncillaryMessage::ScmRights(files));
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    sendmsg(socket, &[IoSlice::new(&[byte])], &mut attached, flags)?;
    Ok(())
}

fn no_offer(greeting: &[u8]) -> io::Error {
    let (kind, why) = match *greeting {
        [] => (ErrorKind::UnexpectedEof, "the peer closed the socket before it offered a ring"),
        [OFFER] => {
            (ErrorKind::InvalidData, "the ring's memory file did not arrive: too many open files?")
        }
        [byte, ..] => match Rejection::parse(byte) {
            Some(rejection) => return rejection.into(),
            None => (ErrorKind::InvalidData, "the peer does not speak jitport's ring protocol"),
        },
    };
    io::Error::new(kind, why)
}
