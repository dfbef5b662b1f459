//! Writing to live blocks, and finding them.

use core::ffi::c_void;

use jitport_core::platform::{Addr, Span};

use super::draft::{jitport_section, section_from};
use super::jitport_heap;
use crate::arguments::{array, output, required};
use crate::status::*;

/// Makes a live block of `len` bytes with nothing written, for `jitport_heap_release` to free.
/// `*address` is aligned to 64 and to `align`: zero or a power of two.
///
/// A block of 1 MiB or more takes only addresses. Its memory is committed 64 KiB at a time as
/// `jitport_heap_begin_write` or `jitport_heap_patch` reaches it, and must not be used before. Both
/// sizes are smaller in a heap whose range is under 16 MiB.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_heap_reserve(
    heap: Option<&jitport_heap>,
    section: jitport_section,
    len: usize,
    align: usize,
    address: Option<&mut *const c_void>,
) -> jitport_status {
    guard(|| {
        let (address, heap) = (output(address, "address")?, &required(heap, "heap")?.heap);
        *address = heap.reserve(section_from(section)?, len, align.max(1))?.into_addr().as_ptr();
        Ok(())
    })
}

/// Lets this thread write `len` bytes of a live block from `at` on, through `*writable`, until
/// `jitport_heap_end_write` or until the block is released. `writable` may be null. `len` is cut at
/// the block's end. `at` is any address in the block: one that it runs at, or is written at.
///
/// Pages that flip or are in place cannot be run while they are open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_heap_begin_write(
    heap: Option<&jitport_heap>,
    at: *const c_void,
    len: usize,
    writable: Option<&mut *mut c_void>,
) -> jitport_status {
    guard(|| {
        let mut unwanted = core::ptr::null_mut();
        let writable = output(writable.or(Some(&mut unwanted)), "writable")?;
        // SAFETY: C4.
        *writable =
            unsafe { required(heap, "heap")?.heap.begin_write(Addr::from_ptr(at), len) }?.cast();
        Ok(())
    })
}

/// Ends all of this thread's writes to the block that holds `at`, which is an address of either
/// kind. If this thread has none, it ends those of the others, and succeeds if there are none.
/// An address just past an open block is `JITPORT_ERROR_NOT_LIVE`, even if another starts there,
/// unless this thread has that open too or it is `JITPORT_SECTION_WRITABLE`.
///
/// Any thread that learns of the new code from this one can run it. One that has run those bytes
/// before needs `jitport_heap_sync_cores` first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_heap_end_write(
    heap: Option<&jitport_heap>,
    at: *const c_void,
) -> jitport_status {
    // SAFETY: C4.
    guard(|| Ok(unsafe { required(heap, "heap")?.heap.end_write(Addr::from_ptr(at)) }?))
}

/// What to add to an address in `JITPORT_SECTION_CODE` or `JITPORT_SECTION_READ_ONLY` to get the
/// one that it is written at. It never changes. It is zero unless the strategy has two views, and
/// for a null `heap`. The other sections are written at their own addresses.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_heap_write_offset(heap: Option<&jitport_heap>) -> isize {
    heap.map_or(0, |heap| heap.heap.write_offset())
}

/// Copies `len` bytes to `at`. If that is in no live block, this is `JITPORT_ERROR_NOT_LIVE`. The
/// bytes must fit the block, and must not overlap their destination.
///
/// Bytes that lie within one aligned machine word are stored at once, so a thread that runs them
/// sees all the old or all the new. No other thread may be running a longer patch, or any part of
/// pages that flip or are in place. This thread sees the change at once, and all do after
/// `jitport_heap_sync_cores`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_heap_patch(
    heap: Option<&jitport_heap>,
    at: *const c_void,
    bytes: *const c_void,
    len: usize,
) -> jitport_status {
    guard(|| {
        let heap = &required(heap, "heap")?.heap;
        // SAFETY: C1.
        let source: &[u8] = unsafe { array(bytes.cast(), len, "bytes") }?;
        let alias = at.wrapping_byte_offset(heap.write_offset());
        if [at, alias].iter().any(|to| to.addr().abs_diff(bytes.addr()) < len) {
            return Err(Failure::invalid("the bytes of a patch overlap their destination"));
        }
        // SAFETY: C4, and the source lies elsewhere.
        Ok(unsafe { heap.patch(Addr::from_ptr(at), source) }?)
    })
}

/// Makes every thread of the process run code as it was last patched or written.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_heap_sync_cores(heap: Option<&jitport_heap>) -> jitport_status {
    guard(|| Ok(required(heap, "heap")?.heap.sync_cores()?))
}

/// Finds the live block that holds `address`, or returns `JITPORT_ERROR_NOT_LIVE`. A draft is not
/// live yet. `start` and `len` may be null.
///
/// A signal handler may call this, even one that interrupts the heap. So a failure does not change
/// `jitport_last_error`.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_heap_find(
    heap: Option<&jitport_heap>,
    address: *const c_void,
    start: Option<&mut *const c_void>,
    len: Option<&mut usize>,
) -> jitport_status {
    let found = heap.and_then(|heap| heap.heap.find(Addr::from_ptr(address)));
    let span = found.map_or(Span::default(), |found| found.span);
    if let Some(start) = start {
        *start = span.start().as_ptr();
    }
    if let Some(len) = len {
        *len = span.len();
    }
    match (heap, found) {
        (None, _) => JITPORT_ERROR_INVALID,
        (_, None) => JITPORT_ERROR_NOT_LIVE,
        _ => JITPORT_OK,
    }
}
