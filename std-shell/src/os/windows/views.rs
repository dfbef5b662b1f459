//! Two views of a section of the paging file.
//!
//! Without the placeholders of recent systems, which Wine 8 lacks, a view cannot take the place of
//! reserved pages: another thread could get them in between. So a heap's range is one view from the
//! start, of a section whose pages are committed as they are needed.

use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::ptr;

use jitport_core::platform::{Access, Addr, PlatformError, SecondView, Span, Views, WriteSwitch};
use windows_sys::Win32::Foundation::INVALID_HANDLE_VALUE;
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, FILE_MAP, FILE_MAP_EXECUTE, FILE_MAP_WRITE, MEM_RESET,
    MEMORY_MAPPED_VIEW_ADDRESS, MapViewOfFileEx, PAGE_EXECUTE_READWRITE, PAGE_NOACCESS,
    SEC_RESERVE, UnmapViewOfFile, VirtualAlloc, VirtualUnlock,
};

use super::error::refused;
use super::memory;
use crate::Os;

/// An unnamed section with no page committed. Its views keep it alive.
struct Section {
    handle: OwnedHandle,
    len: usize,
}

impl Section {
    fn new(len: usize) -> Result<Self, PlatformError> {
        // Wine 8 cannot commit the last page of a view, so there is one to spare.
        let size = len as u64 + memory::SYSTEM.page_size as u64;
        let (high, low) = ((size >> 32) as u32, size as u32);
        let flags = PAGE_EXECUTE_READWRITE | SEC_RESERVE;
        // SAFETY: this file stands for the paging file, and both pointers may be null.
        let handle = unsafe {
            CreateFileMappingW(INVALID_HANDLE_VALUE, ptr::null(), flags, high, low, ptr::null())
        };
        if handle.is_null() {
            return Err(refused("CreateFileMappingW"));
        }
        // SAFETY: the handle is new.
        Ok(Self { handle: unsafe { OwnedHandle::from_raw_handle(handle) }, len })
    }

    /// Maps all of it at `place`, or anywhere if that is null. No page can get more than `rights`.
    fn map(&self, place: Addr, rights: FILE_MAP) -> Result<Span, PlatformError> {
        let section = self.handle.as_raw_handle();
        // SAFETY: a view never takes addresses that are in use.
        let view = unsafe { MapViewOfFileEx(section, rights, 0, 0, 0, place.as_ptr()) };
        memory::granted("MapViewOfFileEx", view.Value, self.len)
    }
}

/// Makes part of a view writable and zero.
///
/// # Safety
///
/// `span` is owned, in the sense of [`Pages`](jitport_core::platform::Pages).
pub(super) unsafe fn open_zeroed(span: Span) -> Result<(), PlatformError> {
    // SAFETY: the caller's promise. Pages that were committed before may hold anything.
    unsafe {
        memory::commit(span, Access::READ_WRITE)?;
        memory::protect(span, Access::READ_WRITE)?;
        span.start().as_ptr::<u8>().write_bytes(0, span.len());
    }
    Ok(())
}

/// Takes the access to part of a view away, and lets the system reuse its memory. A section's pages
/// cannot be decommitted, so they still count against the commit limit.
///
/// # Safety
///
/// As for [`open_zeroed`].
pub(super) unsafe fn close(span: Span) -> Result<(), PlatformError> {
    let start = span.start().as_ptr();
    // SAFETY: the caller's promise. The first two calls are hints: that the contents are not worth
    // paging out, and, since the pages are not locked, that they should leave the working set.
    unsafe {
        VirtualAlloc(start, span.len(), MEM_RESET, PAGE_NOACCESS);
        VirtualUnlock(start, span.len());
        memory::protect(span, Access::empty())
    }
}

/// # Safety
///
/// `view` is a whole one of the caller's, and is not used again.
pub(super) unsafe fn unmap(view: Span) -> Result<(), PlatformError> {
    // SAFETY: the caller's promise.
    match unsafe { UnmapViewOfFile(MEMORY_MAPPED_VIEW_ADDRESS { Value: view.start().as_ptr() }) } {
        0 => Err(refused("UnmapViewOfFile")),
        _ => Ok(()),
    }
}

// SAFETY: both reservations of a pair are views of all of one section.
unsafe impl SecondView for Os {
    /// The views are all there is to it.
    type File = ();

    const RESERVES_PAIRS: bool = true;

    fn reserve_pair(
        &self,
        len: usize,
        window: Option<Span>,
    ) -> Result<Option<[Span; 2]>, PlatformError> {
        let section = Section::new(len)?;
        // Code and writable data share this view, on pages that are never both.
        let main_at = |place| section.map(place, FILE_MAP_WRITE | FILE_MAP_EXECUTE);
        let main = match window {
            Some(window) => memory::take_within(len, window, main_at)?,
            None => Some(main_at(Addr::NULL)?),
        };
        let Some(main) = main else { return Ok(None) };
        // SAFETY: the view is new, so nothing uses it.
        let undo = |_: &PlatformError| _ = unsafe { unmap(main) };
        Ok(Some([main, section.map(Addr::NULL, FILE_MAP_WRITE).inspect_err(undo)?]))
    }

    fn create_file(&self) -> Result<(), PlatformError> {
        Ok(())
    }

    unsafe fn map_views(&self, (): &mut (), views: Views) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe {
            // This comes first. A page that is committed through one view shows in the other with
            // all the rights of that view.
            memory::commit(views.main, Access::empty())?;
            open_zeroed(views.alias)?;
            memory::protect(views.main, views.access)
        }
    }

    unsafe fn unmap_views(&self, _: Option<&mut ()>, views: Views) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { close(views.main).and(close(views.alias)) }
    }
}

// SAFETY: the defaults refuse.
unsafe impl WriteSwitch for Os {}
