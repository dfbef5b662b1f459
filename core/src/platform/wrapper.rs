//! The C convention of LLVM's wrapper functions: bytes in, a result buffer out.

use core::ffi::{CStr, c_char};
use core::fmt;
use core::mem::ManuallyDrop;
use core::ptr::{self, NonNull};

use super::{Addr, Platform, PlatformError};

/// A wrapper function. It borrows its arguments, and its caller owns the result.
pub type WrapperFn = unsafe extern "C" fn(args: *const u8, len: usize) -> RawResult;

const INLINE_LEN: usize = size_of::<*mut u8>();

/// A wrapper function's result as C sees it.
///
/// | `len` | `data` |
/// |---|---|
/// | 0 | null for an empty result; else an allocated C string, the out-of-band error |
/// | up to a pointer's size | the bytes themselves |
/// | more | allocated bytes |
#[repr(C)]
pub struct RawResult {
    data: Data,
    len: usize,
}

#[repr(C)]
union Data {
    allocated: *mut u8,
    inline: [u8; INLINE_LEN],
}

const _: () = {
    assert!(size_of::<RawResult>() == 2 * size_of::<usize>());
    assert!(core::mem::offset_of!(RawResult, len) == size_of::<usize>());
};

impl RawResult {
    /// No bytes. Any caller that expects some takes this for a failure.
    pub const EMPTY: Self = Self { data: Data { allocated: ptr::null_mut() }, len: 0 };

    /// An `Error` that holds none.
    pub(crate) const SUCCESS: Self = Self { data: Data { inline: [0; INLINE_LEN] }, len: 1 };

    fn allocation(&self) -> Option<NonNull<u8>> {
        if (1..=INLINE_LEN).contains(&self.len) {
            return None;
        }
        // SAFETY: at these lengths the union holds a pointer.
        NonNull::new(unsafe { self.data.allocated })
    }
}

impl fmt::Debug for RawResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RawResult").field("len", &self.len).finish_non_exhaustive()
    }
}

/// What a wrapper function returned: bytes, or an out-of-band error.
pub struct WrapperResult<P: Platform> {
    raw: RawResult,
    platform: P,
}

impl<P: Platform> WrapperResult<P> {
    /// A result that holds a copy of `bytes`.
    pub fn new(platform: &P, bytes: &[u8]) -> Result<Self, PlatformError> {
        let data = if bytes.len() <= INLINE_LEN {
            let mut inline = [0; INLINE_LEN];
            inline[..bytes.len()].copy_from_slice(bytes);
            Data { inline }
        } else {
            Data { allocated: terminated_copy(platform, bytes)? }
        };
        Ok(Self { raw: RawResult { data, len: bytes.len() }, platform: platform.clone() })
    }

    /// An out-of-band error. C reads `message` up to its first zero byte.
    pub fn out_of_band(platform: &P, message: &[u8]) -> Result<Self, PlatformError> {
        let data = Data { allocated: terminated_copy(platform, message)? };
        Ok(Self { raw: RawResult { data, len: 0 }, platform: platform.clone() })
    }

    /// Calls the wrapper function at `function`.
    ///
    /// # Safety
    ///
    /// `function` is a [`WrapperFn`] that is sound to call with `args`, and that allocates its
    /// result as [`Platform::allocate_result`] does.
    pub unsafe fn from_call(platform: &P, function: Addr, args: &[u8]) -> Self {
        // SAFETY: the caller's promise.
        let raw = unsafe { platform.call_wrapper(function, args) };
        Self { raw, platform: platform.clone() }
    }

    /// Takes a result over from C.
    ///
    /// # Safety
    ///
    /// `raw` is as its table says, and was allocated as [`Platform::allocate_result`] does.
    pub unsafe fn from_raw(platform: &P, raw: RawResult) -> Self {
        Self { raw, platform: platform.clone() }
    }

    /// The bytes, or the text of the out-of-band error.
    pub fn get(&self) -> Result<&[u8], &[u8]> {
        // SAFETY: the table on `RawResult` says what each case holds, and `self` owns it.
        unsafe {
            match (self.raw.allocation(), self.raw.len) {
                (Some(text), 0) => Err(c_string(text.as_ptr().cast()).to_bytes()),
                (Some(bytes), len) => Ok(core::slice::from_raw_parts(bytes.as_ptr(), len)),
                (None, len @ ..=INLINE_LEN) => {
                    Ok(core::slice::from_raw_parts((&raw const self.raw.data).cast(), len))
                }
                (None, _) => Err(b"the function could not allocate its result"),
            }
        }
    }

    /// Hands the result to C, which must free it.
    pub fn into_raw(self) -> RawResult {
        let this = ManuallyDrop::new(self);
        // SAFETY: `this` is not dropped or used again, so each field is moved out once.
        let (raw, _platform) = unsafe { (ptr::read(&this.raw), ptr::read(&this.platform)) };
        raw
    }
}

impl<P: Platform> Drop for WrapperResult<P> {
    fn drop(&mut self) {
        if let Some(allocation) = self.raw.allocation() {
            // SAFETY: every constructor takes the allocation from the platform, or is promised so.
            unsafe { self.platform.free_result(allocation) };
        }
    }
}

impl<P: Platform> fmt::Debug for WrapperResult<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WrapperResult").field(&self.get()).finish()
    }
}

/// [`CStr::from_ptr`] for hosts that have no `strlen`.
///
/// # Safety
///
/// As for that function.
pub unsafe fn c_string<'a>(text: *const c_char) -> &'a CStr {
    let mut len = 0;
    // SAFETY: the caller promises bytes up to a NUL. The compiler turns a loop of reads that are
    // not volatile back into `strlen`.
    unsafe {
        while text.add(len).read_volatile() != 0 {
            len += 1;
        }
        CStr::from_bytes_with_nul_unchecked(core::slice::from_raw_parts(text.cast(), len + 1))
    }
}

fn terminated_copy(platform: &impl Platform, bytes: &[u8]) -> Result<*mut u8, PlatformError> {
    let copy = platform.allocate_result(bytes.len() + 1)?.as_ptr();
    // SAFETY: the allocation is new, and one byte longer than `bytes`.
    unsafe {
        copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        copy.add(bytes.len()).write(0);
    }
    Ok(copy)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::fake::Fake;

    #[test]
    fn results_of_each_form_read_back_and_are_freed() {
        let platform = Fake::with_page_size(4096);
        let bytes = *b"0123456789abcdef";
        for len in 0..=bytes.len() {
            let result = WrapperResult::new(&platform, &bytes[..len]).unwrap();
            assert_eq!(result.get(), Ok(&bytes[..len]));
            assert_eq!(result.raw.allocation().is_some(), len > INLINE_LEN);
        }
        assert_eq!(WrapperResult::out_of_band(&platform, b"no").unwrap().get(), Err(&b"no"[..]));
        platform.assert_nothing_held();
    }
}
