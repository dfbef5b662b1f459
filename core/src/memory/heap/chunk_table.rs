//! The heap's side tables: an owner for each chunk, and a boundary tag for each granule.
//!
//! A published block is tagged at its first granule, and a hole at its first and last. Every other
//! tag is blank, so checking an address or finding a block's free neighbours takes no search. The
//! one exception is freed code that waits for a barrier, which its arena untags a batch at a time.

#![allow(clippy::disallowed_types, reason = "the tags lie in raw pages, and locks order them")]

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicU32};

use super::free_lists::HoleId;
use super::geometry::{Extent, GRANULE, Geometry, Run};
use crate::collections::List;
use crate::memory::reservation::{Reservation, part};
use crate::platform::{Platform, PlatformError, Span};
use crate::prefetch::will_load;

const BYTES_PER_TAG_BYTE: usize = GRANULE / size_of::<u32>();
const NO_OWNER: u8 = u8::MAX;

/// The number of an arena.
pub(super) type ArenaId = u8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tag {
    Blank,
    /// A published block of this many bytes starts here.
    Live(usize),
    /// This hole starts or ends here.
    Hole(HoleId),
}

impl Tag {
    /// Set in the tag of a block. No block's length and no hole's number has this bit.
    const LIVE: u32 = 1 << 31;

    #[inline]
    fn from_bits(bits: u32) -> Self {
        match bits {
            0 => Self::Blank,
            Self::LIVE.. => Self::Live((bits - Self::LIVE) as usize),
            _ => Self::Hole(HoleId(bits - 1)),
        }
    }

    #[inline]
    fn to_bits(self) -> u32 {
        match self {
            Self::Blank => 0,
            Self::Live(len) => Self::LIVE + len as u32,
            Self::Hole(HoleId(id)) => id + 1,
        }
    }
}

/// The arenas' locks order every access that matters here, so the atomics are relaxed.
pub(super) struct ChunkTable<P: Platform> {
    geometry: Geometry,
    owners: List<AtomicU8, P>,
    tags: Reservation<P>,
}

impl<P: Platform> ChunkTable<P> {
    pub(super) fn new(platform: &P, geometry: Geometry) -> Result<Self, PlatformError> {
        let tags = Reservation::new(platform, geometry.len() / BYTES_PER_TAG_BYTE)?;
        let owners = List::from_fn(platform, geometry.chunks, |_| AtomicU8::new(NO_OWNER))?;
        Ok(Self { geometry, owners, tags })
    }

    /// A hint that the tag at `offset`, which may be any, is about to be used.
    pub(super) fn prefetch(&self, offset: usize) {
        will_load(self.tags.span().start().as_ptr::<u32>().wrapping_add(offset / GRANULE));
    }

    /// The arena that had the chunk at `offset` a moment ago.
    pub(super) fn owner_at(&self, offset: usize) -> Option<ArenaId> {
        let owner = self.owners.get(self.geometry.chunk_at(offset))?.load(Relaxed);
        (owner != NO_OWNER).then_some(owner)
    }

    /// # Safety
    ///
    /// The caller holds the lock of the arena that gains or loses `run`. If it gains, the tags of
    /// `run` are committed.
    pub(super) unsafe fn set_owner(&self, run: Run, owner: Option<ArenaId>) {
        self.owners[run].iter().for_each(|entry| entry.store(owner.unwrap_or(NO_OWNER), Relaxed));
    }

    /// # Safety
    ///
    /// The caller holds the lock of `owner` for as long as it uses the result.
    pub(super) unsafe fn tags_of(&self, owner: ArenaId) -> Tags<'_, P> {
        Tags { table: self, owner }
    }

    /// Makes a block one that can be freed by its address. This needs no lock: a neighbour that
    /// is being freed sees no hole here before or after, and only a thread that has been given the
    /// block's address may free it.
    ///
    /// # Safety
    ///
    /// A block of the caller's starts at `offset`.
    pub(super) unsafe fn mark_live(&self, offset: usize, len: usize) {
        // SAFETY: a chunk that holds a block is owned.
        unsafe { self.tag(offset) }.store(Tag::Live(len).to_bits(), Relaxed);
    }

    /// The pages that hold the tags of `run`, to be committed or discarded with it. A page that
    /// also holds tags of a chunk that is not `vacant` is left out.
    pub(super) fn pages_only_for(&self, run: &Run, vacant: impl Fn(usize) -> bool) -> Option<Span> {
        let page_size = self.tags.platform().page_size();
        let group = (page_size * BYTES_PER_TAG_BYTE / self.geometry.chunk_len()).max(1);
        let is_vacant = |mut chunks: Run| chunks.all(|n| n >= self.geometry.chunks || vacant(n));
        let (below, above) = (run.start - run.start % group, run.end.next_multiple_of(group));
        let start = if is_vacant(below..run.start) { below } else { below + group };
        let end = if is_vacant(run.end..above) { above } else { above - group };
        let Extent { start, end } = self.geometry.extent_of(&(start..end));
        let offsets = start / BYTES_PER_TAG_BYTE..end / BYTES_PER_TAG_BYTE;
        (start < end).then(|| part(self.tags.span(), offsets))
    }

    /// # Safety
    ///
    /// The chunk at `offset` is owned for as long as the result is used.
    unsafe fn tag(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the tags of an owned chunk are committed.
        unsafe { &*self.tags.span().start().as_ptr::<AtomicU32>().add(offset / GRANULE) }
    }
}

/// The tags of one arena's chunks. All others read as blank, so holes of two arenas never coalesce.
pub(super) struct Tags<'a, P: Platform> {
    table: &'a ChunkTable<P>,
    owner: ArenaId,
}

impl<P: Platform> Tags<'_, P> {
    pub(super) fn get(&self, offset: usize) -> Tag {
        self.owned_tag(offset).map_or(Tag::Blank, |tag| Tag::from_bits(tag.load(Relaxed)))
    }

    pub(super) fn set(&self, offset: usize, tag: Tag) {
        self.owned_tag(offset).expect("an arena tags its own chunks").store(tag.to_bits(), Relaxed);
    }

    fn owned_tag(&self, offset: usize) -> Option<&AtomicU32> {
        let is_ours = self.table.owner_at(offset) == Some(self.owner);
        // SAFETY: the chunk stays this arena's while its lock is held.
        is_ours.then(|| unsafe { self.table.tag(offset) })
    }
}
