//! The process at the other end of a port: the socket to it, and the news of its death.
//!
//! The socket hangs up only when its last copy closes, and a child that the peer has forked may
//! hold one. So each side also watches the process that sent it the first byte. Where the kernel
//! cannot name that process, or has no descriptor for it, the socket alone tells.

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

use super::clock::timespec;
use super::descriptor::OwnDescriptor;

/// The socket to the peer, on which any byte is a ring, and the peer's process.
///
/// If the socket cannot be used, the peer counts as gone, and [`check`](Self::check) says why.
/// Without the other descriptor, the socket alone tells of a death.
#[derive(Clone, Debug)]
pub(super) struct Peer(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    socket: OwnDescriptor,
    /// Set when the peer's first byte has come.
    process: OnceLock<Option<OwnDescriptor>>,
}

/// What the socket held.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Heard {
    Rings,
    Nothing,
    End,
}

impl Peer {
    /// From now on, the kernel notes who sends each byte on `socket`, in either direction.
    pub(super) fn new(socket: OwnDescriptor) -> io::Result<Self> {
        set_socket_passcred(socket.for_io()?, true)?;
        Ok(Self(Arc::new(Shared { socket, process: OnceLock::new() })))
    }

    pub(super) fn socket(&self) -> &OwnDescriptor {
        &self.0.socket
    }

    /// Readable once the peer has died.
    pub(super) fn process(&self) -> Option<&OwnDescriptor> {
        self.0.process.get()?.as_ref()
    }

    pub(super) fn check(&self) -> Result<(), RingError> {
        self.socket().get().map(drop)
    }

    /// `error`, unless the port has ended because this side lost a descriptor.
    #[cold]
    pub(super) fn explain(&self, error: RingError) -> RingError {
        match error {
            RingError::Closed | RingError::PeerGone => self.check().err().unwrap_or(error),
            _ => error,
        }
    }

    /// Learns from its first byte who the peer is, unless that is known. The byte stays unread.
    pub(super) fn identify(&self, socket: BorrowedFd<'_>) -> Result<(), Errno> {
        if self.0.process.get().is_none() {
            let sender = retry_on_intr(|| next_sender(socket))?;
            self.0.process.get_or_init(|| open_process(sender?, socket));
        }
        Ok(())
    }

    pub(super) fn ring(&self) {
        if let Ok(socket) = self.socket().get() {
            // If it is full the peer has rings enough, and if it is broken there is no peer.
            let _ = send(socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    /// Takes the rings that have come.
    pub(super) fn silence(&self) -> Heard {
        let Ok(socket) = self.socket().get() else { return Heard::End };
        match self.identify(socket).and_then(|()| recv(socket, &mut [0; 256], RecvFlags::DONTWAIT))
        {
            Ok((1.., _)) => Heard::Rings,
            // The last two mean that the number has just been closed, which `poll` looks into.
            Err(Errno::AGAIN | Errno::INTR | Errno::BADF | Errno::NOTSOCK)
                if !self.poll(PollFlags::empty(), Duration::ZERO) =>
            {
                Heard::Nothing
            }
            _ => Heard::End,
        }
    }

    /// Makes every wait for a ring end at once, as if the peer had gone.
    pub(super) fn stop_listening(&self) {
        if let Ok(socket) = self.socket().get() {
            let _ = shutdown(socket, Shutdown::Read);
        }
    }

    pub(super) fn is_gone(&self) -> bool {
        if self.0.process.get().is_none()
            && let Ok(socket) = self.socket().get()
        {
            let _ = self.identify(socket);
        }
        self.poll(PollFlags::empty(), Duration::ZERO)
    }

    /// Waits for `events` on the socket, or for the peer to go. Returns whether either came.
    pub(super) fn poll(&self, events: PollFlags, timeout: Duration) -> bool {
        let Ok(socket) = self.socket().get() else { return true };
        let socket = PollFd::from_borrowed_fd(socket, events);
        let watched: &mut [_] = match self.process().map(OwnDescriptor::get) {
            Some(Ok(process)) => &mut [socket, PollFd::from_borrowed_fd(process, PollFlags::IN)],
            _ => &mut [socket],
        };
        // A number that has been closed meanwhile is found out by the next `get`.
        poll(watched, Some(&timespec(timeout))).is_ok()
            && watched.iter().any(|it| !it.revents().difference(PollFlags::NVAL).is_empty())
    }
}

fn open_process(pid: Pid, socket: BorrowedFd<'_>) -> Option<OwnDescriptor> {
    if pid == getpid() {
        return None;
    }
    let process = pidfd_open(pid, PidfdFlags::empty());
    if matches!(process, Err(Errno::SRCH)) {
        // It is dead already, so hang up for it.
        let _ = shutdown(socket, Shutdown::Both);
    }
    let process = OwnDescriptor::new(process.ok()?).ok()?;
    // A server needs its last descriptor to accept newcomers, and tell them that it is full.
    fcntl_dupfd_cloexec(socket, libc::STDERR_FILENO + 1).is_ok().then_some(process)
}

/// The process that sent the next byte, if there is one and it is in this process's namespace.
#[allow(unsafe_code, reason = "rustix's type for this cannot hold a process id of 0")]
fn next_sender(socket: BorrowedFd<'_>) -> Result<Option<Pid>, Errno> {
    /// Credentials come first, and leave no room for a descriptor to be received.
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
