//! Who is at the other end of a Unix socket.
//!
//! Linux says so as soon as the socket is connected. gVisor instead names the asking process as the
//! peer of every socket, but says truly who sent each byte. So there the first byte decides.

#![allow(unsafe_code, reason = "rustix's types for this cannot hold a process id of 0")]

use std::mem;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use once_cell::race::OnceBool;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, socket_with};

use crate::os::last_errno;

/// The user that the kernel gives for a byte whose sender it did not note, with a process id of 0.
const OVERFLOW_UID: u32 = 65534;

/// The process at the other end of a socket, as the kernel reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Credentials {
    /// The process id, or 0 if the process is outside this one's namespace.
    pub pid: u32,
    /// The effective user id.
    pub uid: u32,
    /// The effective group id.
    pub gid: u32,
}

impl Credentials {
    /// No process has these.
    const UNKNOWN: Self = Self { pid: 0, uid: u32::MAX, gid: u32::MAX };

    /// Whether the effective user is this process's.
    pub fn is_same_user(self) -> bool {
        self.uid == rustix::process::geteuid().as_raw()
    }

    /// Where the [kernel hides peers](kernel_hides_peers), `socket` needs `SO_PASSCRED`, and this is
    /// `AGAIN` until the peer has sent a byte.
    pub(crate) fn of(socket: BorrowedFd<'_>) -> Result<Self, Errno> {
        let peer = Self::of_connection(socket)?;
        if peer.pid == std::process::id() && kernel_hides_peers()? {
            Self::of_next_byte(socket)?.ok_or(Errno::CONNRESET)
        } else {
            Ok(peer)
        }
    }

    /// The sender of the next byte, which stays unread. `None` if the socket has ended.
    pub(super) fn of_next_byte(socket: BorrowedFd<'_>) -> Result<Option<Self>, Errno> {
        /// This has room only for the credentials, which come first, so peeking installs no
        /// descriptor.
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
        let len = retry_on_intr(|| {
            // SAFETY: the header describes `byte` and `control`, which outlive the call.
            let len = unsafe { libc::recvmsg(socket.as_raw_fd(), &raw mut header, flags) };
            if len < 0 { Err(last_errno()) } else { Ok(len) }
        })?;
        let Control(note, sender) = control;
        let is_known = note.cmsg_type == libc::SCM_CREDENTIALS
            && (sender.pid, sender.uid) != (0, OVERFLOW_UID);
        Ok((len > 0).then(|| if is_known { Self::from_c(sender) } else { Self::UNKNOWN }))
    }

    fn of_connection(socket: BorrowedFd<'_>) -> Result<Self, Errno> {
        let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        // SAFETY: the kernel writes at most `len` bytes to `peer`, which is that long.
        let status = unsafe {
            let (socket, peer) = (socket.as_raw_fd(), (&raw mut peer).cast());
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, peer, &raw mut len)
        };
        if status == 0 { Ok(Self::from_c(peer)) } else { Err(last_errno()) }
    }

    fn from_c(libc::ucred { pid, uid, gid }: libc::ucred) -> Self {
        Self { pid: pid.cast_unsigned(), uid, gid }
    }
}

/// Whether the kernel names this process as the peer even of a socket that has none.
pub(super) fn kernel_hides_peers() -> Result<bool, Errno> {
    static ANSWER: OnceBool = OnceBool::new();
    ANSWER.get_or_try_init(|| {
        let alone =
            socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        Ok(Credentials::of_connection(alone.as_fd()).is_ok_and(|it| it.pid == std::process::id()))
    })
}
