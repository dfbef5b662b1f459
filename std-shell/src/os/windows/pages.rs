//! Private pages, and the writable data that lies in a heap's view.

use jitport_core::platform::{Access, Addr, Pages, PlatformError, Span};
use windows_sys::Win32::System::Diagnostics::Debug::FlushInstructionCache;
use windows_sys::Win32::System::Memory::{
    MEM_DECOMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_NOACCESS, VIRTUAL_FREE_TYPE, VirtualAlloc,
    VirtualFree,
};
use windows_sys::Win32::System::Threading::{FlushProcessWriteBuffers, GetCurrentProcess};

use super::error::{refused, too_long_if_invalid};
use super::memory::{self, Region};
use super::views;
use crate::Os;
use crate::os::regions;

/// What a reservation is made of.
enum Kind {
    Private,
    View,
}

/// Reserves `len` bytes at `place`, or anywhere if that is null.
fn reserve_at(place: Addr, len: usize) -> Result<Span, PlatformError> {
    // SAFETY: a reservation never takes addresses that are in use.
    let start = unsafe { VirtualAlloc(place.as_ptr(), len, MEM_RESERVE, PAGE_NOACCESS) };
    memory::granted("VirtualAlloc", start, len)
}

/// Frees private pages, and leaves those of a view as they are. Trying is cheaper than asking.
///
/// # Safety
///
/// The pages are owned, in the sense of [`Pages`].
unsafe fn free(start: Addr, len: usize, how: VIRTUAL_FREE_TYPE) -> Result<Kind, PlatformError> {
    // SAFETY: the caller's promise.
    if unsafe { VirtualFree(start.as_ptr(), len, how) } != 0 {
        return Ok(Kind::Private);
    }
    let error = refused("VirtualFree");
    Region::at(start).filter(Region::is_in_view).map(|_| Kind::View).ok_or(error)
}

// SAFETY: the system gives each reservation its own addresses, and only spans that the caller owns
// are changed.
unsafe impl Pages for Os {
    fn page_size(&self) -> usize {
        memory::SYSTEM.page_size
    }

    fn reserve(&self, len: usize) -> Result<Span, PlatformError> {
        reserve_at(Addr::NULL, len).map_err(too_long_if_invalid)
    }

    fn reserve_within(&self, len: usize, window: Span) -> Result<Option<Span>, PlatformError> {
        memory::take_within(len, window, |place| reserve_at(place, len))
    }

    unsafe fn commit(&self, span: Span) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe {
            match free(span.start(), span.len(), MEM_DECOMMIT)? {
                Kind::Private => memory::commit(span, Access::READ_WRITE),
                Kind::View => views::open_zeroed(span),
            }
        }
    }

    unsafe fn protect(&self, span: Span, access: Access) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { memory::protect(span, access) }
    }

    unsafe fn discard(&self, span: Span) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe {
            match free(span.start(), span.len(), MEM_DECOMMIT)? {
                Kind::Private => Ok(()),
                Kind::View => views::close(span),
            }
        }
    }

    unsafe fn release(&self, span: Span) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise. A length of zero stands for the whole reservation.
        unsafe {
            match free(span.start(), 0, MEM_RELEASE)? {
                Kind::Private => Ok(()),
                Kind::View => views::unmap(span),
            }
        }
    }

    unsafe fn sync_instruction_cache(&self, span: Span) {
        // SAFETY: the span is mapped. Even x86 code needs this, where Windows on Arm translates it.
        unsafe { FlushInstructionCache(GetCurrentProcess(), span.start().as_ptr(), span.len()) };
    }

    fn sync_cores(&self) -> Result<(), PlatformError> {
        // SAFETY: this has no preconditions. It interrupts each core that runs this process.
        unsafe { FlushProcessWriteBuffers() };
        Ok(())
    }

    fn permits(&self, span: Span, access: Access) -> bool {
        regions::cover(span, |addr| {
            let region = Region::at(addr)?;
            region.access().contains(access).then(|| region.end())
        })
    }
}
