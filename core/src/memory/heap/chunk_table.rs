//! The heap's side tables: an owner for each chunk, and a boundary tag for each granule.
//!
//! A published block is tagged at its first granule, and a hole at its first and last. Every other
//! tag is blank, so checking an address or finding a block's free neighbours takes no search.
//!
//! The block around an address is found without a lock, by looking back through the tags of one
//! chunk. So the tags of a chunk that has once had an owner stay readable.

#![allow(clippy::disallowed_types, reason = "the tags lie in raw pages, and locks order them")]

use core::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};

use super::free_lists::HoleId;
use super::geometry::{Extent, GRANULE, Geometry, Run};
use crate::memory::reservation::{Reservation, part};
use crate::platform::{Platform, PlatformError, Span};
use crate::prefetch::will_load;

const BYTES_PER_TAG_BYTE: usize = GRANULE / size_of::<u32>();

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

/// What is known of a chunk. It starts as zeros, on pages that take no memory until then.
struct Notes {
    /// One more than the number of its arena, or zero.
    owner: AtomicU8,
    /// The start of the last block that was published across the chunk's lower border.
    entering: AtomicU32,
    /// Whether a block starts here whose chunks are committed as it fills.
    starts_reserved: AtomicBool,
    /// Whether its tags are committed, on a platform where they then stay so.
    has_tags: AtomicBool,
}

/// The arenas' locks order most accesses. For [`block_at`](Self::block_at), which takes none, an
/// owner and a block's tag are stored with `Release`.
pub(super) struct ChunkTable<P: Platform> {
    geometry: Geometry,
    /// The notes of every chunk, and then the tags.
    memory: Reservation<P>,
    tags: Span,
}

impl<P: Platform> ChunkTable<P> {
    pub(super) fn new(platform: &P, geometry: Geometry) -> Result<Self, PlatformError> {
        let notes_len =
            (geometry.chunks * size_of::<Notes>()).next_multiple_of(platform.page_size());
        let memory = Reservation::new(platform, notes_len + geometry.len() / BYTES_PER_TAG_BYTE)?;
        let (notes, tags) = memory.span().split_at(notes_len);
        // SAFETY: the reservation is new.
        unsafe { platform.commit(notes) }?;
        Ok(Self { geometry, memory, tags })
    }

    /// A hint that the tag at `offset`, which may be any, is about to be used.
    pub(super) fn prefetch(&self, offset: usize) {
        will_load(self.tags.start().as_ptr::<u32>().wrapping_add(offset / GRANULE));
    }

    /// The arena that had the chunk at `offset` a moment ago.
    pub(super) fn owner_at(&self, offset: usize) -> Option<ArenaId> {
        self.load_owner(offset, Relaxed)
    }

    /// The published block that holds `offset`, and its arena. An empty block holds its start.
    pub(super) fn block_at(&self, offset: usize) -> Option<(Extent, ArenaId)> {
        // SAFETY: it is only called for a chunk that has been seen to have an owner.
        let tag = |offset| Tag::from_bits(unsafe { self.tag(offset) }.load(Acquire));
        self.load_owner(offset, Acquire)?;
        let chunk = self.geometry.chunk_at(offset);
        let granules = chunk * self.geometry.chunk_len() / GRANULE..offset / GRANULE + 1;
        let nearest = granules.rev().map(|n| n * GRANULE).find(|&at| tag(at) != Tag::Blank);
        // The note may be out of date, so only the tag that it leads to is believed.
        let start = nearest.unwrap_or_else(|| self.notes(chunk).entering.load(Relaxed) as usize);
        let owner = self.load_owner(start, Acquire)?;
        let Tag::Live(len) = tag(start) else { return None };
        // If the chunk has changed hands meanwhile, the tag may be another section's.
        let is_current = self.load_owner(start, Relaxed) == Some(owner);
        (is_current && offset - start < len.max(1)).then_some((start..start + len, owner))
    }

    /// Whether the caller's block at `offset` is one whose chunks are committed as it fills.
    pub(super) fn is_reserved(&self, offset: usize) -> bool {
        self.notes(self.geometry.chunk_at(offset)).starts_reserved.load(Relaxed)
    }

    pub(super) fn set_reserved(&self, offset: usize, is_reserved: bool) {
        self.notes(self.geometry.chunk_at(offset)).starts_reserved.store(is_reserved, Relaxed);
    }

    /// # Safety
    ///
    /// The caller holds the lock of the arena that gains or loses `run`. If it gains, the tags of
    /// `run` are committed.
    pub(super) unsafe fn set_owner(&self, run: Run, owner: Option<ArenaId>) {
        let entry = owner.map_or(0, |owner| owner + 1);
        self.all_notes()[run].iter().for_each(|notes| notes.owner.store(entry, Release));
    }

