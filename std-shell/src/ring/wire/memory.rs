//! The memory of one port: an anonymous file that neither side can resize.

#![allow(unsafe_code, reason = "maps a file")]

use std::io::{self, ErrorKind};
use std::ops::{Deref, Range};
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use jitport_core::ports::ring::Word;
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};

use super::fork;
use super::in_use::InUse;
use crate::os::{above_standard_streams, check_file_size};

/// With these the peer can neither truncate the file, which would make our accesses fault, nor add
/// a seal that forbids writing.
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

/// A mapping of a port's file. The last clone unmaps it.
#[derive(Clone, Debug)]
pub(crate) struct Memory {
    /// A copy of the pointer in `owner`, which saves a load on every access.
    words: NonNull<[Word]>,
    owner: Arc<Mapping>,
}

#[derive(Debug)]
struct Mapping {
    words: NonNull<[Word]>,
    in_use: Arc<InUse>,
}

// SAFETY: the pointer leads to atomics, which any thread may use or unmap.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}
// SAFETY: the pointer is the owner's.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// Makes a sealed file of `len` bytes, and maps it.
    pub(crate) fn create(len: usize) -> io::Result<(Self, OwnedFd)> {
        check_file_size(len).map_err(|error| io::Error::new(ErrorKind::FileTooLarge, error))?;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        // Hardened hosts insist on the last flag, and kernels before 6.3 do not know it.
        let file = fs::memfd_create(c"jitport-ring", flags | MemfdFlags::NOEXEC_SEAL)
            .or_else(|_| fs::memfd_create(c"jitport-ring", flags))
            .map_err(|errno| match errno {
                Errno::NOSYS => io::Error::new(
                    ErrorKind::Unsupported,
                    "rings need memfd_create, from Linux 3.17",
                ),
                errno => errno.into(),
            })?;
        let file = above_standard_streams(file)?;
        fs::ftruncate(&file, len as u64)?;
        fs::fcntl_add_seals(&file, SEALS)?;
        Ok((Self::map(&file, len)?, file))
    }

    /// Maps a peer's file, unless the peer could make an access to it fault.
    pub(crate) fn open(file: &OwnedFd) -> io::Result<Self> {
        let invalid = |why| io::Error::new(ErrorKind::InvalidData, why);
        if !fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SEALS)) {
            return Err(invalid("the ring's memory file is not sealed"));
        }
        // A hole punched in a file of huge pages faults if the pool has run dry.
        if fs::fstatfs(file)?.f_type != libc::TMPFS_MAGIC as fs::FsWord {
            return Err(invalid("the ring's memory file is not of ordinary pages"));
        }
        let len = usize::try_from(fs::fstat(file)?.st_size).unwrap_or(0);
        if len == 0 || !len.is_multiple_of(size_of::<Word>()) {
            return Err(invalid("the ring's memory file has an impossible size"));
        }
        Self::map(file, len)
    }

    /// A word as the kernel's futex calls take it.
    pub(crate) fn futex(&self, index: usize) -> &AtomicU32 {
        // SAFETY: that is what a `Word` is, except under loom, which never runs this module.
        unsafe { &*ptr::from_ref(&self[index]).cast() }
    }

    /// See [`Doorbell::note_in_place`](jitport_core::platform::Doorbell::note_in_place).
    pub(crate) fn note_in_place(&self, is_writing: bool, words: Range<usize>) {
        self.owner.in_use.set(is_writing, words);
    }

    fn map(file: impl AsFd, len: usize) -> io::Result<Self> {
        let (access, in_use) = (ProtFlags::READ | ProtFlags::WRITE, Arc::default());
        // SAFETY: the kernel picks addresses that are not in use. The `Mapping` takes them off the
        // list again.
        let start = unsafe {
            fork::with_mappings(|mappings| {
                mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0).inspect(|start| {
                    _ = mappings.insert(start.expose_provenance(), (len, Arc::clone(&in_use)))
                })
            })
        }?;
        let start = NonNull::new(start.cast()).expect("a mapping is never at address zero");
        let words = NonNull::slice_from_raw_parts(start, len / size_of::<Word>());
        Ok(Self { words, owner: Arc::new(Mapping { words, in_use }) })
    }
}

impl Deref for Memory {
    type Target = [Word];

    #[inline]
    fn deref(&self) -> &[Word] {
        // SAFETY: the owner keeps the words mapped, and the seals keep the file behind them. They
        // are atomics, so the peer may write them at any time.
        unsafe { self.words.as_ref() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is what `map` mapped, and no `Memory` is left to reach it. It leaves the
        // list first, so no child replaces what is mapped there next.
        unsafe {
            fork::with_mappings(|mappings| mappings.remove(&self.words.addr().get()));
            let _ = mm::munmap(self.words.as_ptr().cast(), self.words.len() * size_of::<Word>());
        }
    }
}
