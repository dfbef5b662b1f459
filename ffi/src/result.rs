//! The buffers of LLVM's wrapper functions.

use core::ffi::{c_char, c_void};
use core::mem;

use jitport_core::internal::WrapperResult;
use jitport_core::platform::RawResult;

use crate::arguments::{array, c_string, output, required};
use crate::host::{HOST, Host};
use crate::status::*;

/// Bytes or an out-of-band error, laid out as LLVM's and orc-rt's wrapper function buffer.
///
/// With a `len` of zero, `data` is null for no bytes, or else an allocated error message. Up to
/// `sizeof data` bytes lie in `data` itself, and more are allocated. On Linux that is by `malloc`.
#[repr(C)]
#[derive(Default)]
pub struct jitport_result {
    /// The bytes, or where they are.
    pub data: *mut c_char,
    /// How many there are.
    pub len: usize,
}

/// LLVM's wrapper function. It borrows its arguments, and its caller owns the result.
pub type jitport_wrapper =
    Option<unsafe extern "C" fn(args: *const c_char, len: usize) -> jitport_result>;

impl jitport_result {
    /// # Safety
    ///
    /// C1, for `data`.
    pub(crate) unsafe fn into_owned(self) -> WrapperResult<Host> {
        // SAFETY: the layouts are the same, and the caller promises the rest.
        unsafe { WrapperResult::from_raw(&HOST, mem::transmute::<Self, RawResult>(self)) }
    }
}

impl From<WrapperResult<Host>> for jitport_result {
    fn from(result: WrapperResult<Host>) -> Self {
        // SAFETY: the layouts are the same, and our results leave no byte unset.
        unsafe { mem::transmute::<RawResult, Self>(result.into_raw()) }
    }
}

/// Makes a result that holds a copy of the bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_result_new(
    bytes: *const c_void,
    len: usize,
    result: Option<&mut jitport_result>,
) -> jitport_status {
    guard(|| {
        let result = output(result, "result")?;
        // SAFETY: C1.
        *result = WrapperResult::new(&HOST, unsafe { array(bytes.cast(), len, "bytes") }?)?.into();
        Ok(())
    })
}

/// Makes an out-of-band error that holds a copy of `message`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_result_new_error(
    message: *const c_char,
    result: Option<&mut jitport_result>,
) -> jitport_status {
    guard(|| {
        let result = output(result, "result")?;
        // SAFETY: C1.
        let message = required(unsafe { c_string(message) }, "message")?;
        *result = WrapperResult::out_of_band(&HOST, message.to_bytes())?.into();
        Ok(())
    })
}

/// Frees what `*result` has allocated, and leaves it empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_result_free(
    result: Option<&mut jitport_result>,
) -> jitport_status {
    guard(|| {
        // SAFETY: C1.
        drop(result.map(|result| unsafe { mem::take(result).into_owned() }));
        Ok(())
    })
}
