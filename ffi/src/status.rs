//! How a call fails.

use core::fmt::Display;

use jitport_core::platform::PlatformError;

pub(crate) use crate::error::*;
use crate::host;

/// The calling thread's last failure. Success leaves it as it is. The pointer is never null.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_last_error() -> *const jitport_error {
    host::thread_error()
}

/// A status whose details have already been stored for [`jitport_last_error`].
pub(crate) struct Failure(jitport_status);

pub(crate) type Result<T = ()> = core::result::Result<T, Failure>;

impl Failure {
    pub(crate) fn new(status: jitport_status, message: impl Display) -> Self {
        Self::record(status, 0, &message)
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(JITPORT_ERROR_INVALID, message)
    }

    /// A refusal by the host with its own `code`.
    pub(crate) fn refused(code: i32, message: impl Display) -> Self {
        let is_shortage = code == PlatformError::OUT_OF_MEMORY;
        let status = if is_shortage { JITPORT_ERROR_NO_MEMORY } else { JITPORT_ERROR_REFUSED };
        Self::record(status, code, &message)
    }

    #[cold]
    pub(crate) fn record(status: jitport_status, os_error: i32, message: &dyn Display) -> Self {
        let mut error = jitport_error { status, os_error, ..jitport_error::NONE };
        write_c_string(&mut error.message, message);
        // SAFETY: the slot is this thread's, and no reference to it exists.
        unsafe { host::thread_error().write(error) };
        Self(status)
    }
}

impl From<PlatformError> for Failure {
    fn from(error: PlatformError) -> Self {
        Self::refused(error.code(), error)
    }
}

/// Runs the body of an exported function.
#[inline]
pub(crate) fn guard(body: impl FnOnce() -> Result) -> jitport_status {
    status_of(enter(body))
}

/// Turns a panic into a failure, since it must not unwind into C.
#[cfg(feature = "std")]
#[inline]
fn enter(body: impl FnOnce() -> Result) -> Result {
    std::panic::catch_unwind(core::panic::AssertUnwindSafe(body)).unwrap_or_else(|cause| {
        let formatted = cause.downcast_ref().map(std::string::String::as_str);
        let text = formatted.or(cause.downcast_ref().copied()).unwrap_or("for no stated reason");
        Err(Failure::new(JITPORT_ERROR_INTERNAL, format_args!("jitport panicked: {text}")))
    })
}

/// Fails until the program has supplied its table of platform callbacks.
#[cfg(not(feature = "std"))]
#[inline]
fn enter(body: impl FnOnce() -> Result) -> Result {
    match host::table::table_if_set() {
        Some(_) => body(),
        None => Err(Failure::invalid("jitport_platform_set has not been called")),
    }
}

#[inline]
pub(crate) fn status_of(outcome: Result) -> jitport_status {
    match outcome {
        Ok(()) => JITPORT_OK,
        Err(Failure(status)) => status,
    }
}

#[cfg(all(test, feature = "std"))]
mod tests {
    use core::ffi::CStr;
    use std::string::String;

    use super::*;

    fn last_message() -> String {
        // SAFETY: the slot is this thread's, and holds a C string.
        unsafe { CStr::from_ptr((*jitport_last_error()).message.as_ptr()) }.to_str().unwrap().into()
    }

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(guard(|| panic!("at {}", last_message().len())), JITPORT_ERROR_INTERNAL);
        assert_eq!(last_message(), "jitport panicked: at 0");
        assert_eq!(guard(|| panic!("plain")), JITPORT_ERROR_INTERNAL);
        assert_eq!(last_message(), "jitport panicked: plain");
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        guard(|| Err(Failure::invalid(format_args!("x{}", "é".repeat(600)))));
        assert_eq!(last_message(), std::format!("x{}...", "é".repeat(505)));
    }
}
