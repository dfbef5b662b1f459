//! How a server is set up, and whom it lets in.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::{fmt, io};

use jitport_core::ports::ring::Limits;

/// The settings of a [`Server`](super::Server).
#[must_use]
pub struct Options {
    pub(super) limits: Limits,
    pub(super) max_clients: usize,
    pub(super) admit: Box<dyn Fn(Credentials) -> bool + Send>,
}

impl Options {
    /// The defaults, which each method names.
    pub fn new() -> Self {
        Self {
            limits: Limits::new(),
            max_clients: 4096,
            admit: Box::new(Credentials::is_same_user),
        }
    }

    /// Sets the bytes in each of a port's two rings: a power of two from 128 to 1 GiB. The default
    /// is 512 KiB.
    pub fn ring_len(self, ring_len: usize) -> Self {
        Self { limits: self.limits.ring_len(ring_len), ..self }
    }

    /// Sets the most bytes in a message or a reply. The default is 64 MiB.
    pub fn max_message(self, max_message: u32) -> Self {
        Self { limits: self.limits.max_message(max_message), ..self }
    }

    /// Sets the most clients at one time. Each takes up to two descriptors. The default is 4,096.
    pub fn max_clients(self, max_clients: usize) -> Self {
        Self { max_clients, ..self }
    }

    /// Sets who may attach through a listener. The default is [`Credentials::is_same_user`].
    pub fn admit(self, admit: impl Fn(Credentials) -> bool + Send + 'static) -> Self {
        Self { admit: Box::new(admit), ..self }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("limits", &self.limits)
            .field("max_clients", &self.max_clients)
            .finish_non_exhaustive()
    }
}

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
    /// Whether the effective user is this process's.
    pub fn is_same_user(self) -> bool {
        self.uid == rustix::process::geteuid().as_raw()
    }

    #[allow(unsafe_code, reason = "rustix's type for this cannot hold a process id of 0")]
    pub(crate) fn of(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        // SAFETY: the kernel writes at most `len` bytes to `peer`, which is that long.
        let status = unsafe {
            let (socket, peer) = (socket.as_raw_fd(), (&raw mut peer).cast());
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, peer, &raw mut len)
        };
        if status != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { pid: peer.pid as u32, uid: peer.uid, gid: peer.gid })
    }
}
