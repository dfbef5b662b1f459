//! Telling the process's unwinder about `.eh_frame` sections.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::sync::{LazyLock, Mutex};

use jitport_core::platform::{Addr, RawResult, Span};

use super::code_pages::take_within;
use super::{readable_range, status_wrapper};
use crate::dispatch::lock;

type TakesSection = unsafe extern "C" fn(start: *const c_void);

unsafe extern "C" {
    fn __register_frame(start: *const c_void);
    fn __deregister_frame(start: *const c_void);
}

struct Unwinder {
    add: TakesSection,
    remove: TakesSection,
}

/// LLVM's libunwind has `__register_frame` too, but takes one entry where libgcc takes a section.
/// So the choice is made by what the process has loaded, not by its target.
static UNWINDER: LazyLock<Unwinder> = LazyLock::new(|| {
    let find = |name: &CStr| {
        // SAFETY: both names that are looked up are functions of this type, or absent.
        unsafe {
            let function = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            std::mem::transmute::<*mut c_void, Option<TakesSection>>(function)
        }
    };
    let add = find(c"__unw_add_dynamic_eh_frame_section");
    match add.zip(find(c"__unw_remove_dynamic_eh_frame_section")) {
        Some((add, remove)) => Unwinder { add, remove },
        None => Unwinder { add: __register_frame, remove: __deregister_frame },
    }
});

/// The sections that are registered. libgcc aborts when asked to remove any other.
static SECTIONS: Mutex<BTreeMap<Addr, ()>> = Mutex::new(BTreeMap::new());

const WHAT: &str = "the unwind table";

/// From a range to an `Error`.
pub(super) unsafe extern "C" fn register(args: *const u8, len: usize) -> RawResult {
    let body = |args: &[u8]| {
        let (section, unwinder) = (readable_range(args, WHAT)?, &*UNWINDER);
        if section.is_empty() {
            return Ok(());
        }
        let mut sections = lock(&SECTIONS);
        if sections.insert(section.start(), ()).is_some() {
            return Err(format!("{WHAT} at {section} is already registered"));
        }
        // SAFETY: the controller answers for the contents, and `forget` runs before they go.
        unsafe { (unwinder.add)(section.start().as_ptr()) };
        Ok(())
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

/// Deregisters the sections that start in `span`, and counts them.
pub(super) fn forget(span: Span) -> usize {
    // SAFETY: each was registered, and is still there.
    let remove = |(start, ()): &(Addr, ())| unsafe { (UNWINDER.remove)(start.as_ptr()) };
    take_within(&mut lock(&SECTIONS), span).inspect(remove).count()
}
