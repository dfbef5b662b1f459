//! The `.eh_frame` sections that a controller registers.

use std::collections::BTreeMap;
use std::sync::Mutex;

use jitport_core::platform::{Addr, RawResult, Span};

use super::{readable_range, status_wrapper, take_within};
use crate::os::lock;
use crate::tools::unwinder;

/// The sections that are registered. libgcc aborts when asked to remove any other.
static SECTIONS: Mutex<BTreeMap<Addr, ()>> = Mutex::new(BTreeMap::new());

const WHAT: &str = "the unwind table";

/// From a range to an `Error`.
pub(super) unsafe extern "C" fn register(args: *const u8, len: usize) -> RawResult {
    let body = |args: &[u8]| {
        let section = readable_range(args, WHAT)?;
        if section.is_empty() {
            return Ok(());
        }
        let mut sections = lock(&SECTIONS);
        if sections.contains_key(&section.start()) {
            return Err(format!("{WHAT} at {section} is already registered"));
        }
        // SAFETY: the controller answers for the contents, and `forget` runs before they go.
        unsafe { unwinder::add(section.start()) }.map_err(|error| error.to_string())?;
        sections.insert(section.start(), ());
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
    let remove = |(start, ()): &(Addr, ())| unsafe { unwinder::remove(*start) };
    take_within(&mut lock(&SECTIONS), span).inspect(remove).count()
}
