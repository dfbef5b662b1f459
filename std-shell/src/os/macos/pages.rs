//! Private, anonymous pages.

use std::ffi::c_void;

use jitport_core::platform::{
    Access, Addr, Lanes, Pages, PlatformError, SecondView, Span, WriteSwitch,
};

use super::{refused, task};
use crate::Os;
use crate::os::regions;
use crate::os::unix::{mapping, protection};

unsafe extern "C" {
    fn sys_icache_invalidate(start: *mut c_void, len: usize);
}

// SAFETY: each mapping gets addresses of its own, and only what the caller owns is replaced.
unsafe impl Pages for Os {
    fn page_size(&self) -> usize {
        rustix::param::page_size()
    }

    fn reserve(&self, len: usize) -> Result<Span, PlatformError> {
        mapping::reserve(Addr::NULL, len)
    }

    fn reserve_within(&self, len: usize, window: Span) -> Result<Option<Span>, PlatformError> {
        mapping::reserve_within(len, window)
    }

    unsafe fn commit(&self, span: Span) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { mapping::replace(span, Access::READ_WRITE) }
    }

    unsafe fn protect(&self, span: Span, access: Access) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { mapping::protect(span, access) }.map_err(refused("mprotect"))
    }

    unsafe fn discard(&self, span: Span) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { mapping::replace(span, Access::empty()) }
    }

    fn code_needs_readable_prefix(&self) -> bool {
        true
    }

    unsafe fn discard_to_zeros(&self, span: Span) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { mapping::replace(span, Access::READ) }
    }

    unsafe fn release(&self, span: Span) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { mapping::unmap(span) }
    }

    unsafe fn truncate(&self, reservation: Span, len: usize) -> Result<Span, PlatformError> {
        let (kept, rest) = reservation.split_at(len);
        // SAFETY: the caller's promise.
        unsafe { mapping::unmap(rest) }.map(|()| kept)
    }

    unsafe fn sync_instruction_cache(&self, span: Span) {
        // SAFETY: the span is mapped and readable.
        unsafe { sys_icache_invalidate(span.start().as_ptr(), span.len()) }
    }

    fn sync_cores(&self) -> Result<(), PlatformError> {
        task::interrupt_every_thread()
    }

    fn hold_off_forks<R>(&self, operation: impl FnOnce() -> R) -> R {
        self.enter(|_| operation())
    }

    fn permits(&self, span: Span, access: Access) -> bool {
        regions::cover(span, |addr| {
            let (end, allowed) = task::region_at(addr)?;
            allowed.contains(protection(access)).then_some(end)
        })
    }
}

// With no second view and no write switch, a heap is left with `Strategy::FlippedPages`.
// SAFETY: the defaults refuse.
unsafe impl SecondView for Os {
    type File = std::convert::Infallible;
}

// SAFETY: the defaults refuse.
unsafe impl WriteSwitch for Os {}
