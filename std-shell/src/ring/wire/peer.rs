//! The process at the other end of a port: the socket to it, and noticing its death.
//!
//! The socket hangs up only when its last copy closes, and a child that the peer has forked may
//! hold one. So each side also holds a pidfd for the process that sent it the first byte. If the
//! kernel cannot name that process, or gives no pidfd, only the hang-up shows a death.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, mem};

use jitport_core::ports::ring::RingError;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, fcntl_dupfd_cloexec, retry_on_intr};
use rustix::net::sockopt::set_socket_passcred;
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send, shutdown};
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};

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
            let sender = retry_on_intr(|| next_sender(socket))?;
            self.0.pidfd.get_or_init(|| open_pidfd(sender?, socket));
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

/// The process that sent the next byte, if there is one and it is in this process's namespace.
#[allow(unsafe_code, reason = "rustix's type for this cannot hold a process id of 0")]
fn next_sender(socket: BorrowedFd<'_>) -> Result<Option<Pid>, Errno> {
    /// This has room only for the credentials, which come first, so peeking installs no descriptor.
    #[repr(C)]
    struct Control(libc::cmsghdr, libc::ucred);

    // SAFETY: both are made of integers and raw pointers.
    let (mut header, mut control): (libc::msghdr, Control) = unsafe { mem::zeroed() };
    let mut byte = 0u8;
    let mut bytes = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    (header.msg_iov, header.msg_iovlen) = (&raw mut bytes, 1);
    header.msg_control = (&raw mut control).cast();
    header.msg_controllen = size_of::<Control>() as _;
    let flags = (RecvFlags::DONTWAIT | RecvFlags::PEEK).bits().cast_signed();
    // SAFETY: the header describes `byte` and `control`, which outlive the call.
    if unsafe { libc::recvmsg(socket.as_raw_fd(), &raw mut header, flags) } < 0 {
        return Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO));
    }
    let Control(note, sender) = control;
    Ok(if note.cmsg_type == libc::SCM_CREDENTIALS { Pid::from_raw(sender.pid) } else { None })
}
