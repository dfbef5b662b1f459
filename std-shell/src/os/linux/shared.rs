//! New memory that is mapped twice, and that no descriptor keeps.
//!
//! A program may close any descriptor and reuse its number, so the heap holds none. It maps shared
//! anonymous memory and has `mremap` duplicate the mapping. Valgrind and qemu-user refuse that, and
//! SELinux may refuse to execute it. They get a memory file, which is closed once it is mapped.

use std::ffi::c_void;
use std::fs::File;
use std::{mem, ptr};

use jitport_core::platform::{Access, PlatformError, Span};
use rustix::fs::{FallocateFlags, fallocate, ftruncate};
use rustix::io::retry_on_intr;
use rustix::mm::{self, MapFlags, MremapFlags};

use super::{check_file_size, file, refused};
use crate::os::unix::protection;

/// Zeros that are to be shown at two addresses. They are freed with their last view.
pub(super) enum SharedMemory {
    /// The views that have yet to be put in place.
    Anonymous([Option<Unplaced>; 2]),
    File(File),
}

impl SharedMemory {
    /// Each view starts with `access`, since `PR_SET_MDWE` lets none become executable later.
    pub(super) fn new(len: usize, access: Access) -> Result<Self, PlatformError> {
        if let Ok(views) = Unplaced::pair(len, access) {
            return Ok(Self::Anonymous(views.map(Some)));
        }
        check_file_size(len)?;
        let file = file::memory_file(&[])?;
        ftruncate(&file, len as u64).map_err(refused("ftruncate"))?;
        Ok(Self::File(file))
    }

    /// Replaces `span` with one of the two views, in one step.
    ///
    /// # Safety
    ///
    /// `span` is the caller's, and whatever uses it can bear the change. Its length and `access`
    /// are those given to [`new`](Self::new).
    pub(super) unsafe fn show_at(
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

/// A view at an address of the kernel's choosing. Made in its final place, a view that the kernel
/// refuses could leave a hole in the heap's range, for another thread's `mmap` to take.
pub(super) struct Unplaced {
    start: *mut c_void,
    len: usize,
}

impl Unplaced {
    fn pair(len: usize, access: Access) -> rustix::io::Result<[Self; 2]> {
        // SAFETY: neither call replaces anything. An old length of zero asks for a second mapping
        // of the same pages.
        unsafe {
            let start =
                mm::mmap_anonymous(ptr::null_mut(), len, protection(access), MapFlags::SHARED)?;
            let first = Self { start, len };
            let second = Self { start: mm::mremap(start, 0, len, MremapFlags::MAYMOVE)?, len };
            Ok([first, second])
        }
    }

    /// # Safety
    ///
    /// As for [`SharedMemory::show_at`].
    unsafe fn move_to(self, span: Span) -> Result<(), PlatformError> {
        let (to, flags) = (span.start().as_ptr(), MremapFlags::MAYMOVE);
        // SAFETY: the caller's promise, and nothing uses the view where it is.
        unsafe { mm::mremap_fixed(self.start, self.len, self.len, flags, to) }
            .map_err(refused("mremap"))?;
        mem::forget(self);
        Ok(())
    }
}

impl Drop for Unplaced {
    fn drop(&mut self) {
        // SAFETY: nothing else knows of the mapping.
        let _ = unsafe { mm::munmap(self.start, self.len) };
    }
}
