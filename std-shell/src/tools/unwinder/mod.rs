//! Telling the process's unwinders about `.eh_frame` sections.
//!
//! A process may have several unwinders, and which one handles a throw depends on how the thrower
//! was linked. So every section goes to all of them, also to one that is loaded later.

mod loaded;

use std::collections::BTreeSet;
use std::sync::Mutex;

use jitport_core::platform::{Addr, PlatformError, Span};

use crate::fork_locks::locked;
use loaded::Unwinder;

/// Every section here is registered with every unwinder here.
struct Registry {
    unwinders: Vec<Unwinder>,
    sections: BTreeSet<Addr>,
    /// How many libraries had been loaded at the last search for unwinders.
    libraries_searched: Option<u64>,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    unwinders: Vec::new(),
    sections: BTreeSet::new(),
    libraries_searched: None,
});

/// Gives all sections to any unwinder that has been loaded since the last call.
fn find_new_unwinders() {
    // Listing libraries takes a lock of the loader's, so forks must wait: a child would find it held.
    let unsearched = locked(&REGISTRY, |registry| {
        let count = Some(loaded::library_count());
        (registry.libraries_searched != count).then(|| (count, loaded::library_paths()))
    });
    let Some((count, paths)) = unsearched else { return };
    let candidates = loaded::candidates(&paths);
    locked(&REGISTRY, |registry| {
        registry.libraries_searched = count;
        for exports in candidates {
            if !registry.unwinders.iter().any(|known| exports.is_of(known))
                && let Some(unwinder) = Unwinder::probe(exports)
            {
                // SAFETY: a section stays for as long as it is in the set.
                registry.sections.iter().for_each(|&section| unsafe { unwinder.add(section) });
                registry.unwinders.push(unwinder);
            }
        }
    });
}

/// Tells every unwinder about `section`. It fails if that has been done, or the process has none.
///
/// # Safety
///
/// A valid `.eh_frame` section starts there, and stays until it is removed.
pub(crate) unsafe fn add(section: Addr) -> Result<(), PlatformError> {
    let refusal = |code, reason| PlatformError::new("registering an unwind table", code, reason);
    find_new_unwinders();
    locked(&REGISTRY, |registry| {
        if registry.unwinders.is_empty() {
            return Err(refusal(libc::ENOSYS, "the process has no unwinder"));
        }
        if !registry.sections.insert(section) {
            return Err(refusal(libc::EEXIST, "it is already registered"));
        }
        // SAFETY: the caller's promise, and it was not in the set.
        registry.unwinders.iter().for_each(|unwinder| unsafe { unwinder.add(section) });
        Ok(())
    })
}

/// Removes the sections that start in `span`, and counts them.
pub(crate) fn remove_within(span: Span) -> usize {
    locked(&REGISTRY, |Registry { unwinders, sections, .. }| {
        // SAFETY: it was in the set.
        let remove =
            |&section: &Addr| unwinders.iter().for_each(|it| unsafe { it.remove(section) });
        sections.extract_if(span.start()..span.end(), |_| true).inspect(remove).count()
    })
}

/// Has each unwinder sort the tables that are new to it, of which one describes `pc`.
pub(super) fn sort_new_tables(pc: Addr) {
    locked(&REGISTRY, |registry| registry.unwinders.iter().for_each(|it| it.sort_new_tables(pc)));
}
