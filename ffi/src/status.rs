//! How a call fails.

use core::ffi::c_char;
use core::fmt::{self, Display, Write};

use jitport_core::platform::PlatformError;

use crate::host;

/// `JITPORT_OK`, or one of the `JITPORT_ERROR_` codes. Later versions may add more.
pub type jitport_status = i32;

/// Success.
pub const JITPORT_OK: jitport_status = 0;
/// An argument is null or makes no sense.
pub const JITPORT_ERROR_INVALID: jitport_status = 1;
/// The host has no more memory, address space or mappings.
pub const JITPORT_ERROR_NO_MEMORY: jitport_status = 2;
/// The operating system, a driver or a callback refused for another reason.
pub const JITPORT_ERROR_REFUSED: jitport_status = 3;
/// No room is left within branch reach.
pub const JITPORT_ERROR_OUT_OF_REACH: jitport_status = 4;
/// A budget or another limit would be passed.
pub const JITPORT_ERROR_OVER_LIMIT: jitport_status = 5;
/// Nothing live has this address or name.
pub const JITPORT_ERROR_NOT_LIVE: jitport_status = 6;
/// The buffer is sealed, or the draft is published.
pub const JITPORT_ERROR_SEALED: jitport_status = 7;
/// Something else is using it.
pub const JITPORT_ERROR_BUSY: jitport_status = 8;
/// An action or a handler ran, and failed.
pub const JITPORT_ERROR_FAILED: jitport_status = 9;
/// No handler knows the opcode.
pub const JITPORT_ERROR_UNHANDLED: jitport_status = 10;
/// The time ran out.
pub const JITPORT_ERROR_TIMED_OUT: jitport_status = 11;
/// It has been closed, stopped or detached in good order.
pub const JITPORT_ERROR_CLOSED: jitport_status = 12;
/// The peer died, or broke the protocol.
pub const JITPORT_ERROR_PEER: jitport_status = 13;
/// A fault in jitport. The handle that was used is fit only to be freed.
pub const JITPORT_ERROR_INTERNAL: jitport_status = 14;

/// Why a call failed.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct jitport_error {
    /// What the call returned.
    pub status: jitport_status,
    /// The `errno`, or the code of the driver or callback that refused, unchanged. Otherwise 0.
    pub os_error: i32,
    /// UTF-8 that ends with a NUL. A message that was cut ends with `...`.
    pub message: [c_char; 1016],
}

impl jitport_error {
    pub(crate) const NONE: Self = Self { status: JITPORT_OK, os_error: 0, message: [0; _] };
}

/// The calling thread's last failure. Success leaves it as it is. The pointer is never null.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_last_error() -> *const jitport_error {
    host::thread_error()
}

/// A failure that has been left for [`jitport_last_error`].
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
    status_of(host::enter(body))
}

#[inline]
pub(crate) fn status_of(outcome: Result) -> jitport_status {
    match outcome {
        Ok(()) => JITPORT_OK,
        Err(Failure(status)) => status,
    }
}

/// Lends `message` as a C string, cut to the length of an error's.
pub(crate) fn with_c_string<R>(message: &dyn Display, f: impl FnOnce(*const c_char) -> R) -> R {
    let mut text = jitport_error::NONE.message;
    write_c_string(&mut text, message);
    f(text.as_ptr())
}

/// `zeros` has room for more than the ellipsis and the NUL.
fn write_c_string(zeros: &mut [c_char], message: &dyn Display) {
    const ELLIPSIS: &str = "...";

    struct Cursor<'a> {
        text: &'a mut [c_char],
        len: usize,
    }

    impl Cursor<'_> {
        fn push(&mut self, part: &str) {
            for (to, from) in self.text[self.len..].iter_mut().zip(part.bytes()) {
                *to = from as c_char;
            }
            self.len += part.len();
        }
    }

    impl Write for Cursor<'_> {
        fn write_str(&mut self, part: &str) -> fmt::Result {
            let fits = part.floor_char_boundary(self.text.len() - ELLIPSIS.len() - 1 - self.len);
            self.push(&part[..fits]);
            if fits == part.len() { Ok(()) } else { Err(fmt::Error) }
        }
    }

    let mut cursor = Cursor { text: zeros, len: 0 };
    if write!(cursor, "{message}").is_err() {
        cursor.push(ELLIPSIS);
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
