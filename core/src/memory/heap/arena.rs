//! An arena: the blocks of one section, for the threads of one shard.
//!
//! An arena owns chunks, and divides them into blocks and *holes*, which are free extents. Either
//! may cross the border between two of its chunks. Neighbouring holes coalesce, and a chunk that
//! lies wholly inside one goes back to the pool.
//!
//! A growing arena preallocates chunks. So a thread seldom needs the pool's lock, and goes on
//! publishing while another holds it for a system call.
//!
//! Where instruction fetch is coherent, as on x86-64, publishing needs no cross-core barrier,
//! provided that no core has run the address since the last barrier. So freed code waits in a list,
//! and is reused after one barrier that serves the whole batch.
//!
//! After a fork, a block in an inherited hole would cost a copy of its chunk. So the arena grows
//! instead, until its holes are so large or so many that a copy wins back a fair part of a chunk.

use core::mem;

use super::chunk_table::{ArenaId, Tag, Tags};
use super::free_lists::{FreeLists, HoleId, Origin};
use super::geometry::{Alignment, Extent, GRANULE, LARGE_PAGE, Run};
use super::shards::section_of;
use super::{Heap, HeapError};
use crate::collections::List;
use crate::platform::{HeapPlatform, Lock, PlatformError};

/// Waiting blocks get their barrier once they are this many, or would fill a chunk.
const BATCH: usize = 128;

/// A barrier that would be slow is put off until the waiting blocks would fill this many chunks.
const SLOW_BATCH_CHUNKS: usize = 64;

const FIRST_CAPACITY: usize = 8;

/// Inherited holes are used once they make up a chunk, or the arena, divided by this.
const WASTE_DIVISOR: usize = 5;

/// Other shards may use an arena's holes while they make up the arena divided by this, and a chunk.
const ROOMY_DIVISOR: usize = 8;

pub(super) struct Arena<P: HeapPlatform> {
    free_lists: FreeLists<P>,
    waiting: List<Extent, P>,
    waiting_bytes: usize,
    /// How many blocks, live or waiting, the two lists have room for.
    capacity: usize,
    chunks: usize,
    /// Taken from the pool in advance. They have no owner yet, and are not counted in `chunks`.
    preallocated: Run,
    /// The chunks gained since any was last given back.
    growth: usize,
    /// The latest of those chunks, whose aliases have yet to be evicted.
    filling: Run,
    /// The bytes of all holes.
    free_bytes: usize,
    /// The count of forks that the free lists take into account.
    forks: usize,
    /// Whether it has had chunks at a fork. Until then no hole is inherited.
    has_inherited: bool,
    /// Whether it is among the heap's `roomy_arenas`.
    is_offered: bool,
    /// Drafts and published blocks.
    blocks: usize,
    /// The sum of their lengths.
    live: usize,
}

impl<P: HeapPlatform> Arena<P> {
    pub(super) fn new(platform: &P) -> Self {
        Self {
            free_lists: FreeLists::new(platform),
            waiting: List::new(platform),
            waiting_bytes: 0,
            capacity: 0,
            chunks: 0,
            preallocated: 0..0,
            growth: 0,
            filling: 0..0,
            free_bytes: 0,
            forks: 0,
            has_inherited: false,
            is_offered: false,
            blocks: 0,
            live: 0,
        }
    }
}

/// What an allocation asks for.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) len: usize,
    /// `len` rounded up to the section's unit, a granule or a page. It is never zero.
    pub(super) footprint: usize,
    pub(super) alignment: Alignment,
    /// The most bytes that aligning can skip at the start of a hole.
    pub(super) slack: usize,
}

impl Request {
    /// The length of a hole that fits it, wherever that starts.
    #[inline]
    fn padded_len(self) -> usize {
        self.footprint.saturating_add(self.slack)
    }
}

/// An arena whose lock is held.
pub(super) struct Locked<'a, P: HeapPlatform> {
    heap: &'a Heap<P>,
    arena: &'a mut Arena<P>,
    tags: Tags<'a, P>,
    owner: ArenaId,
}

impl<'a, P: HeapPlatform> Locked<'a, P> {
    /// # Safety
    ///
    /// `arena` is that of `owner`, borrowed from its lock.
    #[inline]
    pub(super) unsafe fn new(heap: &'a Heap<P>, arena: &'a mut Arena<P>, owner: ArenaId) -> Self {
        // SAFETY: the tags do not outlive that borrow.
        Self { heap, arena, tags: unsafe { heap.common.table.tags_of(owner) }, owner }
    }

