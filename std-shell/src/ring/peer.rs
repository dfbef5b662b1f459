//! The process at the other end of a port: the socket to it, and the news of its death.
//!
//! The socket hangs up only when its last copy closes, and a child that the peer has forked may
//! hold one. So each side also watches the process that sent it the first byte. Where the kernel
//! cannot name that process, or has no descriptor for it, the socket alone tells.

use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, mem};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::set_socket_passcred;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};

use super::clock::timespec;

/// The socket to the peer, on which any byte is a ring, and the peer's process.
#[derive(Clone, Debug)]
pub(super) struct Peer(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    socket: UnixStream,
    /// Set when the peer's first byte has come.
    process: OnceLock<Option<OwnedFd>>,
}

impl Peer {
    /// From now on, the kernel notes who sends each byte on `socket`, in either direction.
    pub(super) fn new(socket: UnixStream) -> io::Result<Self> {
        set_socket_passcred(&socket, true)?;
        Ok(Self(Arc::new(Shared { socket, process: OnceLock::new() })))
    }

    pub(super) fn socket(&self) -> &UnixStream {
        &self.0.socket
    }

    /// Readable once the peer has died.
    pub(super) fn process(&self) -> Option<BorrowedFd<'_>> {
        self.0.process.get()?.as_ref().map(AsFd::as_fd)
    }

    /// Learns from its first byte who the peer is, unless that is known. The byte stays unread.
    pub(super) fn identify(&self, flags: RecvFlags) -> Result<(), Errno> {
        if self.0.process.get().is_none() {
            let sender = retry_on_intr(|| next_sender(self.socket(), flags))?;
            self.0.process.get_or_init(|| self.open_process(sender?));
        }
        Ok(())
    }

    pub(super) fn ring(&self) {
        // If the socket is full the peer has rings enough, and if it is broken there is no peer.
        let _ = send(self.socket(), &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Takes the rings that have come. Returns whether more can.
    pub(super) fn silence(&self) -> bool {
        let rings = self.identify(RecvFlags::DONTWAIT);
        match rings.and_then(|()| recv(self.socket(), &mut [0; 256], RecvFlags::DONTWAIT)) {
            Ok((len, _)) => len > 0,
            Err(Errno::AGAIN | Errno::INTR) => !self.poll(PollFlags::empty(), Duration::ZERO),
            Err(_) => false,
        }
    }

    /// Makes every wait for a ring end at once, as if the peer had gone.
    pub(super) fn stop_listening(&self) {
        let _ = self.socket().shutdown(Shutdown::Read);
    }

    pub(super) fn is_gone(&self) -> bool {
        let _ = self.identify(RecvFlags::DONTWAIT);
        self.poll(PollFlags::empty(), Duration::ZERO)
    }

    /// Waits for `events` on the socket, or for the peer to go. Returns whether either came.
    pub(super) fn poll(&self, events: PollFlags, timeout: Duration) -> bool {
        let socket = PollFd::new(self.socket(), events);
        let watched: &mut [_] = match self.process() {
            Some(process) => &mut [socket, PollFd::from_borrowed_fd(process, PollFlags::IN)],
            None => &mut [socket],
        };
        matches!(poll(watched, Some(&timespec(timeout))), Ok(1..))
    }

    fn open_process(&self, pid: Pid) -> Option<OwnedFd> {
        if pid == getpid() {
            return None;
        }
        let process = pidfd_open(pid, PidfdFlags::empty());
        if matches!(process, Err(Errno::SRCH)) {
            // It is dead already, so hang up for it.
            let _ = self.socket().shutdown(Shutdown::Both);
        }
        // A server needs its last descriptor to accept newcomers, and tell them that it is full.
        process.ok().filter(|process| process.try_clone().is_ok())
    }
}

/// The process that sent the next byte, if there is one and it is in this process's namespace.
#[allow(unsafe_code, reason = "rustix's type for this cannot hold a process id of 0")]
fn next_sender(socket: &UnixStream, flags: RecvFlags) -> Result<Option<Pid>, Errno> {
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
    let flags = (flags | RecvFlags::PEEK).bits().cast_signed();
    // SAFETY: the header describes `byte` and `control`, which outlive the call.
    if unsafe { libc::recvmsg(socket.as_raw_fd(), &raw mut header, flags) } < 0 {
        return Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO));
    }
    let Control(note, sender) = control;
    Ok(if note.cmsg_type == libc::SCM_CREDENTIALS { Pid::from_raw(sender.pid) } else { None })
}
