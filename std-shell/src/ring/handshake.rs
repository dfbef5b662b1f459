//! Handing a port to a peer: one byte on a Unix socket, with the memory file attached.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use jitport_core::ports::ring::{Limits, Port};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::set_socket_passcred;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use super::doorbell::Futex;
use super::memory::Memory;
use super::peer::Peer;

const WELCOME: u8 = b'R';

/// Why a server turns a client away. The values are the byte that it sends.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub(super) enum Rebuff {
    NotAdmitted = b'A',
    Full = b'F',
    NoResources = b'M',
    Stopped = b'S',
}

impl Rebuff {
    /// Tells the peer, if it still listens, and returns the error that the peer will see.
    pub(super) fn send(self, socket: &UnixStream) -> io::Error {
        let _ = send(socket, self as u8, &[]);
        self.into()
    }

    fn parse(byte: u8) -> Option<Self> {
        [Self::NotAdmitted, Self::Full, Self::NoResources, Self::Stopped]
            .into_iter()
            .find(|&why| why as u8 == byte)
    }
}

impl From<Rebuff> for io::Error {
    fn from(rebuff: Rebuff) -> Self {
        let (kind, why) = match rebuff {
            Rebuff::NotAdmitted => (ErrorKind::PermissionDenied, "does not admit this process"),
            Rebuff::Stopped => (ErrorKind::ConnectionAborted, "has stopped"),
            Rebuff::Full => (ErrorKind::QuotaExceeded, "is at its limit of clients"),
            Rebuff::NoResources => {
                (ErrorKind::ConnectionRefused, "is out of memory or descriptors")
            }
        };
        Self::new(kind, format!("the ring server {why}"))
    }
}

/// One end of a port, and what its doorbells are made of.
pub(super) struct End {
    pub(super) port: Port<Memory>,
    pub(super) peer: Peer,
    pub(super) own_futex: Futex,
    pub(super) peer_futex: Futex,
}

impl End {
    /// Creates a port and sends it to the peer, without waiting for the peer.
    pub(super) fn offer(socket: UnixStream, limits: Limits) -> io::Result<Self> {
        let invalid = |error| io::Error::new(ErrorKind::InvalidInput, error);
        let (memory, file) = Memory::create(limits.region_len().map_err(invalid)?)
            .inspect_err(|_| drop(Rebuff::NoResources.send(&socket)))?;
        let port = Port::create(memory.clone(), limits).map_err(invalid)?;
        let peer = Peer::new(socket)?;
        welcome(peer.socket(), &file)?;
        Ok(Self::new(port, &memory, peer))
    }

    /// Waits for the peer's offer, for no longer than the socket's read timeout, and checks it.
    pub(super) fn accept(socket: UnixStream) -> io::Result<Self> {
        let mut greeting = [0];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut attached = RecvAncillaryBuffer::new(&mut space);
        socket.set_nonblocking(false)?;
        let peer = Peer::new(socket)?;
        peer.identify(RecvFlags::empty()).map_err(|errno| match errno {
            Errno::AGAIN => {
                io::Error::new(ErrorKind::TimedOut, "timed out before a ring was offered")
            }
            errno => errno.into(),
        })?;
        // Credentials would take the file's place.
        set_socket_passcred(peer.socket(), false)?;
        let received = retry_on_intr(|| {
            let bytes = &mut [IoSliceMut::new(&mut greeting)];
            recvmsg(peer.socket(), bytes, &mut attached, RecvFlags::CMSG_CLOEXEC)
        })?;
        let file = attached.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        let memory = match (&greeting[..received.bytes], file) {
            ([WELCOME], Some(file)) => Memory::open(&file)?,
            (other, _) => return Err(no_offer(other)),
        };
        let port = Port::open(memory.clone())
            .map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
        // This tells the peer which process has taken the port.
        peer.ring();
        Ok(Self::new(port, &memory, peer))
    }

    fn new(port: Port<Memory>, memory: &Memory, peer: Peer) -> Self {
        let [own_futex, peer_futex] = port.doorbell_words().map(|word| Futex::new(memory, word));
        Self { port, peer, own_futex, peer_futex }
    }
}

pub(super) fn welcome(socket: &UnixStream, file: impl AsFd) -> io::Result<()> {
    send(socket, WELCOME, &[file.as_fd()])
}

fn send(socket: &UnixStream, byte: u8, files: &[BorrowedFd<'_>]) -> io::Result<()> {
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
        [WELCOME] => {
            (ErrorKind::InvalidData, "the ring's memory file did not arrive: too many open files?")
        }
        [byte, ..] => match Rebuff::parse(byte) {
            Some(rebuff) => return rebuff.into(),
            None => (ErrorKind::InvalidData, "the peer does not speak jitport's ring protocol"),
        },
    };
    io::Error::new(kind, why)
}
