//! The debug objects that a controller registers for gdb.

use std::collections::BTreeMap;

use jitport_core::platform::{Addr, Span};

use super::readable_range;
use crate::fork_locks::PerProcess;
use crate::tools::gdb::RegisteredImage;

/// Keyed by the address of the image.
static ENTRIES: PerProcess<BTreeMap<Addr, RegisteredImage>> =
    PerProcess::for_static(BTreeMap::new());

/// After the range, released LLVMs send a bool that allows telling the debugger later. That would
/// only save work, so it is ignored.
pub(super) fn register(args: &[u8]) -> Result<(), String> {
    let image = readable_range(args, "the debug object")?;
    let mut entries = ENTRIES.lock();
    if image.is_empty() || entries.contains_key(&image.start()) {
        return Err(format!("the debug object at {image} is empty or already registered"));
    }
    entries.insert(image.start(), RegisteredImage::add(image));
    Ok(())
}

pub(super) fn deregister(args: &[u8]) -> Result<(), String> {
    let image = readable_range(args, "the debug object")?;
    match forget(image.split_at(1).0) {
        0 => Err(format!("the debug object at {image} is not registered")),
        _ => Ok(()),
    }
}

/// Removes the images that start in `span`, and counts them.
pub(super) fn forget(span: Span) -> usize {
    ENTRIES.lock().extract_if(span.start()..span.end(), |_, _| true).count()
}

/// Calls `find` on each registered image, until it returns something.
#[cfg(feature = "symbolize")]
pub(in crate::executor) fn find_in_images<T>(
    mut find: impl FnMut(&[u8]) -> Option<T>,
) -> Option<T> {
    ENTRIES.lock().values().find_map(|entry| {
        // SAFETY: the image was readable, and its pages cannot be freed while the lock is held.
        find(unsafe { crate::tools::bytes_of(entry.image()) })
    })
}
