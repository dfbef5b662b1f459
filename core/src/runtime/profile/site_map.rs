//! A hash table from places to sites, with linear probing, one writer and readers that never wait.
//!
//! Deleting by shifting entries back could hide one from a reader, and tombstones would pile up. So
//! an entry never moves within a table. Instead each slot counts the entries that were displaced
//! past it, and a search ends at a slot whose count is zero. A table that has been outgrown is kept
//! for readers that may still be in it; together those are smaller than the newest.

#![allow(unsafe_code, reason = "readers reach the newest table through a pointer")]

use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::site::{Header, Place, Site};
use crate::collections::{Boxed, List};
use crate::platform::{Platform, PlatformError};
use crate::sync::{AtomicPtr, AtomicU32};

const FIRST_LEN: usize = if cfg!(loom) { 2 } else { 16 };

#[derive(Default)]
struct Slot {
    site: AtomicPtr<Header>,
    hash: AtomicU32,
    displaced: AtomicU32,
}

struct Table<P: Platform>(List<Slot, P>);

impl<P: Platform> Table<P> {
    /// Every slot, in the order of a search for `hash`.
    fn search(&self, hash: u32) -> impl Iterator<Item = &Slot> {
        let (before, after) = self.0.split_at(hash as usize & (self.0.len() - 1));
        after.iter().chain(before)
    }

    fn insert(&self, hash: u32, site: Site) {
        for slot in self.search(hash) {
            if Site::load(&slot.site).is_none() {
                slot.hash.store(hash, Relaxed);
                return Site::store(Some(site), &slot.site);
            }
            slot.displaced.fetch_add(1, Relaxed);
        }
    }
}

fn hash((function, offset): Place) -> u32 {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    let mixed = (function.get() as u64).wrapping_mul(GOLDEN).wrapping_add(offset.into());
    ((mixed ^ mixed >> 32).wrapping_mul(GOLDEN) >> 32) as u32
}

/// The readers' half. The [`SiteMapWriter`] that it is written with must last as long as it is
/// read.
pub(super) struct SiteMap<P: Platform>(AtomicPtr<Table<P>>);

/// The writer's half.
pub(super) struct SiteMapWriter<P: Platform> {
    /// Every table that there has been, the newest last.
    all: List<Boxed<Table<P>, P>, P>,
    entries: usize,
}

impl<P: Platform> SiteMap<P> {
    pub(super) fn new(platform: &P) -> (Self, SiteMapWriter<P>) {
        (Self(AtomicPtr::default()), SiteMapWriter { all: List::new(platform), entries: 0 })
    }

    /// The site that is assigned to `place`, and its version.
    pub(super) fn find(&self, place: Place) -> Option<(Site, u32)> {
        // SAFETY: the pointer is null or to a boxed table, which `SiteMapWriter` keeps.
        let table = unsafe { self.0.load(Acquire).as_ref() }?;
        let hash = hash(place);
        for slot in table.search(hash) {
            if let Some(site) = Site::load(&slot.site)
                && slot.hash.load(Relaxed) == hash
                && let Some(version) = site.version_for(place)
            {
                return Some((site, version));
            }
            if slot.displaced.load(Relaxed) == 0 {
                break;
            }
        }
        None
    }

    /// Makes room for one more entry.
    pub(super) fn reserve(&self, writer: &mut SiteMapWriter<P>) -> Result<(), PlatformError> {
        let len = writer.newest().len();
        if writer.entries < len / 2 {
            return Ok(());
        }
        let platform = writer.all.platform();
        let slots = List::from_fn(platform, FIRST_LEN.max(len * 2), |_| Slot::default())?;
        let larger = Boxed::new(platform, Table(slots))?;
        for slot in writer.newest() {
            if let Some(site) = Site::load(&slot.site) {
                larger.insert(slot.hash.load(Relaxed), site);
            }
        }
        let newest = ptr::from_ref::<Table<P>>(&larger).cast_mut();
        writer.all.push(larger)?;
        self.0.store(newest, Release);
        Ok(())
    }
}

impl<P: Platform> SiteMapWriter<P> {
    /// Adds an entry that [`SiteMap::reserve`] has made room for.
    pub(super) fn insert(&mut self, place: Place, site: Site) {
        self.all.last().expect("room was reserved").insert(hash(place), site);
        self.entries += 1;
    }

    pub(super) fn remove(&mut self, place: Place, site: Site) {
        for slot in self.all.last().expect("the entry is in it").search(hash(place)) {
            if Site::load(&slot.site) == Some(site) {
                Site::store(None, &slot.site);
                break;
            }
            slot.displaced.fetch_sub(1, Relaxed);
        }
        self.entries -= 1;
    }

    pub(super) fn len(&self) -> usize {
        self.entries
    }

    pub(super) fn sites(&self) -> impl Iterator<Item = Site> {
        self.newest().iter().filter_map(|slot| Site::load(&slot.site))
    }

    fn newest(&self) -> &[Slot] {
        self.all.last().map_or(&[], |table| &table.0)
    }
}
