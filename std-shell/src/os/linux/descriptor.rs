//! Descriptors that jitport keeps in someone else's process.
//!
//! A program may close any descriptor, as daemons do with `closefrom`, and the next file that it
//! opens then gets the same number. So a [`Descriptor`] remembers which file it is, and checks that
//! before each use and before closing.
//!
//! Another thread could still close and reopen the number between the check and the use. Writers
//! therefore prefer sockets and `send`, which a regular file refuses.

mod keeper;

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU8, Ordering};

use libc::c_int;
use rustix::fs::{FileType, fstat};
use rustix::io::{Errno, fcntl_dupfd_cloexec};

use keeper::Kept;

/// An owned descriptor that the program may close without telling us.
#[derive(Debug)]
pub(crate) struct Descriptor {
    number: RawFd,
    identity: Identity,
    /// Set in an executor's own process, where a descriptor that is lost can be restored.
    kept: Option<&'static Kept>,
}

impl Descriptor {
    /// Takes `file` over, and moves it if it has the number of a standard stream.
    pub(crate) fn new(file: impl Into<OwnedFd>) -> io::Result<Self> {
        let file = file.into();
        if Identity::of(file.as_fd())?.mark.is_some() {
            set_mark(file.as_fd());
        }
        Self::shared(file)
    }

    /// Like [`new`](Self::new), for a file that cannot be marked since other processes share it.
    pub(crate) fn shared(file: OwnedFd) -> io::Result<Self> {
        let file = above_standard_streams(file)?;
        let identity = Identity::of(file.as_fd())?;
        let (file, kept) = Kept::adopt(file, identity);
        Ok(Self { number: file.into_raw_fd(), identity, kept })
    }

    /// The descriptor, or an error if the program has closed it. This costs a system call. Ask
    /// again after anything that waits.
    pub(crate) fn get(&self) -> io::Result<BorrowedFd<'_>> {
        let file = self.kept.map_or_else(|| self.identity.find_at(self.number), Kept::get);
        file.ok_or_else(|| io::Error::other(LostDescriptor(self.number)))
    }

    /// Lends the descriptor as a [`File`], unless the program has closed it.
    pub(crate) fn with_file<T>(&self, act: impl FnOnce(&File) -> io::Result<T>) -> io::Result<T> {
        // SAFETY: it is open, and this `File` never closes it.
        act(&ManuallyDrop::new(unsafe { File::from_raw_fd(self.get()?.as_raw_fd()) }))
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if let Some(kept) = self.kept {
            kept.close();
        } else if self.identity.find_at(self.number).is_some() {
            // SAFETY: it is still the file that `new` took over.
            drop(unsafe { OwnedFd::from_raw_fd(self.number) });
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the program has closed descriptor {0}, which belonged to jitport")]
struct LostDescriptor(RawFd);

/// What tells one open file from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Identity {
    device: u64,
    inode: u64,
    /// What [`set_mark`] has set. The inode is enough for a socket or a pipe, but all epoll sets
    /// share one inode, and the program may open the same regular file as we did.
    mark: Option<c_int>,
}

impl Identity {
    fn of(file: BorrowedFd<'_>) -> Result<Self, Errno> {
        use FileType::{CharacterDevice, Fifo, Socket};
        let status = fstat(file)?;
        let kind = FileType::from_raw_mode(status.st_mode);
        // SAFETY: this only reads a setting.
        let mark = || unsafe { libc::fcntl(file.as_raw_fd(), F_GETSIG) };
        let mark = (!matches!(kind, Socket | Fifo | CharacterDevice)).then(mark);
        Ok(Self { device: status.st_dev, inode: status.st_ino, mark })
    }

    /// The descriptor `number`, if it is open on this file. Async-signal-safe.
    fn find_at<'a>(self, number: RawFd) -> Option<BorrowedFd<'a>> {
        // SAFETY: a number that is closed, or is another file's, only fails the comparison.
        let file = (number >= 0).then(|| unsafe { BorrowedFd::borrow_raw(number) })?;
        (Self::of(file) == Ok(self)).then_some(file)
    }
}

// The `libc` crate lacks these two.
const F_SETSIG: c_int = 10;
const F_GETSIG: c_int = 11;

/// Tags an open file by setting its signal for asynchronous I/O, which is never switched on. The
/// tags rotate, so that a lost descriptor also differs from the next one that we open.
fn set_mark(file: BorrowedFd<'_>) {
    static NEXT: AtomicU8 = AtomicU8::new(0);
    let signal = c_int::from(NEXT.fetch_add(1, Ordering::Relaxed) % 64) + 1;
    // SAFETY: the setting has no effect without `O_ASYNC`. If it is refused, the inode must do.
    unsafe { libc::fcntl(file.as_raw_fd(), F_SETSIG, signal) };
}

/// Moves `file` off the numbers 0 to 2. It gets one if that standard stream is closed, and would
/// then receive whatever the program prints.
pub(crate) fn above_standard_streams(file: OwnedFd) -> Result<OwnedFd, Errno> {
    if file.as_raw_fd() > libc::STDERR_FILENO {
        return Ok(file);
    }
    fcntl_dupfd_cloexec(&file, libc::STDERR_FILENO + 1)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use rustix::event::epoll;
    use rustix::io::{dup2, fcntl_getfd};

    use super::*;

    /// Gives the descriptor's number to `other`, as closing it and opening a file would.
    fn replace(descriptor: &Descriptor, other: impl AsFd) -> OwnedFd {
        // SAFETY: the descriptor is about to be lost, so it will not close the number.
        let mut number = unsafe { OwnedFd::from_raw_fd(descriptor.number) };
        dup2(other, &mut number).unwrap();
        number
    }

    #[test]
    fn a_number_that_another_file_has_taken_is_neither_used_nor_closed() {
        let kinds: [fn() -> OwnedFd; 4] = [
            || UnixStream::pair().unwrap().0.into(),
            || io::pipe().unwrap().1.into(),
            || epoll::create(epoll::CreateFlags::CLOEXEC).unwrap(),
            || File::open("/").unwrap().into(),
        ];
        for open in kinds {
            let ours = Descriptor::new(open()).unwrap();
            assert!(ours.get().is_ok());
            let theirs = replace(&ours, open());
            assert!(ours.get().unwrap_err().to_string().contains("has closed descriptor"));
            drop(ours);
            assert!(fcntl_getfd(&theirs).is_ok());
        }
    }
}