    /// The number of its drafts and blocks, and the sum of their lengths.
    pub(super) fn counts(&self) -> (usize, usize) {
        (self.arena.blocks, self.arena.live)
    }

    /// Sets a block aside in a hole, if that takes no memory and no copy, and returns its offset.
    #[inline(always)]
    pub(super) fn allocate_quickly(&mut self, request: Request) -> Option<usize> {
        if !self.is_ready() {
            return None;
        }
        let hole = self.arena.free_lists.find(Origin::Own, request.padded_len())?;
        self.count(request);
        Some(self.cut(hole, request))
    }

    /// Sets a block aside, in new chunks if need be, and returns its offset.
    pub(super) fn allocate(&mut self, request: Request) -> Result<usize, HeapError> {
        let hole = match self.take_hole(request)? {
            Some(hole) => hole,
            None => self.grow(request).or_else(|error| {
                self.take_listed(Origin::Inherited, request.padded_len()).ok_or(error)
            })?,
        };
        Ok(self.place(request, hole)?)
    }

    /// Sets a block aside for another shard, if this arena has holes to spare.
    pub(super) fn allocate_if_roomy(&mut self, request: Request) -> Option<usize> {
        self.update_offer();
        let hole = self.arena.is_offered.then(|| self.take_hole(request).ok()?)??;
        self.place(request, hole).ok()
    }

    /// Clears the tag of the published block at `start`, so that no one else can free it, and
    /// returns its length. `None` if this arena has no such block.
    pub(super) fn claim(&mut self, start: usize) -> Option<usize> {
        let Tag::Live(len) = self.tags.get(start) else { return None };
        start.is_multiple_of(GRANULE).then(|| self.tags.set(start, Tag::Blank))?;
        Some(len)
    }

    /// Frees the `tail` of a draft that has become `by` bytes shorter.
    pub(super) fn shrink(&mut self, tail: Extent, by: usize) {
        self.arena.live -= by;
        if !tail.is_empty() {
            self.reuse(tail);
            self.update_offer();
        }
    }

    /// Takes back a block of `len` bytes that no core has run.
    pub(super) fn free(&mut self, footprint: Extent, len: usize) {
        self.arena.blocks -= 1;
        self.shrink(footprint, len);
    }

    /// Takes back a block of `len` bytes, to be reused after the next barrier.
    #[inline]
    pub(super) fn free_after_barrier(&mut self, footprint: Extent, len: usize) {
        let arena = &mut *self.arena;
        arena.blocks -= 1;
        arena.live -= len;
        arena.waiting_bytes += footprint.len();
        arena.waiting.push(footprint).expect("room was reserved");
        // If no more blocks are freed the batch never fills, and each block in it would pin a
        // chunk.
        let is_drained = arena.blocks == 0 && arena.chunks > 2;
        let chunks = self.heap.common.geometry.chunk_at(arena.waiting_bytes);
        let is_due = arena.waiting.len() >= BATCH || chunks > 0 || is_drained;
        if is_due && (self.heap.platform().prepare_sync_cores() || chunks >= SLOW_BATCH_CHUNKS) {
            // If the barrier fails the blocks keep waiting. An allocation that needs them reports
            // it.
            let _ = self.flush_waiting();
        }
    }

    /// Gives back the preallocated chunks, and takes no more until the arena has grown for a while.
    pub(super) fn stop_growing(&mut self) {
        (self.arena.growth, self.arena.filling) = (0, 0..0);
        self.return_preallocated();
    }

    /// Issues the barrier, and turns the waiting blocks into holes.
    #[inline(never)]
    pub(super) fn flush_waiting(&mut self) -> Result<(), PlatformError> {
        if !self.arena.waiting.is_empty() {
            self.prefetch_neighbours_of_waiting();
            self.heap.platform().sync_cores()?;
            self.arena.waiting_bytes = 0;
            while let Some(extent) = self.arena.waiting.pop() {
                self.reuse(extent);
            }
            self.update_offer();
            self.heap.common.evict_aliases_if_due();
        }
        Ok(())
    }

    /// Their tags are seldom cached, and in a batch the misses overlap.
    fn prefetch_neighbours_of_waiting(&self) {
        for block in self.arena.waiting.iter() {
            self.heap.common.table.prefetch(block.start.wrapping_sub(GRANULE));
            self.heap.common.table.prefetch(block.end);
        }
    }

