//! The blocks of one section, for the threads of one lane.
//!
//! An arena owns chunks, and divides them into blocks and holes without regard to their borders.
//! Neighbouring holes join, and a chunk that falls wholly inside one goes back to the supply.
//!
//! A growing arena takes chunks *ahead* of need. So a thread seldom needs the supply, and goes on
//! publishing while another holds that to have the system provide memory.
//!
//! Where fetching is coherent, publishing needs no barrier, provided that no core has run the
//! address since the last one. So freed code *waits*, and one barrier serves a batch of it.

use core::mem;

use super::geometry::{Alignment, Extent, GRANULE, LARGE_PAGE, Run};
use super::holes::{HoleId, Holes};
use super::ledger::{Owner, Tag, Tags};
use super::{Heap, HeapError, Section};
use crate::collections::List;
use crate::platform::{HeapPlatform, Lock, PlatformError};

/// A batch is this many blocks, or as many as would fill a chunk.
const BATCH: usize = 128;

pub(super) struct Arena<P: HeapPlatform> {
    holes: Holes<P>,
    waiting: List<Extent, P>,
    waiting_bytes: usize,
    /// How many of the waiting blocks have lost their tags. The later ones still read as live.
    untagged: usize,
    chunks: usize,
    /// Taken from the supply, but not yet owned or counted in `chunks`.
    ahead: Run,
    /// The chunks gained since any was last given back.
    growth: usize,
    /// Drafts and published blocks.
    pub(super) blocks: usize,
    /// The sum of their lengths.
    pub(super) live: usize,
}

impl<P: HeapPlatform> Arena<P> {
    pub(super) fn new(platform: &P) -> Self {
        Self {
            holes: Holes::new(platform),
            waiting: List::new(platform),
            waiting_bytes: 0,
            untagged: 0,
            chunks: 0,
            ahead: 0..0,
            growth: 0,
            blocks: 0,
            live: 0,
        }
    }
}

/// What an allocation asks for.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) len: usize,
    /// `len` in whole units, and at least one.
    pub(super) footprint: usize,
    pub(super) alignment: Alignment,
    /// The most that aligning can skip of a hole.
    pub(super) slack: usize,
}

/// An arena whose lock is held.
pub(super) struct Locked<'a, P: HeapPlatform> {
    heap: &'a Heap<P>,
    arena: &'a mut Arena<P>,
    tags: Tags<'a, P>,
    owner: Owner,
}

impl<P: HeapPlatform> Heap<P> {
    pub(super) fn with_arena<R>(&self, owner: Owner, f: impl FnOnce(&mut Locked<'_, P>) -> R) -> R {
        self.arenas[usize::from(owner)].with(|arena| {
            // SAFETY: this is the lock of `owner`, and the tags do not outlive it.
            let tags = unsafe { self.ground.ledger.tags_of(owner) };
            f(&mut Locked { heap: self, arena, tags, owner })
        })
    }
}

pub(super) fn owner_of(lane: usize, section: Section) -> Owner {
    (lane * Section::ALL.len() + section as usize) as Owner
}

pub(super) fn section_of(owner: Owner) -> Section {
    Section::ALL[usize::from(owner) % Section::ALL.len()]
}

impl<P: HeapPlatform> Locked<'_, P> {
    /// Sets a block aside and returns its offset.
    pub(super) fn allocate(&mut self, request: Request) -> Result<usize, HeapError> {
        // Freeing cannot fail, so the records that it may need are set aside now. Every hole lies
        // beside a block, live or waiting.
        let arena = &mut *self.arena;
        arena.holes.reserve(2 * (arena.blocks + arena.waiting.len() + 2))?;
        arena.waiting.reserve(arena.blocks + 1)?;

        let hole = match arena.holes.find(request.footprint.saturating_add(request.slack)) {
            Some(hole) => self.remove_hole(hole),
            None => self.grow(request)?,
        };
        let start = request.alignment.round_up(hole.start);
        self.insert_hole(hole.start..start);
        self.insert_hole(start + request.footprint..hole.end);
        self.arena.blocks += 1;
        self.arena.live += request.len;
        Ok(start)
    }

    /// Ends the life of the published block at `start`, and returns its length. `None` if this
    /// arena has none there.
    pub(super) fn claim(&mut self, start: usize) -> Option<usize> {
        self.untag_waiting();
        let Tag::Live(len) = self.tags.get(start) else { return None };
        start.is_multiple_of(GRANULE).then(|| self.tags.set(start, Tag::Blank))?;
        Some(len)
    }

    /// Takes back the end of a draft, whose length falls `by` so many bytes.
    pub(super) fn shrink(&mut self, tail: Extent, by: usize) {
        self.arena.live -= by;
        if !tail.is_empty() {
            self.reuse(tail);
        }
    }

    /// Takes back a block of `len` bytes that no core has run.
    pub(super) fn free(&mut self, footprint: Extent, len: usize) {
        self.arena.blocks -= 1;
        self.tags.set(footprint.start, Tag::Blank);
        self.shrink(footprint, len);
    }

