//! Memory that this process shares with its executors.
//!
//! A buffer is an anonymous file, sealed so that no executor can shrink it and make our accesses
//! fault. It travels as a descriptor on a socket that the launcher has handed down for that.

#![allow(unsafe_code, reason = "maps a file")]

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicUsize};
use std::{fmt, slice};

use jitport_core::connection::sps::DecodeError;
use jitport_core::platform::{Addr, Span};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use super::{ControllerError, Remote};
use crate::executor::isolation::protocol::names;
use crate::os::{Descriptor, check_file_size, generation, lock};

/// Bytes that executors read in place, and cannot change. It dereferences to them.
///
/// It starts as zeros at a page boundary, holds a descriptor, and outlives any executor. In the
/// child of a `fork` it is still the parent's, and using it panics.
pub struct InputBuffer(Memory);

/// Bytes that both this process and its executors read and write.
///
/// An executor may change them at any time, so they are never lent as a slice. It starts as zeros
/// at a page boundary, holds a descriptor, and outlives any executor. In the child of a `fork` it is
/// still the parent's, and using it panics.
pub struct SharedBuffer(Memory);

/// A buffer as one executor has it, until this is dropped.
///
/// The executor maps whole pages, between two guard pages where any access faults. Pages that it
/// reads or writes count against its [memory limit](super::Options::max_memory).
#[derive(Debug)]
#[must_use = "dropping it unmaps the buffer"]
pub struct Mapping {
    remote: Remote,
    span: Span,
}

impl InputBuffer {
    /// A buffer of `len` bytes.
    ///
    /// # Errors
    ///
    /// If there is no memory or descriptor for it, or Linux is older than 5.1.
    pub fn new(len: usize) -> io::Result<Self> {
        Memory::new(len, SealFlags::FUTURE_WRITE).map(Self)
    }

    /// Maps it in `executor`, read-only.
    ///
    /// # Errors
    ///
    /// If that is not jitport's, or no [`Launcher`](super::Launcher) has started it.
    pub fn share(&self, executor: &Remote) -> Result<Mapping, ControllerError> {
        self.0.share(executor, false)
    }
}

impl Deref for InputBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the seal leaves this mapping as the only way to change the file.
        unsafe { self.0.bytes().as_ref() }
    }
}

impl DerefMut for InputBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and this is its only owner.
        unsafe { self.0.bytes().as_mut() }
    }
}

impl SharedBuffer {
    /// A buffer of `len` bytes.
    ///
    /// # Errors
    ///
    /// If there is no memory or descriptor for it.
    pub fn new(len: usize) -> io::Result<Self> {
        Memory::new(len, SealFlags::empty()).map(Self)
    }

    /// Maps it in `executor`, readable and writable.
    ///
    /// # Errors
    ///
    /// If that is not jitport's, or no [`Launcher`](super::Launcher) has started it.
    pub fn share(&self, executor: &Remote) -> Result<Mapping, ControllerError> {
        self.0.share(executor, true)
    }

    /// Its bytes here, for use in place.
    pub fn as_ptr(&self) -> NonNull<[u8]> {
        self.0.bytes()
    }

