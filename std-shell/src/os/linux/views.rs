//! Two views of a memory file.

use std::ffi::c_void;
use std::fs::File;
use std::mem::ManuallyDrop;

use jitport_core::platform::{Access, Pages, PlatformError, SecondView, Span, Views};
use rustix::fs::{FallocateFlags, fallocate, fstat, ftruncate};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{self, Advice, MapFlags};
use rustix::process::{Resource, getrlimit};

use super::key::{Key, with_switch_on};
use super::pages::HUGE_PAGE;
use super::{Os, check_file_size, file, refused};
use crate::os::unix::protection;

/// `MADV_COLLAPSE`, from Linux 6.1.
const COLLAPSE: i32 = 25;

/// The memory file of a heap.
#[derive(Debug)]
pub struct MemoryFile {
    file: ManuallyDrop<File>,
    identity: (u64, u64),
    len: usize,
}

fn identity(file: &File) -> rustix::io::Result<(u64, u64)> {
    fstat(file).map(|status| (status.st_dev, status.st_ino))
}

impl Drop for MemoryFile {
    fn drop(&mut self) {
        // A forked daemon closes all that it inherited, and then the number is someone else's.
        if identity(&self.file) == Ok(self.identity) {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

impl MemoryFile {
    /// # Safety
    ///
    /// `span` is the caller's, and whatever uses it can bear the change.
    unsafe fn map(&self, offset: usize, span: Span, access: Access) -> Result<(), PlatformError> {
        let (start, flags) = (span.start().as_ptr(), MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: the caller's promise.
        unsafe {
            mm::mmap(start, span.len(), protection(access), flags, &*self.file, offset as u64)
        }
        .map(drop)
        .map_err(refused("mmap"))
    }

    /// Maps the alias, and backs it with memory.
    ///
    /// # Safety
    ///
    /// The alias is owned, in the sense of [`Pages`].
    unsafe fn map_alias(&mut self, views: Views) -> Result<(), PlatformError> {
        let Views { offset, alias, .. } = views;
        let end = offset + alias.len();
        if end > self.len {
            check_file_size(end)?;
            ftruncate(&*self.file, end as u64).map_err(refused("ftruncate"))?;
            self.len = end;
        }
        // SAFETY: the caller's promise.
        unsafe {
            if views.guarded {
                self.map(offset, alias, Access::empty())?;
                Key::get()?.guard(alias)?;
            } else {
                self.map(offset, alias, Access::READ_WRITE)?;
            }
        }
        with_switch_on(|| self.back(offset, alias))
    }

    /// Takes the page faults of `alias` in one go, with an error in place of `SIGBUS`.
    fn back(&self, offset: usize, alias: Span) -> Result<(), PlatformError> {
        try_huge_pages(alias);
        match populate(alias, Advice::LinuxPopulateWrite) {
            // Kernels before 5.14 do not know the advice.
            Err(Errno::INVAL) => self.allocate(FallocateFlags::empty(), offset, alias.len()),
            Err(Errno::FAULT) => Err(refused("madvise")(Errno::NOMEM)),
            outcome => outcome.map_err(refused("madvise")),
        }
    }

    fn allocate(
        &self,
        mode: FallocateFlags,
        offset: usize,
        len: usize,
    ) -> Result<(), PlatformError> {
        retry_on_intr(|| fallocate(&*self.file, mode, offset as u64, len as u64))
            .map_err(refused("fallocate"))
    }
}

fn populate(span: Span, advice: Advice) -> rustix::io::Result<()> {
    // SAFETY: populating changes no contents.
    retry_on_intr(|| unsafe { mm::madvise(span.start().as_ptr(), span.len(), advice) })
}

/// Makes a huge page of each one that ends in `alias`, whatever the default for memory files is.
/// It costs a sixth of the small pages that it replaces, which serve if the kernel declines.
fn try_huge_pages(alias: Span) {
    let ends = (alias.start().get() + 1).next_multiple_of(HUGE_PAGE as u64)..=alias.end().get();
    for end in ends.step_by(HUGE_PAGE) {
        let before_end = |len: usize| (end as usize - len) as *mut c_void;
        let page_size = Os.page_size();
        // SAFETY: neither advice changes any contents. The kernel collapses only what is all one
        // mapping, and not wholly empty.
        unsafe {
            let _ = mm::madvise(before_end(page_size), page_size, Advice::LinuxPopulateWrite);
            libc::madvise(before_end(HUGE_PAGE), HUGE_PAGE, COLLAPSE);
        }
    }
}

// SAFETY: both views are shared mappings of the same part of the file.
unsafe impl SecondView for Os {
    type File = MemoryFile;

    fn max_file_len(&self) -> usize {
        let limit = getrlimit(Resource::Fsize).current;
        limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
    }

    fn create_file(&self) -> Result<MemoryFile, PlatformError> {
        let file = file::memory_file(&[])?;
        let identity = identity(&file).map_err(refused("fstat"))?;
        Ok(MemoryFile { file: ManuallyDrop::new(file), identity, len: 0 })
    }

    unsafe fn map_views(&self, file: &mut MemoryFile, views: Views) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe {
            file.map_alias(views)?;
            file.map(views.offset, views.main, views.access)?;
        }
        // This only saves faults: the memory is there.
        let _ = populate(views.main, Advice::LinuxPopulateRead);
        Ok(())
    }

    unsafe fn move_views(&self, file: &mut MemoryFile, views: Views) -> Result<(), PlatformError> {
        let Views { offset, main, access, alias, .. } = views;
        // SAFETY: nothing uses the alias. The kernel replaces the main view in one step, with the
        // same bytes, so threads that run it only see a page fault.
        unsafe {
            file.map_alias(views)?;
            let (from, to) = (main.start().as_ptr::<u8>(), alias.start().as_ptr::<u8>());
            with_switch_on(|| {
                to.copy_from_nonoverlapping(from, main.len());
                // Before the mapping, since other threads run the copy from then on. The kernel
                // does this only for a page that it has never mapped executable, large or small.
                self.sync_instruction_cache(alias);
            });
            file.map(offset, main, access)
        }
    }

    unsafe fn unmap_views(
        &self,
        file: Option<&mut MemoryFile>,
        views: Views,
    ) -> Result<(), PlatformError> {
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // SAFETY: the caller's promise.
        let unmapped = unsafe { self.discard(views.main).and(self.discard(views.alias)) };
        file.map_or(Ok(()), |file| file.allocate(hole, views.offset, views.main.len()))
            .and(unmapped)
    }
}
