//! Private, anonymous mappings.

use jitport_core::platform::{Access, Addr, PlatformError, Span};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::os::host::refused;
use crate::os::near;

/// Not counting untouched pages against the commit limit is what makes 1 GiB slabs free.
pub(in crate::os) const LAZY: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// `access` in the kernel's terms. Code stays readable, for unwinders, debuggers and the cache
/// maintenance of some CPUs.
pub(crate) fn protection(access: Access) -> ProtFlags {
    let mut flags = ProtFlags::empty();
    flags.set(ProtFlags::READ, !access.is_empty());
    flags.set(ProtFlags::WRITE, access.contains(Access::WRITE));
    flags.set(ProtFlags::EXEC, access.contains(Access::EXECUTE));
    flags
}

/// Reserves `len` bytes at `hint`, or anywhere if that is null or in use.
pub(in crate::os) fn reserve(hint: Addr, len: usize) -> Result<Span, PlatformError> {
    // SAFETY: without `MAP_FIXED` the kernel picks addresses that are not in use.
    let start = unsafe { mm::mmap_anonymous(hint.as_ptr(), len, ProtFlags::empty(), LAZY) };
    let start = Addr::from_ptr(start.map_err(refused("mmap"))?);
    Ok(Span::new(start, len).expect("a mapping does not wrap around"))
}

pub(in crate::os) fn reserve_within(
    len: usize,
    window: Span,
) -> Result<Option<Span>, PlatformError> {
    for place in near::places(len, window) {
        let span = reserve(place, len)?;
        if window.covers(span) {
            return Ok(Some(span));
        }
        // SAFETY: the mapping is new, so nothing uses it.
        unsafe { unmap(span) }?;
    }
    Ok(None)
}

/// Puts untouched pages in the place of `span`.
///
/// # Safety
///
/// `span` is owned, in the sense of [`Pages`](jitport_core::platform::Pages).
pub(in crate::os) unsafe fn replace(span: Span, access: Access) -> Result<(), PlatformError> {
    let (start, flags) = (span.start().as_ptr(), LAZY | MapFlags::FIXED);
    // SAFETY: the caller's promise.
    unsafe { mm::mmap_anonymous(start, span.len(), protection(access), flags) }
        .map(drop)
        .map_err(refused("mmap"))
}

/// # Safety
///
/// As for [`replace`].
pub(in crate::os) unsafe fn protect(span: Span, access: Access) -> rustix::io::Result<()> {
    let flags = MprotectFlags::from_bits_retain(protection(access).bits());
    // SAFETY: the caller's promise.
    unsafe { mm::mprotect(span.start().as_ptr(), span.len(), flags) }
}

/// Ends a reservation, or any whole pages of one.
///
/// # Safety
///
/// As for [`replace`], and `span` is not used again.
pub(in crate::os) unsafe fn unmap(span: Span) -> Result<(), PlatformError> {
    // SAFETY: the caller's promise.
    unsafe { mm::munmap(span.start().as_ptr(), span.len()) }.map_err(refused("munmap"))
}
