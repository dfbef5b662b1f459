//! Getting the channel that an LLVM tool makes for its executor into the process that started it.
//!
//! The tool insists on starting its executor itself. So it starts this program again, which
//! passes the channel's descriptors up over a socket and exits.

use std::ffi::OsString;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::process::Command;

use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

/// Holds the number of the inherited socket. Only this program sets and reads it.
const SOCKET_VARIABLE: &str = "_JITPORT_HANDOVER";

/// Makes a socket for `tool` to inherit. Returns our end, and theirs to close once it runs.
pub(crate) fn offer(tool: &mut Command) -> io::Result<(UnixStream, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    fcntl_setfd(&theirs, FdFlags::empty())?;
    tool.env(SOCKET_VARIABLE, theirs.as_raw_fd().to_string());
    Ok((ours, theirs))
}

/// The input and output of the channel, unless the tool ended without making one.
pub(crate) fn receive(socket: UnixStream) -> io::Result<Option<(OwnedFd, OwnedFd)>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    retry_on_intr(|| recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags))?;
    Ok(control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next().zip(fds.next()),
        _ => None,
    }))
}

/// If this process was started on behalf of another `jitport`, sends that process
/// the descriptors that `channel` names.
#[allow(unsafe_code, reason = "inherited descriptors are only numbers")]
pub(crate) fn send(channel: Option<OsString>) -> Option<io::Result<()>> {
    let fd = |text: &str| {
        let fd = text.parse::<RawFd>().ok().filter(|&fd| fd >= 0)?;
        // SAFETY: it was inherited, and nothing in this process closes it.
        Some(unsafe { BorrowedFd::borrow_raw(fd) })
    };
    let socket = fd(&std::env::var(SOCKET_VARIABLE).ok()?)?;
    let channel = channel?.into_string().ok()?;
    let (input, output) = match channel.split_once('=')? {
        ("filedescs", pipes) => pipes.split_once(',')?,
        ("socket:adopt", both) => (both, both),
        _ => return None,
    };
    let fds = [fd(input)?, fd(output)?];

    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    let sent = sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty());
    Some(sent.map(drop).map_err(Into::into))
}
