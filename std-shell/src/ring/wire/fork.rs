//! Keeping the child of a `fork` away from its parent's ports.
//!
//! In the child, every port's memory is replaced with private zeros before `fork` returns,
//! apart from the loans that are [`InUse`], which keep their bytes. So nothing that the child does
//! can reach a peer: not a drop, and not a handler that has forked and then replies. Descriptors and
//! locks are guarded by an [`Origin`].

#![allow(unsafe_code, reason = "installs a fork handler, which replaces mappings")]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};
use std::{io, mem, ptr, slice};

use jitport_core::ports::ring::RingError;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use super::in_use::{Copies, InUse};
use crate::fork_locks::locked;
use crate::os::{Descriptor, generation};

struct Mappings {
    /// The [`generation`] of the process that mapped them. `None` until the fork handler is installed.
    generation: Option<u32>,
    ports: Ports,
}

/// The length of each mapping and its loans, by its address, whose provenance is exposed.
type Ports = BTreeMap<usize, (usize, Arc<InUse>)>;

/// The result of [`InUse::copy`] for each mapping, by its address.
type Snapshot = BTreeMap<usize, Option<Copies>>;

thread_local! {
    // It has no destructor, so it works while a thread ends.
    static BEFORE_FORK: Cell<ManuallyDrop<Snapshot>> =
        const { Cell::new(ManuallyDrop::new(Snapshot::new())) };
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
pub(super) unsafe fn with_mappings<R>(change: impl FnOnce(&mut Ports) -> R) -> R {
    // This comes first, so that the handler which changes the generation runs before ours.
    let generation = generation();
    let (is_first, outcome) = locked(&MAPPINGS, |mappings| {
        let before = mappings.generation.replace(generation);
        if before != Some(generation) {
            let mut snapshot = replace_snapshot(Snapshot::new());
            for (start, (len, in_use)) in mem::take(&mut mappings.ports) {
                // SAFETY: the list holds only live ports.
                unsafe {
                    // Without fork handlers there is no snapshot, and the memory is still shared.
                    let port = words(start, len);
                    make_private(
                        port,
                        snapshot.remove(&start).unwrap_or_else(|| in_use.copy(port)),
                    );
                }
            }
        }
        (before.is_none(), change(&mut mappings.ports))
    });
    if is_first {
        // Not under the lock, since `fork` may hold the C library's own while it waits for ours.
        // SAFETY: the handlers are sound to call at any time. The first runs before the one that
        // locks out `locked`, which was registered as the library loaded.
        let status = unsafe {
            libc::pthread_atfork(Some(copy_loans), Some(drop_copies), Some(replace_inherited))
        };
        assert_eq!(status, 0, "no memory for the fork handler");
    }
    outcome
}

extern "C" fn copy_loans() {
    // SAFETY: this changes nothing in the list, which holds only live ports.
    let snapshot = unsafe {
        with_mappings(|ports| {
            let lending = ports.iter().filter(|(_, (_, in_use))| in_use.any());
            lending
                .map(|(&start, (len, in_use))| (start, in_use.copy(words(start, *len))))
                .collect()
        })
    };
    replace_snapshot(snapshot);
}

extern "C" fn drop_copies() {
    replace_snapshot(Snapshot::new());
}

fn replace_snapshot(new: Snapshot) -> Snapshot {
    ManuallyDrop::into_inner(BEFORE_FORK.replace(ManuallyDrop::new(new)))
}

#[cold]
extern "C" fn replace_inherited() {
    // SAFETY: this changes nothing in the list.
    unsafe { with_mappings(|_| ()) }
}

/// # Safety
///
/// The range is a port's, which stays mapped for as long as the result is used.
unsafe fn words<'a>(start: usize, len: usize) -> &'a [AtomicU32] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(start), len / size_of::<u32>()) }
}

/// # Safety
///
/// `port` is the whole of a port's mapping, whose words the peer may change at any time anyway.
unsafe fn make_private(port: &[AtomicU32], loans: Option<Copies>) {
    let (start, len) = (port.as_ptr().cast_mut().cast(), size_of_val(port));
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
    // SAFETY: the caller's promise.
    unsafe {
        match loans {
            Some(loans) if mm::mmap_anonymous(start, len, access, flags).is_ok() => {
                loans.restore(port)
            }
            // A fault in the child is better than a wrong loan, or a write to the parent's port.
            _ => _ = mm::mprotect(start, len, MprotectFlags::empty()),
        }
    }
}