    /// Fills `bytes` from `offset` on.
    ///
    /// # Panics
    ///
    /// If they go past the end.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        let (head, words, tail) = self.atomics(offset, bytes.len());
        let (to_head, rest) = bytes.split_at_mut(head.len());
        let (to_words, to_tail) = rest.as_chunks_mut();
        to_words
            .iter_mut()
            .zip(words)
            .for_each(|(to, from)| *to = from.load(Relaxed).to_ne_bytes());
        let edges = to_head.iter_mut().zip(head).chain(to_tail.iter_mut().zip(tail));
        edges.for_each(|(to, from)| *to = from.load(Relaxed));
    }

    /// Copies `bytes` to `offset`.
    ///
    /// # Panics
    ///
    /// If they go past the end.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        let (head, words, tail) = self.atomics(offset, bytes.len());
        let (from_head, rest) = bytes.split_at(head.len());
        let (from_words, from_tail) = rest.as_chunks();
        let words = words.iter().zip(from_words);
        words.for_each(|(to, &from)| to.store(usize::from_ne_bytes(from), Relaxed));
        let edges = head.iter().zip(from_head).chain(tail.iter().zip(from_tail));
        edges.for_each(|(to, &from)| to.store(from, Relaxed));
    }

    fn atomics(&self, offset: usize, len: usize) -> (&[AtomicU8], &[AtomicUsize], &[AtomicU8]) {
        let all = self.0.bytes();
        // SAFETY: the bytes are mapped, and atomics may change at any time. Accesses of different
        // sizes never race in this process, since a write has the buffer to itself.
        unsafe {
            slice::from_raw_parts(all.as_ptr().cast::<AtomicU8>(), all.len())[offset..][..len]
                .align_to()
        }
    }
}

impl fmt::Debug for InputBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "InputBuffer({} bytes)", self.0.bytes.len())
    }
}

impl fmt::Debug for SharedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedBuffer({} bytes)", self.0.bytes.len())
    }
}

impl Mapping {
    /// Where the executor has the buffer. Keep the mapping while you wait for a call that uses that.
    ///
    /// # Errors
    ///
    /// If the executor has ended. Share the buffer with the next one.
    pub fn addr(&self) -> Result<Addr, ControllerError> {
        self.remote.check().map(|()| self.span.start())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.remote.check_process().is_ok() {
            let (remote, span) = (self.remote.clone(), self.span);
            self.remote.session().orphans.after(move || remote.call_and_forget(names::UNMAP, span));
        }
    }
}

/// A sealed file, and our mapping of it. Even an empty one maps a byte, to have an address.
struct Memory {
    file: Descriptor,
    bytes: NonNull<[u8]>,
    /// The [`generation`] of the process that made it.
    owner: u32,
}

// SAFETY: it owns the mapping, which any thread may use or unmap.
unsafe impl Send for Memory {}
// SAFETY: a shared reference only reads.
unsafe impl Sync for Memory {}

impl Memory {
    fn new(len: usize, more_seals: SealFlags) -> io::Result<Self> {
        check_file_size(len).map_err(|error| io::Error::new(io::ErrorKind::FileTooLarge, error))?;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        // Hardened hosts insist on the last flag, and kernels before 6.3 do not know it.
        let file = fs::memfd_create(c"jitport-buffer", flags | MemfdFlags::NOEXEC_SEAL)
            .or_else(|_| fs::memfd_create(c"jitport-buffer", flags))?;
        let (file, access) = (Descriptor::new(file)?, ProtFlags::READ | ProtFlags::WRITE);
        fs::ftruncate(file.get()?, len.max(1) as u64)?;
        // SAFETY: the kernel picks addresses that are not in use.
        let start = unsafe {
            mm::mmap(ptr::null_mut(), len.max(1), access, MapFlags::SHARED, file.get()?, 0)
        }?;
        let start = NonNull::new(start.cast()).expect("a mapping is never at address zero");
        let this =
            Self { file, bytes: NonNull::slice_from_raw_parts(start, len), owner: generation() };
        let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL | more_seals;
        fs::fcntl_add_seals(this.file.get()?, seals).map_err(|error| {
            let why = format!("cannot seal a buffer, which needs Linux 5.1: {error}");
            io::Error::new(error.kind(), why)
        })?;
        Ok(this)
    }

    /// A forked child would change the bytes under its parent's references.
    fn bytes(&self) -> NonNull<[u8]> {
        assert!(self.owner == generation(), "the buffer belongs to the parent of this process");
        self.bytes
    }

