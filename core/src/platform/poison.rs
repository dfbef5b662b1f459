//! Tells AddressSanitizer which bytes of the [records](super::records) are in use.
//!
//! Without `--cfg sanitizer="address"` this does nothing. `cfg(sanitize)` is not stable.

#![cfg_attr(not(sanitizer = "address"), expect(unused_variables, reason = "no one to tell"))]

use core::ptr::NonNull;

// SAFETY: these reach only the sanitizer's shadow of the bytes, which every block has.
#[cfg(sanitizer = "address")]
unsafe extern "C" {
    safe fn __asan_poison_memory_region(start: NonNull<u8>, len: usize);
    safe fn __asan_unpoison_memory_region(start: NonNull<u8>, len: usize);
}

/// Has any access to these bytes reported.
#[inline(always)]
pub(super) fn forbid(start: NonNull<u8>, len: usize) {
    #[cfg(sanitizer = "address")]
    __asan_poison_memory_region(start, len);
}

/// Undoes [`forbid`].
#[inline(always)]
pub(super) fn allow(start: NonNull<u8>, len: usize) {
    #[cfg(sanitizer = "address")]
    __asan_unpoison_memory_region(start, len);
}

#[cfg(all(test, sanitizer = "address"))]
pub(super) fn allows(block: NonNull<u8>, offset: usize) -> bool {
    // SAFETY: as above.
    unsafe extern "C" {
        safe fn __asan_address_is_poisoned(byte: *const u8) -> core::ffi::c_int;
    }
    __asan_address_is_poisoned(block.as_ptr().wrapping_add(offset)) == 0
}
