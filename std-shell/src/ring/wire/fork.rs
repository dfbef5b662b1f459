//! Keeping the child of a `fork` away from its parent's ports.
//!
//! In the child, every port's memory is replaced with private zeros before `fork` returns. So
//! nothing that the child does can reach a peer: not a drop, and not a handler that has forked and
//! then replies. Descriptors and locks are guarded by an [`Origin`].

#![allow(unsafe_code, reason = "installs a fork handler, which replaces mappings")]

use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::{io, mem, ptr};

use jitport_core::ports::ring::RingError;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::fork_locks::locked;
use crate::os::{Descriptor, generation};

struct Mappings {
    /// The [`generation`] of the process that mapped them. `None` until the fork handler is installed.
    generation: Option<u32>,
    /// The length of each, by its address.
    ports: BTreeMap<usize, usize>,
}

static MAPPINGS: Mutex<Mappings> =
    Mutex::new(Mappings { generation: None, ports: BTreeMap::new() });

/// The process that made a handle.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin(u32);

impl Origin {
    pub(crate) fn here() -> Self {
        Self(generation())
    }

    /// Fails in a forked child. `_Fork` and `clone` run no fork handlers, so this also replaces the
    /// ports' memory if that is still to do. For that reason, call it before dropping a port too.
    #[inline(always)]
    pub(crate) fn check(self) -> Result<(), RingError> {
        if self.0 == generation() {
            return Ok(());
        }
        replace_inherited();
        Err(RingError::Inherited)
    }
}

/// A [`Descriptor`] that a forked child can close but not use.
#[derive(Debug)]
pub(crate) struct OwnDescriptor {
    descriptor: Descriptor,
    origin: Origin,
}

impl OwnDescriptor {
    pub(crate) fn new(file: impl Into<OwnedFd>) -> io::Result<Self> {
        Ok(Self { descriptor: Descriptor::new(file)?, origin: Origin::here() })
    }

    /// The descriptor, if it is still ours. This costs a system call. Call it again after any wait.
    pub(crate) fn get(&self) -> Result<BorrowedFd<'_>, RingError> {
        self.origin.check()?;
        self.descriptor.get().map_err(|_| RingError::LostDescriptor)
    }

    /// [`get`](Self::get), for callers that return an [`io::Error`].
    pub(crate) fn for_io(&self) -> io::Result<BorrowedFd<'_>> {
        self.get().map_err(io::Error::other)
    }
}

/// Lends the list of this process's ports to `change`, during which no thread forks.
///
/// # Safety
///
/// `change` leaves only live mappings of ports in it.
pub(crate) unsafe fn with_mappings<R>(change: impl FnOnce(&mut BTreeMap<usize, usize>) -> R) -> R {
    // This comes first, so that the handler which changes the generation runs before ours.
    let generation = generation();
    let (is_first, outcome) = locked(&MAPPINGS, |mappings| {
        let before = mappings.generation.replace(generation);
        if before != Some(generation) {
            for (start, len) in mem::take(&mut mappings.ports) {
                // SAFETY: the list holds only live ports.
                unsafe { make_private(start, len) };
            }
        }
        (before.is_none(), change(&mut mappings.ports))
    });
    if is_first {
        // Not under the lock, since `fork` may hold the C library's own while it waits for ours.
        // SAFETY: the handler is sound to call at any time.
        let status = unsafe { libc::pthread_atfork(None, None, Some(replace_inherited)) };
        assert_eq!(status, 0, "no memory for the fork handler");
    }
    outcome
}

#[cold]
extern "C" fn replace_inherited() {
    // SAFETY: this changes nothing in the list.
    unsafe { with_mappings(|_| ()) }
}

/// # Safety
///
/// The range is a port's, whose words the peer may change at any time anyway.
unsafe fn make_private(start: usize, len: usize) {
    let (start, access) = (ptr::without_provenance_mut(start), ProtFlags::READ | ProtFlags::WRITE);
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
    // SAFETY: the caller's promise.
    unsafe {
        if mm::mmap_anonymous(start, len, access, flags).is_err() {
            // A fault in the child is better than a write to the parent's port.
            let _ = mm::mprotect(start, len, MprotectFlags::empty());
        }
    }
}
