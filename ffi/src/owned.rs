//! Memory for handles and short-lived arrays, from the host. Failing to get it is an error.

use core::alloc::Layout;
use core::mem::MaybeUninit;
use core::ops::Deref;
use core::ptr::NonNull;

use jitport_core::platform::Platform;

use crate::host::HOST;
use crate::status::{Failure, Result};

/// The host promises no alignment, so the start of its block is kept just below what is returned.
type Origin = NonNull<u8>;

fn allocate<T>(count: usize) -> Result<NonNull<T>> {
    let layout = Layout::array::<T>(count).map_err(|_| Failure::invalid("an array is too long"))?;
    let origin = HOST.allocate_result(size_of::<Origin>() + layout.align() + layout.size())?;
    // SAFETY: the block has room for the origin, any padding, and the array.
    unsafe {
        let after_origin = origin.add(size_of::<Origin>());
        let array = after_origin.add(after_origin.addr().get().wrapping_neg() % layout.align());
        array.cast::<Origin>().sub(1).write_unaligned(origin);
        Ok(array.cast())
    }
}

/// # Safety
///
/// `array` came from [`allocate`], and is not used again.
unsafe fn free<T>(array: NonNull<T>) {
    // SAFETY: `allocate` left the origin there.
    unsafe { HOST.free_result(array.cast::<Origin>().sub(1).read_unaligned()) }
}

/// C may use a handle on any thread.
pub(crate) fn into_handle<T: Send>(value: T) -> Result<*mut T> {
    let handle = allocate(1)?;
    // SAFETY: the block is new, and fits a `T`.
    unsafe { handle.write(value) };
    Ok(handle.as_ptr())
}

/// Frees `handle`, and returns what it held.
///
/// # Safety
///
/// `handle` is null or came from [`into_handle`], and is not used again.
pub(crate) unsafe fn from_handle<T>(handle: *mut T) -> Option<T> {
    let handle = NonNull::new(handle)?;
    // SAFETY: the caller's promise.
    unsafe {
        let value = handle.read();
        free(handle);
        Some(value)
    }
}

/// The body of a `_free` function that has nothing to check.
///
/// # Safety
///
/// As for [`from_handle`].
pub(crate) unsafe fn free_handle<T>(handle: *mut T) -> Result {
    // SAFETY: the caller's promise.
    drop(unsafe { from_handle(handle) });
    Ok(())
}

/// An array for the length of a call.
pub(crate) struct Scratch<T: Copy>(NonNull<[T]>);

impl<T: Copy> Scratch<T> {
    pub(crate) fn collect(items: impl ExactSizeIterator<Item = Result<T>>) -> Result<Self> {
        let (room, start) = (items.len(), allocate::<T>(items.len())?);
        let mut this = Self(NonNull::slice_from_raw_parts(start, 0));
        // SAFETY: the block is new, and fits that many.
        let slots = unsafe { NonNull::slice_from_raw_parts(start.cast(), room).as_mut() };
        for (slot, item) in <[MaybeUninit<T>]>::iter_mut(slots).zip(items) {
            slot.write(item?);
            this.0 = NonNull::slice_from_raw_parts(start, this.0.len() + 1);
        }
        Ok(this)
    }
}

impl<T: Copy> Deref for Scratch<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `collect` has written that many.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Copy> Drop for Scratch<T> {
    fn drop(&mut self) {
        // SAFETY: `collect` allocated it.
        unsafe { free(self.0.cast::<T>()) }
    }
}
