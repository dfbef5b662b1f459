//! The status codes, and the record of a failure.

use core::ffi::c_char;
use core::fmt::Display;

use jitport_core::internal::write_truncated;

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
/// Compiled code faulted, or was stopped.
pub const JITPORT_ERROR_TRAPPED: jitport_status = 15;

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

/// Lends `message` as a C string, cut to the length of an error's.
pub(crate) fn with_c_string<R>(message: &dyn Display, f: impl FnOnce(*const c_char) -> R) -> R {
    let mut text = jitport_error::NONE.message;
    write_c_string(&mut text, message);
    f(text.as_ptr())
}

/// Writes `message` over the start of `zeros`. It is cut if need be, so that a zero is left.
pub(crate) fn write_c_string(zeros: &mut [c_char], message: &dyn Display) {
    let (capacity, mut unwritten) = (zeros.len() - 1, zeros.iter_mut());
    write_truncated(message, capacity, &mut |part| {
        part.bytes().zip(&mut unwritten).for_each(|(from, to)| *to = from as c_char);
    });
}
