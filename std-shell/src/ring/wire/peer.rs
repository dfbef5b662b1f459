//! The process at the other end of a port: the socket to it, and noticing its death.
//!
//! The socket hangs up only when its last copy closes, and a child that the peer has forked may
//! hold one. So each side also holds a pidfd for the process that sent it the first byte. If the
//! kernel cannot name that process, or gives no pidfd, only the hang-up shows a death.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use jitport_core::ports::ring::RingError;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::net::sockopt::set_socket_passcred;
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send, shutdown};
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};

use super::credentials::{Credentials, kernel_hides_peers};
use super::doorbell::timespec;
use super::fork::OwnDescriptor;

/// The socket to the peer, on which any byte is a wake-up, and a pidfd for the peer's process.
///
/// If the socket cannot be used, the peer counts as gone, and [`check`](Self::check) says why.
#[derive(Clone, Debug)]
pub(crate) struct Peer(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    socket: OwnDescriptor,
    /// It is set when the peer's first byte has come, to `None` if there can be no pidfd.
    pidfd: OnceLock<Option<OwnDescriptor>>,
}

/// What [`Peer::drain`] found on the socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SocketState {
    Woken,
    Empty,
    Closed,
}

impl Peer {
    /// From now on, the kernel notes who sends each byte on `socket`, in either direction.
    pub(crate) fn new(socket: OwnDescriptor) -> io::Result<Self> {
        set_socket_passcred(socket.for_io()?, true)?;
        Ok(Self(Arc::new(Shared { socket, pidfd: OnceLock::new() })))
    }

    /// For a socket that may lead to a listener, which must learn who has connected.
    pub(crate) fn introduced(socket: OwnDescriptor) -> io::Result<Self> {
        let peer = Self::new(socket)?;
        // If the question fails for want of a descriptor, a needless wake-up does no harm.
        if kernel_hides_peers().unwrap_or(true) {
            peer.wake();
        }
        Ok(peer)
    }

    pub(crate) fn socket(&self) -> &OwnDescriptor {
        &self.0.socket
    }

    /// Readable once the peer has died.
    pub(crate) fn pidfd(&self) -> Option<&OwnDescriptor> {
        self.0.pidfd.get()?.as_ref()
    }

    pub(crate) fn check(&self) -> Result<(), RingError> {
        self.socket().get().map(drop)
    }

    /// `error`, unless the port has ended because this side lost a descriptor.
    #[cold]
    pub(crate) fn explain(&self, error: RingError) -> RingError {
        match error {
            RingError::Closed | RingError::PeerGone => self.check().err().unwrap_or(error),
            _ => error,
        }
    }

    /// Learns from its first byte who the peer is, unless that is known. The byte stays unread.
    pub(crate) fn identify(&self, socket: BorrowedFd<'_>) -> Result<(), Errno> {
        if self.0.pidfd.get().is_none() {
            let sender = Credentials::of_next_byte(socket)?;
            let pid = sender.and_then(|sender| Pid::from_raw(sender.pid.cast_signed()));
            self.0.pidfd.get_or_init(|| open_pidfd(pid?, socket));
        }
        Ok(())
    }

    pub(crate) fn wake(&self) {
        if let Ok(socket) = self.socket().get() {
            // A full socket will wake the peer anyway, and a broken one has no peer to wake.
            let _ = send(socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    /// Reads and discards the wake-ups that have come.
    pub(crate) fn drain(&self) -> SocketState {
        let Ok(socket) = self.socket().get() else { return SocketState::Closed };
        match self.identify(socket).and_then(|()| recv(socket, &mut [0; 256], RecvFlags::DONTWAIT))
        {
            Ok((1.., _)) => SocketState::Woken,
            // `BADF` and `NOTSOCK` mean that the program has just closed the descriptor. `poll`
            // finds out whether it is lost for good, and whether the peer has died.
            Err(Errno::AGAIN | Errno::INTR | Errno::BADF | Errno::NOTSOCK)
                if !self.poll(PollFlags::empty(), Duration::ZERO) =>
            {
                SocketState::Empty
            }
            _ => SocketState::Closed,
        }
    }

    /// Makes every wait for a wake-up end at once, as if the peer had gone.
    pub(crate) fn stop_listening(&self) {
        if let Ok(socket) = self.socket().get() {
            let _ = shutdown(socket, Shutdown::Read);
        }
    }

    pub(crate) fn is_gone(&self) -> bool {
        if self.0.pidfd.get().is_none()
            && let Ok(socket) = self.socket().get()
        {
            let _ = self.identify(socket);
        }
        self.poll(PollFlags::empty(), Duration::ZERO)
    }

    /// Waits for `events` on the socket, or for the peer to go. Returns whether either came.
    pub(crate) fn poll(&self, events: PollFlags, timeout: Duration) -> bool {
        let Ok(socket) = self.socket().get() else { return true };
        let socket = PollFd::from_borrowed_fd(socket, events);
        let watched: &mut [_] = match self.pidfd().map(OwnDescriptor::get) {
            Some(Ok(pidfd)) => &mut [socket, PollFd::from_borrowed_fd(pidfd, PollFlags::IN)],
            _ => &mut [socket],
        };
        // If the program has closed a descriptor meanwhile, the next `get` reports that.
        poll(watched, Some(&timespec(timeout))).is_ok()
            && watched.iter().any(|it| !it.revents().difference(PollFlags::NVAL).is_empty())
    }
}

fn open_pidfd(pid: Pid, socket: BorrowedFd<'_>) -> Option<OwnDescriptor> {
    if pid == getpid() {
        return None;
    }
    let pidfd = pidfd_open(pid, PidfdFlags::empty());
    if matches!(pidfd, Err(Errno::SRCH)) {
        // It is dead already, so hang up for it.
        let _ = shutdown(socket, Shutdown::Both);
    }
    let pidfd = OwnDescriptor::new(pidfd.ok()?).ok()?;
    // Give the pidfd up if it took the last free descriptor. A server needs that one to accept
    // further connections, if only to reject them.
    fcntl_dupfd_cloexec(socket, libc::STDERR_FILENO + 1).is_ok().then_some(pidfd)
}