    /// Takes the block for `request` out of `hole`, and returns its offset.
    #[inline(always)]
    fn cut(&mut self, hole: HoleId, request: Request) -> usize {
        let extent = self.arena.free_lists.extent(hole);
        if request.slack == 0 && extent.len() > request.footprint {
            self.arena.free_lists.cut_front(hole, request.footprint);
            self.arena.free_bytes -= request.footprint;
            self.tags.set(extent.start, Tag::Blank);
            self.tags.set(extent.start + request.footprint, Tag::Hole(hole));
            return extent.start;
        }
        self.remove_hole(hole);
        let start = request.alignment.round_up(extent.start);
        self.insert_hole(extent.start..start);
        self.insert_hole(start + request.footprint..extent.end);
        start
    }

    #[inline]
    fn count(&mut self, request: Request) {
        self.arena.blocks += 1;
        self.arena.live += request.len;
    }

    /// Whether it has room in its lists for one more block, and knows of every fork.
    #[inline]
    fn is_ready(&self) -> bool {
        self.arena.blocks + self.arena.waiting.len() < self.arena.capacity
            && self.arena.forks == self.heap.common.cow.forks()
    }

    /// Freeing cannot fail, so the list nodes that it may need are reserved before. Every hole lies
    /// beside a block, live or waiting, so there are at most two for each.
    fn make_ready(&mut self) -> Result<(), PlatformError> {
        let arena = &mut *self.arena;
        if arena.blocks + arena.waiting.len() >= arena.capacity {
            let capacity = (2 * arena.capacity).max(FIRST_CAPACITY);
            arena.free_lists.reserve(2 * (capacity + 1))?;
            arena.waiting.reserve(capacity - arena.waiting.len())?;
            arena.capacity = capacity;
        }
        if arena.forks != self.heap.common.cow.forks() {
            self.inherit();
        }
        Ok(())
    }

    /// Tells the other shards whether this arena has holes to spare.
    #[inline]
    fn update_offer(&mut self) {
        let (common, index) = (&self.heap.common, usize::from(self.owner));
        let free_chunks = common.geometry.chunk_at(self.arena.free_bytes);
        let is_roomy = free_chunks > self.arena.chunks / ROOMY_DIVISOR;
        if P::LANES > 1 && mem::replace(&mut self.arena.is_offered, is_roomy) != is_roomy {
            if is_roomy {
                common.roomy_arenas.insert(index..index + 1);
            } else {
                common.roomy_arenas.remove(index..index + 1);
            }
        }
    }

    /// Catches up with the forks since the last allocation.
    #[cold]
    fn inherit(&mut self) {
        let common = &self.heap.common;
        self.arena.forks = common.cow.forks();
        if self.arena.chunks > 0 && common.backing.is_in_file(section_of(self.owner)) {
            self.arena.has_inherited = true;
            self.arena.free_lists.inherit_all();
        }
        self.stop_growing();
    }

    /// Takes a hole for `request` off the lists: an own one, or an inherited one that is worth a copy.
    fn take_hole(&mut self, request: Request) -> Result<Option<Extent>, PlatformError> {
        self.make_ready()?;
        let (fair_part, len) =
            (self.heap.common.geometry.chunk_len() / WASTE_DIVISOR, request.padded_len());
        let is_wasteful = self.arena.free_bytes > self.arena.chunks * fair_part;
        let worthwhile = if is_wasteful { len } else { len.max(fair_part) };
        let own = self.take_listed(Origin::Own, len);
        Ok(own.or_else(|| self.take_listed(Origin::Inherited, worthwhile)))
    }

    fn take_listed(&mut self, origin: Origin, len: usize) -> Option<Extent> {
        self.arena.free_lists.find(origin, len).map(|hole| self.remove_hole(hole))
    }

    /// Puts the block for `request` in a `hole` that is on no list, and lists the rest.
    fn place(&mut self, request: Request, hole: Extent) -> Result<usize, PlatformError> {
        let (common, start) = (&self.heap.common, request.alignment.round_up(hole.start));
        let block = start..start + request.footprint;
        let chunks = common.geometry.touched_by(&block);
        if self.arena.has_inherited && common.is_marked(&block) {
            let copied = self.heap.pool.with(|pool| pool.unshare(common, chunks.clone()));
            copied.inspect_err(|_| self.reuse(hole.clone()))?;
            [chunks.start, chunks.end - 1].into_iter().for_each(|chunk| self.relist_holes(chunk));
        }
        self.insert_hole(hole.start..block.start);
        self.insert_hole(block.end..hole.end);
        self.count(request);
        Ok(start)
    }