    /// # Safety
    ///
    /// The caller holds the lock of `owner` for as long as it uses the result.
    pub(super) unsafe fn tags_of(&self, owner: ArenaId) -> Tags<'_, P> {
        Tags { table: self, owner }
    }

    /// Makes a block one that can be found, and freed by its address. This needs no lock: a
    /// neighbour that is being freed sees no hole here before or after, and only a thread that has
    /// been given the block's address may free it.
    ///
    /// # Safety
    ///
    /// A block of the caller's starts at `offset`.
    #[inline]
    pub(super) unsafe fn mark_live(&self, offset: usize, len: usize) {
        for chunk in self.geometry.touched_by(&(offset..offset + len)).skip(1) {
            self.notes(chunk).entering.store(offset as u32, Relaxed);
        }
        // SAFETY: a chunk that holds a block is owned.
        unsafe { self.tag(offset) }.store(Tag::Live(len).to_bits(), Release);
    }

    /// Undoes [`mark_live`](Self::mark_live).
    ///
    /// # Safety
    ///
    /// As for that.
    pub(super) unsafe fn unmark_live(&self, offset: usize) {
        // SAFETY: a chunk that holds a block is owned.
        unsafe { self.tag(offset) }.store(Tag::Blank.to_bits(), Relaxed);
    }

    /// Makes the tags of `run` writable. They are blank.
    ///
    /// # Safety
    ///
    /// The caller holds the pool's lock, and `run` is among the chunks that are `vacant`.
    pub(super) unsafe fn commit_tags(
        &self,
        run: &Run,
        vacant: impl Fn(usize) -> bool,
    ) -> Result<(), PlatformError> {
        let platform = self.memory.platform();
        // SAFETY: the pages hold only blank tags. Either they stay readable throughout, or they
        // have never been committed, and so nothing reads them.
        let commit =
            |pages: Option<Span>| pages.map_or(Ok(()), |it| unsafe { platform.commit(it) });
        if self.can_discard_tags() {
            return commit(self.pages_only_for(run, vacant));
        }
        let lacks_tags = |chunk: usize| !self.notes(chunk).has_tags.load(Relaxed);
        for chunk in run.clone().filter(|&chunk| lacks_tags(chunk)) {
            commit(self.pages_only_for(&(chunk..chunk + 1), lacks_tags))?;
            self.notes(chunk).has_tags.store(true, Relaxed);
        }
        Ok(())
    }

    /// Gives back the memory of the tags of `run`, if they can still be read afterwards.
    ///
    /// # Safety
    ///
    /// As for [`commit_tags`](Self::commit_tags).
    pub(super) unsafe fn discard_tags(&self, run: &Run, vacant: impl Fn(usize) -> bool) {
        if let Some(pages) = self.pages_only_for(run, vacant).filter(|_| self.can_discard_tags()) {
            // SAFETY: the pages hold only blank tags, and read the same whatever the outcome.
            let _ = unsafe { self.memory.platform().discard_to_zeros(pages) };
        }
    }

    /// Such a platform's discarded pages read as zeros.
    fn can_discard_tags(&self) -> bool {
        self.memory.platform().code_needs_readable_prefix()
    }

    fn load_owner(&self, offset: usize, order: Ordering) -> Option<ArenaId> {
        self.all_notes().get(self.geometry.chunk_at(offset))?.owner.load(order).checked_sub(1)
    }

    fn notes(&self, chunk: usize) -> &Notes {
        &self.all_notes()[chunk]
    }

    fn all_notes(&self) -> &[Notes] {
        let first = self.memory.span().start().as_ptr::<Notes>();
        // SAFETY: `new` committed them, and zeros are valid notes.
        unsafe { core::slice::from_raw_parts(first, self.geometry.chunks) }
    }

    /// The pages that hold the tags of `run`, to be committed or discarded with it. A page that
    /// also holds tags of a chunk that is not `vacant` is left out.
    fn pages_only_for(&self, run: &Run, vacant: impl Fn(usize) -> bool) -> Option<Span> {
        let page_size = self.memory.platform().page_size();
        let group = (page_size * BYTES_PER_TAG_BYTE / self.geometry.chunk_len()).max(1);
        let is_vacant = |mut chunks: Run| chunks.all(|n| n >= self.geometry.chunks || vacant(n));
        let (below, above) = (run.start - run.start % group, run.end.next_multiple_of(group));
        let start = if is_vacant(below..run.start) { below } else { below + group };
        let end = if is_vacant(run.end..above) { above } else { above - group };
        let Extent { start, end } = self.geometry.extent_of(&(start..end));
        let offsets = start / BYTES_PER_TAG_BYTE..end / BYTES_PER_TAG_BYTE;
        (start < end).then(|| part(self.tags, offsets))
    }

    /// # Safety
    ///
    /// The chunk at `offset` has had an owner, and has one for as long as the result is stored to.
    unsafe fn tag(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the tags of an owned chunk are committed, and stay readable afterwards.
        unsafe { &*self.tags.start().as_ptr::<AtomicU32>().add(offset / GRANULE) }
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
