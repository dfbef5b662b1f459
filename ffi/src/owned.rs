//! Memory for handles and short-lived arrays. Failing to get it is an error.
//!
//! A handle is not one of the core's boxes, because it comes from `malloc` where there is one. A C
//! program's memory checker then reports a handle that is leaked or used after it is freed, and
//! can follow a live handle's pointers to the rest of its memory.

use core::alloc::Layout;
use core::ptr::NonNull;

use jitport_core::internal::List;
use jitport_core::platform::Platform;

use crate::host::{HOST, Host};
use crate::status::{Failure, Result};

/// The host promises no alignment, so a handle lies some way into its block, just after this
/// pointer to the block's start.
type BlockStart = NonNull<u8>;

/// Moves `value` to the heap. C may use the handle on any thread.
pub(crate) fn into_handle<T: Send>(value: T) -> Result<*mut T> {
    let block = HOST.allocate_result(size_of::<BlockStart>() + align_of::<T>() + size_of::<T>())?;
    // SAFETY: the block is new, and has room for the pointer, any padding, and the value.
    unsafe {
        let unaligned = block.add(size_of::<BlockStart>());
        let padding = unaligned.addr().get().wrapping_neg() % align_of::<T>();
        let handle = unaligned.add(padding).cast::<T>();
        handle.cast::<BlockStart>().sub(1).write_unaligned(block);
        handle.write(value);
        Ok(handle.as_ptr())
    }
}

/// The body of a `_free` function that has nothing to check.
///
/// # Safety
///
/// `handle` is null or came from [`into_handle`], and is not used again.
pub(crate) unsafe fn free_handle<T>(handle: *mut T) -> Result {
    if !handle.is_null() {
        // SAFETY: the caller's promise. The value is moved out first and dropped last, so that a
        // panic in its drop does not leak the block.
        unsafe {
            let _value = handle.read();
            HOST.free_result(handle.cast::<BlockStart>().sub(1).read_unaligned());
        }
    }
    Ok(())
}

/// An array that lasts for one call.
pub(crate) type Scratch<T> = List<T, Host>;

pub(crate) fn collect<T>(items: impl ExactSizeIterator<Item = Result<T>>) -> Result<Scratch<T>> {
    Layout::array::<T>(items.len()).map_err(|_| Failure::invalid("an array is too long"))?;
    List::try_collect(&HOST, items)
}
