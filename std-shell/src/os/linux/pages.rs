//! Private, anonymous pages.

use std::ffi::c_void;
use std::slice;

use jitport_core::platform::{Access, Addr, Lanes, Pages, PlatformError, Span};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::{Barrier, Os, access_check, file, refused};
use crate::os::unix::mapping::{self, LAZY};
use crate::os::unix::protection;

pub(super) const HUGE_PAGE: usize = 2 << 20;

/// Puts untouched pages in the place of `span`.
///
/// # Safety
///
/// `span` is owned, in the sense of [`Pages`].
unsafe fn replace(span: Span, access: Access) -> Result<(), PlatformError> {
    access_check::note(span, access);
    // SAFETY: the caller's promise.
    unsafe { mapping::replace(span, access) }.inspect_err(|_| {
        // Older kernels unmap before they check a strict commit limit, and so leave a hole.
        let (start, flags) = (span.start().as_ptr(), LAZY | MapFlags::FIXED_NOREPLACE);
        // SAFETY: this replaces nothing. Before Linux 4.17 the address is only a hint, so if there
        // is no hole the mapping lands elsewhere, where nothing uses it.
        unsafe {
            if let Ok(mapped) = mm::mmap_anonymous(start, span.len(), ProtFlags::empty(), flags)
                && mapped != start
            {
                let _ = mm::munmap(mapped, span.len());
            }
        }
    })
}

/// Gives the memory of `span` back, and leaves it with `access` and out of core dumps.
///
/// # Safety
///
/// `span` is owned, in the sense of [`Pages`].
unsafe fn decommit(span: Span, access: Access) -> Result<(), PlatformError> {
    // SAFETY: the caller's promise.
    unsafe {
        replace(span, access).inspect_err(|_| {
            // With no mapping to spare, private memory can still go back.
            let _ = mm::madvise(span.start().as_ptr(), span.len(), Advice::LinuxDontNeed);
        })?;
        Os.set_dumped(span, false);
    }
    Ok(())
}

/// Keeps a new reservation out of core dumps, to which gdb would write every byte of it. Small ones
/// are committed at once, so the call would be wasted on them.
fn exclude_from_dumps(reservation: Span) -> Span {
    if reservation.len() > 64 << 10 {
        // SAFETY: the reservation is new.
        unsafe { Os.set_dumped(reservation, false) };
    }
    reservation
}

/// Puts an executable copy in the place of `span`. Hosts that forbid making written memory
/// executable, such as systemd's `MemoryDenyWriteExecute`, allow mapping a file.
///
/// # Safety
///
/// `span` is owned, in the sense of [`Pages`], and readable.
unsafe fn remap_executable(span: Span, access: Access) -> Result<(), PlatformError> {
    let start = span.start().as_ptr::<c_void>();
    // SAFETY: the span is readable, and nothing writes to it meanwhile.
    let copy = file::memory_file(unsafe { slice::from_raw_parts(start.cast(), span.len()) })?;
    let flags = MapFlags::PRIVATE | MapFlags::FIXED;
    // SAFETY: the span is the caller's, and the new mapping holds the same bytes.
    unsafe { mm::mmap(start, span.len(), protection(access), flags, copy, 0) }
        .map(drop)
        .map_err(refused("mmap"))
}

// SAFETY: the kernel gives each mapping its own addresses, and `MAP_FIXED` only ever replaces a
// span that the caller owns.
unsafe impl Pages for Os {
    fn page_size(&self) -> usize {
        rustix::param::page_size()
    }

    fn reserve(&self, len: usize) -> Result<Span, PlatformError> {
        mapping::reserve(Addr::NULL, len).map(exclude_from_dumps)
    }

    fn reserve_within(&self, len: usize, window: Span) -> Result<Option<Span>, PlatformError> {
        Ok(mapping::reserve_within(len, window)?.map(exclude_from_dumps))
    }

