//! What the library stands on: Linux, or a table of callbacks.

#[cfg(feature = "std")]
mod linux;
#[cfg(not(feature = "std"))]
mod pages;
#[cfg(not(feature = "std"))]
pub mod table;

use core::ffi::c_int;
use core::time::Duration;

use jitport_core::platform::PlatformError;

#[cfg(feature = "std")]
pub(crate) use linux::{HOST, Host, thread_error};
#[cfg(not(feature = "std"))]
pub(crate) use {
    pages::{HOST, Host},
    table::thread_error,
};

/// The outcome of a callback. `code` is `None` if its table lacks it.
pub(crate) fn checked(call: &'static str, code: Option<c_int>) -> Result<(), PlatformError> {
    match code {
        Some(0) => Ok(()),
        Some(code) => Err(PlatformError::new(call, code, "the callback refused")),
        None => Err(PlatformError::new(call, PlatformError::UNSUPPORTED, "there is no callback")),
    }
}

/// A time as C counts it. One that is too long for that never ends.
pub(crate) fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}
