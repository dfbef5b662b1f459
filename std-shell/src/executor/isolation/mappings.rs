//! Mapping the controller's buffers, and keeping an earlier executor's addresses vacant.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::OnceLock;

use jitport_core::connection::sps::Seq;
use jitport_core::platform::{Addr, Pages, Span};
use rustix::fs::{FileType, fstat};
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::{Resource, getrlimit};

use crate::Os;
use crate::os::Descriptor;

/// Under `ulimit -v`, vacant addresses take at most one part in this many.
const SHARE_OF_LIMIT: u64 = 16;

/// The flags for addresses that only fault.
const RESERVE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// The socket on which the controller sends files.
static SOCKET: OnceLock<Descriptor> = OnceLock::new();

/// Returns `false` if the descriptor is another, as when a script in between has closed it.
pub(super) fn adopt_socket((number, inode): (RawFd, u64)) -> bool {
    let is_it = |status: rustix::fs::Stat| {
        status.st_ino == inode && FileType::from_raw_mode(status.st_mode) == FileType::Socket
    };
    // SAFETY: a number that is not open only fails the check.
    if number < 0 || !fstat(unsafe { BorrowedFd::borrow_raw(number) }).is_ok_and(is_it) {
        return false;
    }
    // SAFETY: the launcher has handed this socket down for this alone.
    let socket = unsafe { OwnedFd::from_raw_fd(number) };
    fcntl_setfd(&socket, FdFlags::CLOEXEC).is_ok()
        && Descriptor::new(socket).is_ok_and(|socket| SOCKET.set(socket).is_ok())
}

/// Maps a file between two guard pages, so that an overrun cannot reach another mapping.
pub(super) fn map((inode, len, is_writable): (u64, u64, bool)) -> io::Result<Addr> {
    let file = receive(inode)?;
    let access = if is_writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
    let len = usize::try_from(len).unwrap_or(usize::MAX);
    // SAFETY: the kernel picks addresses that are not in use, and the rest stays within them.
    unsafe {
        let whole = with_guards(len);
        let base = mm::mmap_anonymous(ptr::null_mut(), whole, ProtFlags::empty(), RESERVE)?;
        let start = base.byte_add(Os.page_size());
        mm::mmap(start, len, access, MapFlags::SHARED | MapFlags::FIXED, file, 0)
            .inspect_err(|_| _ = mm::munmap(base, whole))?;
        Ok(Addr::from_ptr(start))
    }
}

/// The kernel rounds this up to whole pages.
fn with_guards(len: usize) -> usize {
    len.saturating_add(2 * Os.page_size())
}

/// The file was sent before the call. Any before it belong to calls that failed.
fn receive(inode: u64) -> io::Result<OwnedFd> {
    let socket = SOCKET.get().ok_or(Errno::NOTCONN)?.get()?;
    loop {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?;
        // The kernel drops a file that there is no descriptor for.
        let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() else {
            return Err(Errno::MFILE.into());
        };
        if let Some(file) = files.find(|file| fstat(file).is_ok_and(|it| it.st_ino == inode)) {
            return Ok(file);
        }
    }
}

pub(super) fn unmap(span: Span) -> io::Result<()> {
    let base = span.start().as_ptr::<u8>().wrapping_sub(Os.page_size());
    // SAFETY: the controller is trusted to name one of its mappings, which has both guards.
    Ok(unsafe { mm::munmap(base.cast(), with_guards(span.len())) }?)
}

/// Returns those of `spans` that now fault for good.
pub(super) fn keep_vacant(spans: Seq<'_, Span>) -> Vec<Span> {
    let mut room = getrlimit(Resource::As).current.unwrap_or(u64::MAX) / SHARE_OF_LIMIT;
    let fits = |span: &Span| room.checked_sub(span.len() as u64).map(|left| room = left).is_some();
    let reserve = |span: &Span| {
        let wanted = span.start().as_ptr();
        // SAFETY: the address is only a hint, so the pages are new.
        unsafe {
            let found = mm::mmap_anonymous(wanted, span.len(), ProtFlags::empty(), RESERVE);
            if let Some(elsewhere) = found.ok().filter(|&found| found != wanted) {
                let _ = mm::munmap(elsewhere, span.len());
            }
            found == Ok(wanted)
        }
    };
    spans.filter(fits).filter(reserve).collect()
}
