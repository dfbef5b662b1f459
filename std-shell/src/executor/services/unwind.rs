//! The `.eh_frame` sections that a controller, or the ORC runtime, registers.

use jitport_core::platform::{Addr, RawResult, Span};

use super::{readable_range, status_wrapper};
use crate::diagnostics::log_error;
use crate::tools::unwinder;
pub(super) use crate::tools::unwinder::remove_within as forget;

const WHAT: &str = "the unwind table";

/// From a range to an `Error`.
pub(super) unsafe extern "C" fn register(args: *const u8, len: usize) -> RawResult {
    let body = |args: &[u8]| match readable_range(args, WHAT)? {
        section if section.is_empty() => Ok(()),
        // SAFETY: the controller answers for the contents, and `forget` runs before they go.
        section => unsafe { unwinder::add(section.start()) }
            .map_err(|error| format!("{WHAT} at {section}: {error}")),
    };
    // SAFETY: a wrapper function's caller passes `len` bytes.
    unsafe { status_wrapper(args, len, body) }
}

/// From a range to an `Error`.
pub(super) unsafe extern "C" fn deregister(args: *const u8, len: usize) -> RawResult {
    let body = |args: &[u8]| {
        let section = readable_range(args, WHAT)?;
        if forget(section.split_at(1).0) == 0 && !section.is_empty() {
            return Err(format!("{WHAT} at {section} is not registered"));
        }
        Ok(())
    };
    // SAFETY: a wrapper function's caller passes `len` bytes.
    unsafe { status_wrapper(args, len, body) }
}

/// The ORC runtime tells only one unwinder: LLVM's libunwind, if it finds these two functions of
/// that library. It gets ours, which tell them all.
pub(super) fn stand_in(name: &[u8]) -> Option<Addr> {
    let function: unsafe extern "C" fn(*const u8) = match name {
        b"__unw_add_dynamic_eh_frame_section" => add_section,
        b"__unw_remove_dynamic_eh_frame_section" => remove_section,
        _ => return None,
    };
    Some(Addr::from_ptr(function as *const ()))
}

unsafe extern "C" fn add_section(section: *const u8) {
    // LLVM 19 registers a section before it has loaded it. libgcc ignores one that is empty, and
    // then aborts when it is asked to remove what has been loaded there since.
    // SAFETY: a section starts with the length of its first entry.
    if unsafe { section.cast::<u32>().read_unaligned() } == 0 {
        return;
    }
    // SAFETY: the caller passes a section, as libunwind requires.
    unsafe { unwinder::add(Addr::from_ptr(section)) }.unwrap_or_else(log_error);
}

extern "C" fn remove_section(section: *const u8) {
    forget(Span::new(Addr::from_ptr(section), 1).unwrap_or_default());
}