    /// Moves the holes of a chunk that has just been copied out of the inherited lists.
    fn relist_holes(&mut self, chunk: usize) {
        for offset in self.heap.common.geometry.extent_of(&(chunk..chunk + 1)).step_by(GRANULE) {
            if let Tag::Hole(hole) = self.tags.get(offset) {
                let extent = self.remove_hole(hole);
                self.insert_hole(extent);
            }
        }
    }

    /// Takes chunks for `request`, and returns them joined with their neighbouring holes.
    fn grow(&mut self, request: Request) -> Result<Extent, HeapError> {
        let (common, run) = (&self.heap.common, self.take(request)?);
        // SAFETY: this arena's lock is held, and the pool has committed the tags.
        unsafe { common.table.set_owner(run.clone(), Some(self.owner)) };
        self.arena.chunks += run.len();
        self.arena.growth += run.len();
        if common.backing.is_in_file(section_of(self.owner)) {
            common.evict_aliases_behind(&mut self.arena.filling, run.clone());
        }
        Ok(self.coalesce(common.geometry.extent_of(&run)))
    }

    fn take(&mut self, Request { footprint, alignment, .. }: Request) -> Result<Run, HeapError> {
        let (common, section) = (&self.heap.common, section_of(self.owner));
        let (chunk_len, preallocated) = (common.geometry.chunk_len(), &mut self.arena.preallocated);
        let run = preallocated.start..preallocated.start + footprint.div_ceil(chunk_len);
        if run.end <= preallocated.end && alignment.unit <= chunk_len {
            preallocated.start = run.end;
            return Ok(run);
        }
        self.return_preallocated();
        self.heap.pool.with(|pool| {
            let run = pool.take(common, section, footprint, alignment)?;
            // Only after sustained growth. Arenas that grow and shrink a little would otherwise
            // drain the pool's spare chunks and then overfill it, with system calls each time.
            if self.arena.growth >= common.geometry.chunk_at(LARGE_PAGE) {
                self.arena.preallocated = pool.take_after(common, section, &run);
            }
            Ok(run)
        })
    }

    fn return_preallocated(&mut self) {
        let (preallocated, section) =
            (mem::take(&mut self.arena.preallocated), section_of(self.owner));
        if !preallocated.is_empty() {
            self.heap.pool.with(|pool| pool.give(&self.heap.common, section, preallocated));
        }
    }

    fn reuse(&mut self, extent: Extent) {
        let (common, section) = (&self.heap.common, section_of(self.owner));
        let hole = self.coalesce(extent);
        let Some(run) = common.geometry.inside(&hole) else { return self.insert_hole(hole) };
        let empty = common.geometry.extent_of(&run);
        self.insert_hole(hole.start..empty.start);
        self.insert_hole(empty.end..hole.end);
        self.arena.chunks -= run.len();
        // SAFETY: this arena's lock is held.
        unsafe { common.table.set_owner(run.clone(), None) };
        self.stop_growing();
        self.heap.pool.with(|pool| pool.give(common, section, run));
    }

    /// Removes the holes on either side of `extent` from the free lists, and returns the union.
    #[inline]
    fn coalesce(&mut self, mut extent: Extent) -> Extent {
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
            let is_inherited = self.arena.has_inherited && self.heap.common.is_marked(&extent);
            let origin = if is_inherited { Origin::Inherited } else { Origin::Own };
            let hole = self.arena.free_lists.insert(origin, &extent);
            self.arena.free_bytes += extent.len();
            self.tag_ends(&extent, Tag::Hole(hole));
        }
    }

    #[inline]
    fn remove_hole(&mut self, hole: HoleId) -> Extent {
        let extent = self.arena.free_lists.remove(hole);
        self.arena.free_bytes -= extent.len();
        self.tag_ends(&extent, Tag::Blank);
        extent
    }

    #[inline]
    fn tag_ends(&mut self, extent: &Extent, tag: Tag) {
        self.tags.set(extent.start, tag);
        self.tags.set(extent.end - GRANULE, tag);
    }
}