    /// Takes back a block of `len` bytes, to be reused after the next barrier.
    pub(super) fn free_after_barrier(&mut self, footprint: Extent, len: usize) {
        let arena = &mut *self.arena;
        arena.blocks -= 1;
        arena.live -= len;
        arena.waiting_bytes += footprint.len();
        arena.waiting.push(footprint).expect("room was reserved");
        // The last few blocks of a large arena could each hold a chunk back for ever.
        let is_drained = arena.blocks == 0 && arena.chunks > 2;
        if arena.waiting.len() >= BATCH
            || arena.waiting_bytes >= self.heap.ground.geometry.chunk_len()
            || is_drained
        {
            // Without the barrier the blocks wait on. An allocation that needs them reports it.
            let _ = self.end_waiting();
        }
    }

    /// Gives back what was taken ahead, and takes no more until the arena has grown for a while.
    pub(super) fn stop_growing(&mut self) {
        self.arena.growth = 0;
        self.give_ahead();
    }

    /// Makes the waiting blocks fit for reuse.
    pub(super) fn end_waiting(&mut self) -> Result<(), PlatformError> {
        if !self.arena.waiting.is_empty() {
            self.untag_waiting();
            self.heap.platform().sync_cores()?;
            (self.arena.waiting_bytes, self.arena.untagged) = (0, 0);
            while let Some(extent) = self.arena.waiting.pop() {
                self.reuse(extent);
            }
        }
        Ok(())
    }

    /// The tags of a freed block are seldom in the cache. Those of a batch can be fetched at once.
    fn untag_waiting(&mut self) {
        for block in &self.arena.waiting[self.arena.untagged..] {
            self.heap.ground.ledger.prefetch(block.start.wrapping_sub(GRANULE));
            self.heap.ground.ledger.prefetch(block.end);
            self.tags.set(block.start, Tag::Blank);
        }
        self.arena.untagged = self.arena.waiting.len();
    }

    /// Takes chunks for `request`, and returns them joined with their neighbouring holes.
    #[cold]
    fn grow(&mut self, request: Request) -> Result<Extent, HeapError> {
        let (ground, run) = (&self.heap.ground, self.take(request)?);
        // SAFETY: this arena's lock is held, and the supply has committed the tags.
        unsafe { ground.ledger.set_owner(run.clone(), Some(self.owner)) };
        self.arena.chunks += run.len();
        self.arena.growth += run.len();
        Ok(self.joined(ground.geometry.extent_of(&run)))
    }

    fn take(&mut self, Request { footprint, alignment, .. }: Request) -> Result<Run, HeapError> {
        let (ground, section) = (&self.heap.ground, section_of(self.owner));
        let (chunk_len, ahead) = (ground.geometry.chunk_len(), &mut self.arena.ahead);
        let run = ahead.start..ahead.start + footprint.div_ceil(chunk_len);
        if run.end <= ahead.end && alignment.unit <= chunk_len {
            ahead.start = run.end;
            return Ok(run);
        }
        self.give_ahead();
        self.heap.supply.with(|supply| {
            let run = supply.take(ground, section, footprint, alignment)?;
            // Arenas that hover by less than the supply keeps would empty and flood it by turns.
            if self.arena.growth >= ground.geometry.chunk_at(LARGE_PAGE) {
                self.arena.ahead = supply.take_after(ground, section, &run);
            }
            Ok(run)
        })
    }

    fn give_ahead(&mut self) {
        let (ahead, section) = (mem::take(&mut self.arena.ahead), section_of(self.owner));
        if !ahead.is_empty() {
            self.heap.supply.with(|supply| supply.give(&self.heap.ground, section, ahead));
        }
    }

    fn reuse(&mut self, extent: Extent) {
        let (ground, section) = (&self.heap.ground, section_of(self.owner));
        let hole = self.joined(extent);
        let Some(run) = ground.geometry.inside(&hole) else { return self.insert_hole(hole) };
        let empty = ground.geometry.extent_of(&run);
        self.insert_hole(hole.start..empty.start);
        self.insert_hole(empty.end..hole.end);
        self.arena.chunks -= run.len();
        // SAFETY: this arena's lock is held.
        unsafe { ground.ledger.set_owner(run.clone(), None) };
        self.stop_growing();
        self.heap.supply.with(|supply| supply.give(ground, section, run));
    }

    /// `extent` with the holes on either side, which cease to be holes of their own.
    #[inline]
    fn joined(&mut self, mut extent: Extent) -> Extent {
        if let Tag::Hole(below) = self.tags.get(extent.start.wrapping_sub(GRANULE)) {
            extent.start = self.remove_hole(below).start;
        }
        if let Tag::Hole(above) = self.tags.get(extent.end) {
            extent.end = self.remove_hole(above).end;
        }
        extent
    }

    #[inline]
    fn insert_hole(&mut self, extent: Extent) {
        if !extent.is_empty() {
            let hole = self.arena.holes.insert(&extent);
            self.tag_ends(&extent, Tag::Hole(hole));
        }
    }

    #[inline]
    fn remove_hole(&mut self, hole: HoleId) -> Extent {
        let extent = self.arena.holes.remove(hole);
        self.tag_ends(&extent, Tag::Blank);
        extent
    }

    #[inline]
    fn tag_ends(&mut self, extent: &Extent, tag: Tag) {
        self.tags.set(extent.start, tag);
        self.tags.set(extent.end - GRANULE, tag);
    }
}