    fn share(&self, remote: &Remote, is_writable: bool) -> Result<Mapping, ControllerError> {
        remote.check()?;
        // The lock is held for the call too, so that files arrive in the order of their calls.
        let socket = lock(&remote.session().file_socket);
        let socket = socket.as_ref().ok_or(ControllerError::Unsupported("shared buffers"))?;
        let (files, len) = ([self.file.get()?], self.bytes().len().max(1));
        let inode: u64 = fs::fstat(files[0]).map_err(io::Error::from)?.st_ino;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let sent = sendmsg(socket.get()?, &[IoSlice::new(&[0])], &mut control, flags);
        // If the executor has died, the call says so better than a broken pipe does.
        let start = match remote.call_for_expected(names::MAP, (inode, len as u64, is_writable)) {
            Err(ControllerError::Failed(_)) if let Err(error) = sent => {
                Err(io::Error::from(error))?
            }
            answer => answer?,
        };
        let span =
            Span::new(start, len).ok_or(DecodeError::Invalid("a buffer that wraps around"))?;
        remote.note_footprint([span]);
        Ok(Mapping { remote: remote.clone(), span })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: this is what `new` mapped, and nothing borrows it any more.
        let _ = unsafe { mm::munmap(self.bytes.as_ptr().cast(), self.bytes.len().max(1)) };
    }
}

impl Remote {
    /// Has the executor take over its end of the socket that carries buffers, if it knows how.
    pub(super) fn offer_file_socket(
        &self,
        ours: OwnedFd,
        theirs: OwnedFd,
    ) -> Result<(), ControllerError> {
        let Some(adopt) = self.symbol(names::ADOPT) else { return Ok(()) };
        let inode: u64 = fs::fstat(theirs.as_fd()).map_err(io::Error::from)?.st_ino;
        if self.call(adopt, (theirs.as_raw_fd(), inode))? {
            *lock(&self.session().file_socket) = Some(Descriptor::new(ours)?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded::seeded;

    #[test]
    fn whoever_gets_the_file_cannot_shrink_it_or_change_an_input() {
        let (input, shared) = (InputBuffer::new(4096).unwrap(), SharedBuffer::new(4096).unwrap());
        for (memory, is_writable) in [(&input.0, false), (&shared.0, true)] {
            let file = memory.file.get().unwrap();
            assert!(fs::ftruncate(file, 0).is_err());
            assert_eq!(rustix::io::pwrite(file, &[1], 0).is_ok(), is_writable);
            let hole = fs::FallocateFlags::PUNCH_HOLE | fs::FallocateFlags::KEEP_SIZE;
            assert_eq!(fs::fallocate(file, hole, 0, 4096).is_ok(), is_writable);
            // SAFETY: the mapping is new, and only its access changes before it goes.
            unsafe {
                let view = mm::mmap(ptr::null_mut(), 1, ProtFlags::READ, MapFlags::SHARED, file, 0);
                let view = view.unwrap();
                assert_eq!(mm::mprotect(view, 1, mm::MprotectFlags::WRITE).is_ok(), is_writable);
                mm::munmap(view, 1).unwrap();
            }
        }
    }

    #[test]
    fn a_forked_child_cannot_change_its_parents_bytes() {
        let mut input = InputBuffer::new(1).unwrap();
        // What a fork does to it.
        input.0.owner = generation().wrapping_sub(1);
        assert!(std::panic::catch_unwind(move || input[0] = 1).is_err());
    }

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn copies_at_any_offset_match_those_of_a_vector(
            steps in prop::collection::vec((0..40usize, any::<[u8; 24]>(), 0..=24usize), 1..9),
        ) {
            let (mut buffer, mut model) = (SharedBuffer::new(64).unwrap(), [0; 64]);
            for (offset, bytes, len) in steps {
                buffer.write(offset, &bytes[..len]);
                model[offset..][..len].copy_from_slice(&bytes[..len]);
                let mut seen = vec![0; 64 - len];
                buffer.read(len, &mut seen);
                prop_assert_eq!(&seen, &model[len..]);
            }
        }
    }
}
