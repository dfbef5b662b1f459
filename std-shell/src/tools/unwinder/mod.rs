//! Telling the process's unwinders about `.eh_frame` sections.
//!
//! A process may have several unwinders, and which one handles a throw depends on how the thrower
//! was linked. So every section goes to all of them, also to one that is loaded later.
//!
//! libgcc up to 12 searches a list of sections for each frame of a throw, and for each removal. So
//! it gets one [`range_table`] for all the functions in a heap, or in an executor's range of slabs.

pub(super) mod entries;
mod libgcc;
mod loaded;
mod packed_array;
mod range_table;

use std::collections::BTreeMap;
use std::sync::Mutex;

use jitport_core::platform::{Addr, PlatformError, Span};

use crate::fork_locks::locked;
use entries::Entry;
use loaded::Unwinder;
use range_table::RangeTables;

/// The entries of each section, by its start. A section that cannot be parsed has none.
type Sections = BTreeMap<Addr, Box<[Entry]>>;

/// Every section here is registered with every unwinder here.
struct Registry {
    unwinders: Vec<RangeTables>,
    sections: Sections,
    /// How many libraries had been loaded at the last search for unwinders.
    libraries_searched: Option<u64>,
    may_join: bool,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    unwinders: Vec::new(),
    sections: BTreeMap::new(),
    libraries_searched: None,
    may_join: true,
});

impl Registry {
    /// Gives all sections to those of `candidates` that are new.
    fn adopt(&mut self, candidates: Vec<loaded::Exports>) {
        for exports in candidates {
            if !self.unwinders.iter().any(|known| exports.is_of(known.unwinder()))
                && let Some(mut unwinder) = Unwinder::probe(exports).map(RangeTables::new)
            {
                for &section in self.sections.keys() {
                    // SAFETY: a section stays for as long as it is in the registry.
                    unsafe { unwinder.add(section, &self.sections, self.may_join) };
                }
                self.unwinders.push(unwinder);
            }
        }
    }

    /// # Safety
    ///
    /// As for [`add`].
    unsafe fn add(&mut self, section: Addr, entries: Box<[Entry]>) -> Result<(), PlatformError> {
        let refusal =
            |code, reason| PlatformError::new("registering an unwind table", code, reason);
        if self.unwinders.is_empty() {
            return Err(refusal(libc::ENOSYS, "the process has no unwinder"));
        }
        if self.sections.contains_key(&section) {
            return Err(refusal(libc::EEXIST, "it is already registered"));
        }
        self.sections.insert(section, entries);
        for unwinder in &mut self.unwinders {
            // SAFETY: the caller's promise, and it was not registered.
            unsafe { unwinder.add(section, &self.sections, self.may_join) };
        }
        Ok(())
    }
}

/// Tells every unwinder about `section`. It fails if that has been done, or the process has none.
///
/// # Safety
///
/// It is a valid `.eh_frame` section, has a terminator at or just after its end, and stays until it
/// is removed. If its length is given as zero, it is passed on unread.
pub(crate) unsafe fn add(section: Span) -> Result<(), PlatformError> {
    // SAFETY: the caller's promise.
    let mut entries = Some(entries::of(unsafe { super::bytes_of(section) }));
    // SAFETY: the caller's promise.
    let mut add = |registry: &mut Registry| unsafe {
        registry.add(section.start(), entries.take().unwrap_or_default())
    };
    // Listing libraries takes a lock of the loader's, so forks must wait: a child would find it held.
    let outcome = locked(&REGISTRY, |registry| match Some(loaded::library_count()) {
        count if count == registry.libraries_searched => Ok(add(registry)),
        count => Err((count, loaded::library_paths())),
    });
    outcome.unwrap_or_else(|(count, paths)| {
        let candidates = loaded::candidates(&paths);
        locked(&REGISTRY, |registry| {
            registry.libraries_searched = count;
            registry.adopt(candidates);
            add(registry)
        })
    })
}

/// Keeps all sections apart from now on, since others may be registered among them.
#[cfg(feature = "executor")]
pub(crate) fn stop_joining() {
    locked(&REGISTRY, |Registry { unwinders, sections, may_join, .. }| {
        if std::mem::take(may_join) {
            // SAFETY: these are the sections that have been added.
            unwinders.iter_mut().for_each(|unwinder| unsafe { unwinder.split_all(sections) });
        }
    });
}

/// Removes the sections that start in `span`, and counts them.
pub(crate) fn remove_within(span: Span) -> usize {
    locked(&REGISTRY, |Registry { unwinders, sections, .. }| {
        let mut count = 0;
        while let Some((&section, _)) = sections.range(span.start()..span.end()).next() {
            let entries = sections.remove(&section).unwrap_or_default();
            for unwinder in unwinders.iter_mut() {
                // SAFETY: it was registered.
                unsafe { unwinder.remove(section, &entries, sections) };
            }
            count += 1;
        }
        count
    })
}
