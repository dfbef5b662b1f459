//! Private, anonymous mappings.

use jitport_core::platform::{Access, Addr, PlatformError, Span};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::os::host::refused;
use crate::os::{near, tsan};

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

/// Runs a call that may give addresses up or take them. The kernel orders such calls, so one thread
/// may use what another used before, but ThreadSanitizer does not see ours.
pub(in crate::os) fn ordered_for_tsan<R>(call: impl FnOnce() -> R) -> R {
    static ADDRESS_SPACE: u64 = 0;
    tsan::happens_before(&ADDRESS_SPACE);
    let outcome = call();
    tsan::happens_after(&ADDRESS_SPACE);
    outcome
}

/// Reserves `len` bytes at `hint`, or anywhere if that is null or in use.
///
/// libgcc 12 takes an unwind entry for deleted if the low 32 bits of its function's address are
/// zero, and any byte may start a function. So no reservation of up to 3 GiB holds a multiple of
/// 4 GiB, and a longer one does not start at one.
pub(in crate::os) fn reserve(hint: Addr, len: usize) -> Result<Span, PlatformError> {
    const FOUR_GIB: u64 = 1 << 32;
    // Few gaps could hold a longer reservation without a multiple.
    const LONGEST_WITHOUT: u64 = 3 << 30;
    // SAFETY: without `MAP_FIXED` the kernel picks addresses that are not in use.
    let map = || unsafe { mm::mmap_anonymous(hint.as_ptr(), len, ProtFlags::empty(), LAZY) };
    let start = Addr::from_ptr(ordered_for_tsan(map).map_err(refused("mmap"))?);
    let span = Span::new(start, len).expect("a mapping does not wrap around");
    let offset = span.start().get().wrapping_neg() % FOUR_GIB;
    if offset >= len as u64 || (len as u64 > LONGEST_WITHOUT && offset > 0) {
        return Ok(span);
    }
    // While the page at the multiple stays mapped, the kernel cannot offer it again.
    let (below, rest) = span.split_at(offset as usize);
    let (obstacle, above) = rest.split_at(rustix::param::page_size());
    // SAFETY: the mapping is new, so nothing uses it.
    unsafe {
        give_back([below, above]);
        let elsewhere = reserve(hint, len);
        give_back([obstacle]);
        elsewhere
    }
}

/// Reserves `len` bytes at a multiple of `len`.
///
/// The kernel puts a mapping beside the last one, or in a gap that another has left. So most are
/// aligned at the first attempt, and their neighbours merge with them into one mapping.
pub(in crate::os) fn reserve_aligned(len: usize) -> Result<Span, PlatformError> {
    let exact = reserve(Addr::NULL, len)?;
    if exact.round_in(len) == Some(exact) {
        return Ok(exact);
    }
    // SAFETY: the mapping is new, so nothing uses it.
    unsafe { give_back([exact]) };
    let padded = reserve(Addr::NULL, 2 * len)?;
    // Linux maps downwards, so the highest aligned part is the one with a neighbour.
    let excess = padded.end().get() as usize % len;
    let (below, rest) = padded.split_at(len - excess);
    let (aligned, above) = rest.split_at(len);
    // SAFETY: the same.
    unsafe { give_back([below, above]) };
    Ok(aligned)
}

/// Unmaps unwanted parts of a new reservation. A failure only wastes their addresses.
///
/// # Safety
///
/// As for [`unmap`], except that a part may be empty.
unsafe fn give_back<const N: usize>(parts: [Span; N]) {
    for part in parts.into_iter().filter(|part| !part.is_empty()) {
        // SAFETY: the caller's promise.
        let _ = unsafe { unmap(part) };
    }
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
    ordered_for_tsan(|| unsafe { mm::mmap_anonymous(start, span.len(), protection(access), flags) })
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
    ordered_for_tsan(|| unsafe { mm::munmap(span.start().as_ptr(), span.len()) })
        .map_err(refused("munmap"))
}
