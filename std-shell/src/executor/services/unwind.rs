//! The `.eh_frame` sections that a controller, or the ORC runtime, registers.

use jitport_core::platform::{Addr, Span};

use super::readable_range;
use crate::diagnostics::log_error;
use crate::tools::unwinder;
pub(super) use crate::tools::unwinder::remove_within as forget;

const WHAT: &str = "the unwind table";

pub(super) fn register(args: &[u8]) -> Result<(), String> {
    match readable_range(args, WHAT)? {
        section if section.is_empty() => Ok(()),
        // SAFETY: the controller is trusted with the table, and `forget` runs before it is freed.
        section => unsafe { unwinder::add(section) }
            .map_err(|error| format!("{WHAT} at {section}: {error}")),
    }
}

pub(super) fn deregister(args: &[u8]) -> Result<(), String> {
    let section = readable_range(args, WHAT)?;
    if forget(section.split_at(1).0) == 0 && !section.is_empty() {
        return Err(format!("{WHAT} at {section} is not registered"));
    }
    Ok(())
}

/// Code that imports one of libgcc's functions, or can find it, may give it a table that hides
/// joined ones.
pub(super) fn note_look_up(name: &[u8]) {
    if name.starts_with(b"__register_frame") || matches!(name, b"dlsym" | b"dlvsym") {
        unwinder::stop_joining();
    }
}

/// The ORC runtime registers tables with only one unwinder: LLVM's libunwind, if it finds these two
/// functions of that library. So it gets our versions, which register with every unwinder.
pub(super) fn interposer(name: &[u8]) -> Option<Addr> {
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
    // Its length is not known, and for a lazy link its records cannot be followed to find it.
    let section = Span::new(Addr::from_ptr(section), 0).unwrap_or_default();
    // SAFETY: the caller passes a section, as libunwind requires.
    unsafe { unwinder::add(section) }.unwrap_or_else(log_error);
}

extern "C" fn remove_section(section: *const u8) {
    forget(Span::new(Addr::from_ptr(section), 1).unwrap_or_default());
}
