//! The debug objects that a controller registers for gdb.

use std::collections::BTreeMap;

use jitport_core::platform::{Addr, RawResult, Span};

use super::{readable_range, status_wrapper};
use crate::fork_locks::PerProcess;
use crate::tools::gdb::Listed;

/// By the address of their image.
static ENTRIES: PerProcess<BTreeMap<Addr, Listed>> = PerProcess::for_static(BTreeMap::new());

/// From a range to an `Error`. Released LLVMs add a bool that asks to keep the debugger waiting,
/// which only saves it work, so it is told at once either way.
pub(super) unsafe extern "C" fn register(args: *const u8, len: usize) -> RawResult {
    let body = |args: &[u8]| {
        let image = readable_range(args, "the debug object")?;
        let mut entries = ENTRIES.lock();
        if image.is_empty() || entries.contains_key(&image.start()) {
            return Err(format!("the debug object at {image} is empty or already registered"));
        }
        entries.insert(image.start(), Listed::add(image));
        Ok(())
    };
    // SAFETY: a wrapper function's caller passes `len` bytes.
    unsafe { status_wrapper(args, len, body) }
}

/// From a range to an `Error`.
pub(super) unsafe extern "C" fn deregister(args: *const u8, len: usize) -> RawResult {
    let body = |args: &[u8]| {
        let image = readable_range(args, "the debug object")?;
        match forget(image.split_at(1).0) {
            0 => Err(format!("the debug object at {image} is not registered")),
            _ => Ok(()),
        }
    };
    // SAFETY: a wrapper function's caller passes `len` bytes.
    unsafe { status_wrapper(args, len, body) }
}

/// Removes the images that start in `span`, and counts them.
pub(super) fn forget(span: Span) -> usize {
    ENTRIES.lock().extract_if(span.start()..span.end(), |_, _| true).count()
}

/// The first thing that `find` makes of a registered image.
#[cfg(feature = "symbolize")]
pub(in crate::executor) fn find_in_images<T>(
    mut find: impl FnMut(&[u8]) -> Option<T>,
) -> Option<T> {
    ENTRIES.lock().values().find_map(|entry| {
        // SAFETY: the image was readable, and its pages cannot go while the lock is held.
        find(unsafe { crate::tools::bytes_of(entry.image()) })
    })
}
