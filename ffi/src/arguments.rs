//! Checking what C passes.

use core::ffi::{CStr, c_char, c_void};
use core::mem::MaybeUninit;
use core::ops::RangeInclusive;
use core::slice;

use crate::status::{Failure, Result};

/// The plausible values of a struct's `size` field. A smaller one is probably the `sizeof` of a
/// pointer, and a larger one was probably never initialized.
const STRUCT_SIZES: RangeInclusive<usize> = 2 * size_of::<usize>()..=4096;

#[inline]
pub(crate) fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| Failure::invalid(format_args!("{name} is null")))
}

#[inline]
pub(crate) fn not_null<T>(pointer: *const T, name: &str) -> Result {
    required((!pointer.is_null()).then_some(()), name)
}

/// Checks an output pointer, and sets its target to zero or null in case the call fails.
#[inline]
pub(crate) fn output<'a, T: Default>(argument: Option<&'a mut T>, name: &str) -> Result<&'a mut T> {
    let output = required(argument, name)?;
    *output = T::default();
    Ok(output)
}

/// An array, which may be null if it is empty.
///
/// # Safety
///
/// C1, for as long as the result is used.
#[inline]
pub(crate) unsafe fn array<'a, T>(items: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    not_null(items, name)?;
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(Failure::invalid(format_args!("{name} cannot have a length of {count}")));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { slice::from_raw_parts(items, count) })
}

/// # Safety
///
/// C1, for as long as the result is used.
pub(crate) unsafe fn c_string<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { jitport_core::internal::c_string(text) })
}

/// # Safety
///
/// C1, for as long as the result is used.
pub(crate) unsafe fn utf8<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    let text = required(unsafe { c_string(text) }, name)?;
    text.to_str().map_err(|_| Failure::invalid(format_args!("{name} is not UTF-8")))
}

/// Checks a length for which the protocol has only 32 bits.
pub(crate) fn narrow(len: usize, name: &str) -> Result<u32> {
    len.try_into().map_err(|_| Failure::invalid(format_args!("{name} is 4 GiB or more")))
}

/// Applies an option to `builder`, unless it is zero.
pub(crate) fn unless_zero<B, T: Default + PartialEq>(
    builder: B,
    value: T,
    set: fn(B, T) -> B,
) -> B {
    if value == T::default() { builder } else { set(builder, value) }
}

/// A struct that may be shorter or longer in the caller's version of the header.
///
/// It ends without padding, and a new field goes at the end and adds none. C need not zero padding,
/// which a library of another version would take for a field that is set.
///
/// # Safety
///
/// It is `repr(C)` and starts with its size, as a `usize`. Zero is a value of every field.
pub(crate) unsafe trait Growing: Sized {
    /// Copies the fields that the caller's version has, and zeroes the rest. Null gives all zeros.
    ///
    /// # Safety
    ///
    /// C1, for as many bytes as the struct says it has.
    unsafe fn read(from: *const Self, name: &str) -> Result<Self> {
        let mut copy = MaybeUninit::<Self>::zeroed();
        if !from.is_null() {
            // SAFETY: the caller's promise. Only what lies past our version's padding is examined.
            unsafe {
                let size = stated_size(from, name)?;
                let (from, known) = (from.cast::<u8>(), size.min(size_of::<Self>()));
                if slice::from_raw_parts(from.add(known), size - known).iter().any(|&it| it != 0) {
                    let message = format_args!("{name} sets a field that this version lacks");
                    return Err(Failure::invalid(message));
                }
                copy.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(from, known);
            }
        }
        // SAFETY: each field is whole and the caller's, or zero.
        Ok(unsafe { copy.assume_init() })
    }

    /// Like [`read`](Self::read), but null is an error.
    ///
    /// # Safety
    ///
    /// As for `read`.
    unsafe fn read_required(from: *const Self, name: &str) -> Result<Self> {
        not_null(from, name)?;
        // SAFETY: the caller's promise.
        unsafe { Self::read(from, name) }
    }

    /// [Reads](Self::read) each item of an array, which may be null if it is empty.
    ///
    /// # Safety
    ///
    /// As for `read`, for as long as the result is used.
    unsafe fn read_each(
        items: *const Self,
        count: usize,
        name: &str,
    ) -> Result<impl ExactSizeIterator<Item = Result<Self>>> {
        let mut stride = 0;
        if count > 0 {
            not_null(items, name)?;
            // SAFETY: the caller's promise.
            stride = unsafe { stated_size(items, name) }?;
        }
        // SAFETY: the caller's promise.
        Ok((0..count).map(move |index| unsafe {
            let item = items.byte_add(index * stride);
            if item.cast::<usize>().read() != stride {
                return Err(Failure::invalid(format_args!("{name}[{index}].size is not {stride}")));
            }
            Self::read(item, name)
        }))
    }

    /// Fills what the caller's version has, and keeps its size. Fields that ours lacks become zero.
    ///
    /// # Safety
    ///
    /// As for [`read`](Self::read).
    unsafe fn write(self, to: *mut Self, name: &str) -> Result {
        not_null(to, name)?;
        // SAFETY: the caller's promise.
        unsafe {
            let size = stated_size(to, name)?;
            let (bytes, known) = (to.cast::<u8>(), size.min(size_of::<Self>()));
            bytes.write_bytes(0, size);
            bytes.copy_from_nonoverlapping((&raw const self).cast(), known);
            to.cast::<usize>().write(size);
        }
        Ok(())
    }
}

/// # Safety
///
/// `growing` starts with a `usize`.
pub(crate) unsafe fn stated_size<T>(growing: *const T, name: &str) -> Result<usize> {
    // SAFETY: the caller's promise.
    let size = unsafe { growing.cast::<usize>().read() };
    if STRUCT_SIZES.contains(&size) && size.is_multiple_of(size_of::<usize>()) {
        Ok(size)
    } else {
        Err(Failure::invalid(format_args!("{name}->size is {size}; set it to sizeof *{name}")))
    }
}

/// The caller's own pointer, which is only ever handed back to its callbacks.
#[derive(Clone, Copy)]
pub(crate) struct Context(*mut c_void);

// SAFETY: C3.
unsafe impl Send for Context {}
// SAFETY: C3.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn new(pointer: *mut c_void) -> Self {
        Self(pointer)
    }

    pub(crate) fn get(self) -> *mut c_void {
        self.0
    }
}
