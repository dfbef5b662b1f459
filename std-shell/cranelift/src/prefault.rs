//! Backing the pages of a long vector ahead of its growth. That costs half as much as their faults,
//! which would otherwise be most of the time to define a function.

#![allow(unsafe_code, reason = "makes a system call")]

/// A whole number of pages on any host.
const STEP: usize = 64 << 10;

/// Call it before adding `more` items. If they cross a multiple of [`STEP`], it backs the pages up
/// to the next.
#[inline]
pub(crate) fn prefault<T>(vector: &mut Vec<T>, more: usize) {
    let is_long = size_of_val(&vector[..]) >= STEP;
    let room = vector.spare_capacity_mut().as_mut_ptr_range();
    let start = room.start.wrapping_add(more).map_addr(|end| end / STEP * STEP);
    if is_long && start > room.start && start.wrapping_byte_add(STEP) <= room.end {
        // SAFETY: the pages are the vector's, and keep their contents. After a refusal they fault.
        #[cfg(target_os = "linux")]
        let _ = unsafe { libc::madvise(start.cast(), STEP, libc::MADV_POPULATE_WRITE) };
    }
}
