//! Memory that is mapped twice, without keeping a file descriptor open.
//!
//! A program may close any descriptor and reuse its number, so the heap holds none. It maps shared
//! anonymous memory and has `mremap` duplicate the mapping. Valgrind and qemu-user refuse that, and
//! SELinux may refuse to execute it. They get a memory file, which is closed once it is mapped.

use std::ffi::c_void;
use std::fs::File;
use std::mem::{self, ManuallyDrop};
use std::ptr;

use jitport_core::platform::{Access, PlatformError, Span};
use rustix::fs::{FallocateFlags, fallocate, ftruncate};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{self, Advice, MapFlags, MremapFlags};

use super::{check_file_size, file, refused};
use crate::os::unix::protection;

/// Zeroed memory that is to be mapped at two addresses. The kernel frees it with its last view.
pub(super) enum SharedMemory {
    /// The views that have yet to be put in place.
    Anonymous([Option<TemporaryView>; 2]),
    File(File),
}

impl SharedMemory {
    /// Each view starts with `access`, since `PR_SET_MDWE` lets none become executable later.
    ///
    /// The object is made up to `spare` bytes longer, for [`following`](Self::following) to map
    /// later. Those bytes take no memory yet. Their number is the second result.
    pub(super) fn new(
        len: usize,
        spare: usize,
        access: Access,
    ) -> Result<(Self, usize), PlatformError> {
        let anonymous = |spare| Ok((TemporaryView::new(len, spare, access)?.doubled()?, spare));
        let outcome =
            anonymous(spare).or_else(|e: Errno| if spare > 0 { anonymous(0) } else { Err(e) });
        if let Ok(memory) = outcome {
            return Ok(memory);
        }
        check_file_size(len)?;
        let file = file::memory_file(&[])?;
        ftruncate(&file, len as u64).map_err(refused("ftruncate"))?;
        Ok((Self::File(file), 0))
    }

    /// The next `len` bytes of the object that `view` maps, with the same access. Mapped just after
    /// the earlier views, they merge with those and cost no further mapping.
    ///
    /// # Safety
    ///
    /// `view` is the caller's, and at least `len` spare bytes follow it.
    pub(super) unsafe fn following(view: Span, len: usize) -> Option<Self> {
        let page_size = rustix::param::page_size();
        let last_page = view.split_at(view.len() - page_size).1.start().as_ptr();
        // SAFETY: the caller's promise.
        let longer = unsafe { TemporaryView::duplicate(last_page, page_size + len) }.ok()?;
        longer.split_at(page_size).1.doubled().ok()
    }

    /// Replaces `span` with one of the two views, in one step.
    ///
    /// # Safety
    ///
    /// `span` is the caller's, and whatever uses it can bear the change. Its length and `access`
    /// are those given to [`new`](Self::new).
    pub(super) unsafe fn map_at(
        &mut self,
        span: Span,
        access: Access,
    ) -> Result<(), PlatformError> {
        match self {
            Self::Anonymous(views) => {
                let view = views.iter_mut().find_map(Option::take).expect("there are two views");
                // SAFETY: the caller's promise.
                unsafe { view.move_to(span) }
            }
            Self::File(file) => {
                let (start, flags) = (span.start().as_ptr(), MapFlags::SHARED | MapFlags::FIXED);
                // SAFETY: the caller's promise.
                unsafe { mm::mmap(start, span.len(), protection(access), flags, &*file, 0) }
                    .map(drop)
                    .map_err(refused("mmap"))
            }
        }
    }

    /// Makes sure that touching the first `len` bytes cannot raise `SIGBUS`.
    pub(super) fn allocate(&self, len: usize) -> Result<(), PlatformError> {
        match self {
            // All of it was counted against the commit limit when it was made.
            Self::Anonymous(_) => Ok(()),
            Self::File(file) => {
                retry_on_intr(|| fallocate(file, FallocateFlags::empty(), 0, len as u64))
                    .map_err(refused("fallocate"))
            }
        }
    }
}

/// A view at an address of the kernel's choosing, to be moved later. If it were mapped straight
/// into place, a refusal could leave a hole in the heap's range, for another thread's `mmap` to
/// take.
pub(super) struct TemporaryView {
    start: *mut c_void,
    len: usize,
}

impl TemporaryView {
    fn new(len: usize, spare: usize, access: Access) -> rustix::io::Result<Self> {
        let (whole, access) = (len + spare, protection(access));
        // SAFETY: the kernel picks addresses that are not in use.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), whole, access, MapFlags::SHARED) }?;
        let view = Self { start, len: whole };
        if spare == 0 {
            return Ok(view);
        }
        // After `mlockall` the spare bytes have taken memory, and the kernel refuses this.
        // SAFETY: the mapping is new.
        unsafe { mm::madvise(start, whole, Advice::LinuxDontNeed) }?;
        Ok(view.split_at(len).0)
    }

    /// A new view of the `len` bytes of shared memory from the one that `start` shows.
    ///
    /// # Safety
    ///
    /// `start` is a page of the caller's.
    unsafe fn duplicate(start: *mut c_void, len: usize) -> rustix::io::Result<Self> {
        // SAFETY: with an old length of zero, the call leaves the old mapping as it is.
        Ok(Self { start: unsafe { mm::mremap(start, 0, len, MremapFlags::MAYMOVE) }?, len })
    }

    fn doubled(self) -> rustix::io::Result<SharedMemory> {
        // SAFETY: the view is this value's.
        let second = unsafe { Self::duplicate(self.start, self.len) }?;
        Ok(SharedMemory::Anonymous([Some(self), Some(second)]))
    }

    fn split_at(self, len: usize) -> (Self, Self) {
        let Self { start, len: whole } = *ManuallyDrop::new(self);
        (Self { start, len }, Self { start: start.wrapping_byte_add(len), len: whole - len })
    }

    /// # Safety
    ///
    /// As for [`SharedMemory::map_at`].
    unsafe fn move_to(self, span: Span) -> Result<(), PlatformError> {
        let (to, flags) = (span.start().as_ptr(), MremapFlags::MAYMOVE);
        // SAFETY: the caller's promise, and nothing uses the view where it is.
        unsafe { mm::mremap_fixed(self.start, self.len, self.len, flags, to) }
            .map_err(refused("mremap"))?;
        mem::forget(self);
        Ok(())
    }
}

impl Drop for TemporaryView {
    fn drop(&mut self) {
        // SAFETY: nothing else knows of the mapping.
        let _ = unsafe { mm::munmap(self.start, self.len) };
    }
}