    unsafe fn commit(&self, span: Span) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe {
            if getrlimit(Resource::Data).current.is_none() {
                return replace(span, Access::READ_WRITE);
            }
            // A mapping that replaces another counts against this limit but is not held to it, so
            // it would be the next `malloc` that fails.
            replace(span, Access::READ)?;
            mapping::protect(span, Access::READ_WRITE).map_err(refused("mprotect"))
        }
    }

    unsafe fn protect(&self, span: Span, access: Access) -> Result<(), PlatformError> {
        access_check::note(span, access);
        let is_code = access & (Access::WRITE | Access::EXECUTE) == Access::EXECUTE;
        // SAFETY: the caller's promise, which for code includes that the span is readable.
        unsafe {
            match mapping::protect(span, access) {
                Err(Errno::ACCESS | Errno::PERM) if is_code => remap_executable(span, access),
                outcome => outcome.map_err(refused("mprotect")),
            }
        }
    }

    unsafe fn discard(&self, span: Span) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { decommit(span, Access::empty()) }
    }

    fn code_needs_readable_prefix(&self) -> bool {
        true
    }

    unsafe fn discard_to_zeros(&self, span: Span) -> Result<(), PlatformError> {
        // SAFETY: the caller's promise.
        unsafe { decommit(span, Access::READ) }
    }

    unsafe fn release(&self, span: Span) -> Result<(), PlatformError> {
        access_check::note(span, Access::empty());
        // SAFETY: the caller's promise.
        unsafe { mapping::unmap(span) }
    }

    unsafe fn truncate(&self, reservation: Span, len: usize) -> Result<Span, PlatformError> {
        let (kept, rest) = reservation.split_at(len);
        // SAFETY: the caller's promise. Any whole pages can be unmapped.
        unsafe { self.release(rest) }.map(|()| kept)
    }

    unsafe fn enlarge(&self, reservation: Span, len: usize) -> Option<Span> {
        let (start, old_len) = (reservation.start().as_ptr(), reservation.len());
        // SAFETY: the caller's promise. A remap that fails changes nothing.
        let moved = unsafe {
            // Only one mapping can be remapped, and `will_fill` may have split it in two.
            let _ = mm::madvise(start, old_len, Advice::LinuxHugepage);
            mapping::ordered_for_tsan(|| mm::mremap(start, old_len, len, MremapFlags::MAYMOVE))
        };
        Span::new(Addr::from_ptr(moved.ok()?), len)
    }

    unsafe fn sync_instruction_cache(&self, span: Span) {
        unsafe extern "C" {
            fn __clear_cache(start: *mut c_void, end: *mut c_void);
        }
        #[cfg(target_arch = "x86_64")]
        super::translator::tell_valgrind(span);
        if cfg!(not(any(target_arch = "x86", target_arch = "x86_64"))) {
            // SAFETY: the span is mapped and readable.
            unsafe { __clear_cache(span.start().as_ptr(), span.end().as_ptr()) }
        }
    }

    fn sync_cores(&self) -> Result<(), PlatformError> {
        Barrier::issue().map(drop)
    }

    unsafe fn will_fill(&self, span: Span) {
        if let Some(huge) = span.round_in(HUGE_PAGE) {
            // SAFETY: the advice changes no contents. Without it, small pages serve.
            let _ =
                unsafe { mm::madvise(huge.start().as_ptr(), huge.len(), Advice::LinuxHugepage) };
        }
    }

    unsafe fn set_dumped(&self, span: Span, is_dumped: bool) {
        let advice = if is_dumped { Advice::LinuxDoDump } else { Advice::LinuxDontDump };
        // SAFETY: the advice changes no contents.
        let _ = unsafe { mm::madvise(span.start().as_ptr(), span.len(), advice) };
    }

    fn hold_off_forks<R>(&self, operation: impl FnOnce() -> R) -> R {
        self.enter(|_| operation())
    }

    fn permits(&self, span: Span, access: Access) -> bool {
        span.is_empty()
            || span.round_out(self.page_size()).is_some_and(|all| access_check::may(all, access))
    }
}
