//! Large blocks that take addresses at once, and memory as they fill.
//!
//! Such a block has whole chunks to itself. They come straight from the pool's vacant ones and go
//! back to those. An arena is their owner, so that the block is found and claimed as any other is,
//! but it never sees them as a hole.

use super::arena::Request;
use super::chunk_pool::{ChunkPool, find_room};
use super::chunk_set::ChunkSet;
use super::chunk_table::ArenaId;
use super::geometry::{Extent, Run};
use super::lifecycle::RawBlock;
use super::shards::{owner_of, section_of};
use super::{Block, Common, Heap, HeapError, Section};
use crate::platform::{Access, HeapPlatform, Lock, PlatformError};

/// A shorter block is committed at once. Rounding a longer one up to chunks wastes little.
const FEWEST_CHUNKS: usize = 16;

/// What the pool knows of reserved blocks.
pub(super) struct Reserved<P: HeapPlatform> {
    /// Their chunks that are not committed, and not vacant either.
    pub(super) uncommitted: ChunkSet<P>,
    pub(super) blocks: usize,
    /// The sum of their lengths.
    pub(super) live: usize,
}

impl<P: HeapPlatform> Reserved<P> {
    pub(super) fn none(platform: &P) -> Self {
        Self { uncommitted: ChunkSet::empty(platform), blocks: 0, live: 0 }
    }
}

impl<P: HeapPlatform> Heap<P> {
    /// Publishes a block of `len` bytes with nothing written, aligned to 64 and to `align`.
    ///
    /// One of 16 chunks or more, which is usually 1 MiB, takes only addresses. Its chunks are
    /// committed as [`begin_write`](Self::begin_write) or [`patch`](Self::patch) reaches them, and
    /// must not be used before.
    ///
    /// The budget is charged then. Open only what you will fill: with two views, committed memory
    /// is also resident, and under `PR_SET_MDWE`, closing code that was written in place copies all
    /// the pages that were opened.
    ///
    /// # Errors
    ///
    /// As for [`draft_aligned`](Self::draft_aligned) and [`Draft::publish`](super::Draft::publish).
    pub fn reserve(
        &self,
        section: Section,
        len: usize,
        align: usize,
    ) -> Result<Block<'_, P>, HeapError> {
        let common = &self.common;
        self.enter(|shard| {
            if !self.is_long_enough_to_reserve(len) {
                let draft = self.allocate(shard, section, len, align)?;
                return Ok(Block::new(self, self.seal(draft)?));
            }
            let (request, owner) = (self.request(section, len, align)?, owner_of(shard, section));
            self.make_arena(owner)?;
            let run = self.with_room(|pool| pool.reserve(common, section, request))?;
            let start = common.geometry.extent_of(&run).start;
            common.table.set_reserved(start, true);
            // SAFETY: the arena's lock is held, the tags are committed, and the block is new.
            self.with_arena(owner, |_| unsafe {
                common.table.set_owner(run, Some(owner));
                common.table.mark_live(start, len);
            });
            Ok(Block::new(self, RawBlock::new(&(start..start + len))))
        })
    }

    /// Publishes `len` zeros as writable data, ready for use. A block that is long enough to
    /// [reserve](Self::reserve) is not written, so the host backs only the pages that are used.
    ///
    /// # Errors
    ///
    /// As for [`draft_aligned`](Self::draft_aligned) and [`Draft::publish`](super::Draft::publish).
    pub fn zeros(&self, len: usize, align: usize) -> Result<Block<'_, P>, HeapError> {
        let section = Section::Writable;
        let block = self.reserve(section, len, align)?;
        let start = (block.addr().get() - self.range().start().get()) as usize;
        let all = start..start + len;
        self.enter(|_| self.commit_if_reserved(section, &all, &all))?;
        Ok(block)
    }

    #[inline]
    pub(super) fn is_reserved(&self, block: &Extent) -> bool {
        self.is_long_enough_to_reserve(block.len()) && self.common.table.is_reserved(block.start)
    }

    /// Makes sure that `bytes` of the published `block` are committed.
    #[inline]
    pub(super) fn commit_if_reserved(
        &self,
        section: Section,
        block: &Extent,
        bytes: &Extent,
    ) -> Result<(), HeapError> {
        if !self.is_reserved(block) {
            return Ok(());
        }
        let run = self.common.geometry.touched_by(bytes);
        self.with_room(|pool| pool.commit_reserved(&self.common, section, run.clone()))
    }

    /// # Safety
    ///
    /// `block` is reserved. The caller has the right to free it, and nothing uses it any more.
    #[cold]
    pub(super) unsafe fn free_reserved(&self, owner: ArenaId, block: &Extent) {
        let (common, section) = (&self.common, section_of(owner));
        if section.is_code() && self.platform().fetch_is_coherent() {
            // If this is refused, unmapping the code must do, as it does for a shared library.
            let _ = self.platform().sync_cores();
        }
        common.table.set_reserved(block.start, false);
        // SAFETY: the caller's promise, and the arena's lock is held.
        self.with_arena(owner, |_| unsafe {
            common.table.unmark_live(block.start);
            common.table.set_owner(common.geometry.touched_by(block), None);
        });
        self.pool.with(|pool| pool.release_reserved(common, section, block));
    }

    /// If `take` fails, tries it again without the chunks that hold no block. They may be in the
    /// way, or have the memory that is missing.
    fn with_room<T>(
        &self,
        take: impl Fn(&mut ChunkPool<P>) -> Result<T, HeapError>,
    ) -> Result<T, HeapError> {
        self.pool.with(&take).or_else(|_| {
            let _ = self.flush_arenas();
            self.pool.with(|pool| {
                pool.trim(&self.common);
                take(pool)
            })
        })
    }

    #[inline]
    fn is_long_enough_to_reserve(&self, len: usize) -> bool {
        self.common.geometry.chunk_at(len) >= FEWEST_CHUNKS
    }
}

impl<P: HeapPlatform> ChunkPool<P> {
    fn reserve(
        &mut self,
        common: &Common<P>,
        section: Section,
        Request { len, alignment, .. }: Request,
    ) -> Result<Run, HeapError> {
        let (geometry, backing) = (common.geometry, &common.backing);
        let run = find_room(geometry, section, len, alignment, &|n| self.vacant_word(n))
            .ok_or(HeapError::OutOfReach { len, range: geometry.len() })?;
        self.reserved.uncommitted.reserve(run.end)?;
        self.committed[section as usize].reserve(run.end)?;
        self.spare[section as usize].reserve(run.end)?;

        let (platform, extent) = (backing.platform(), geometry.extent_of(&run));
        // SAFETY: the chunks are vacant, so nothing uses them or their tags.
        unsafe {
            // A function may start just above any of these chunks.
            if platform.code_needs_readable_prefix() {
                platform.discard_to_zeros(backing.span(&extent))?;
            }
            if section.is_code() && (run.start == 0 || self.is_vacant(run.start - 1)) {
                backing.make_prefix_readable(&extent)?;
            }
            common.table.commit_tags(&run, |chunk| self.is_vacant(chunk))?;
        }
        self.reserved.uncommitted.insert(run.clone());
        self.reserved.blocks += 1;
        self.reserved.live += len;
        Ok(run)
    }

    fn commit_reserved(
        &mut self,
        common: &Common<P>,
        section: Section,
        mut rest: Run,
    ) -> Result<(), HeapError> {
        let committed = &self.committed[section as usize];
        let missing = rest.clone().filter(|&chunk| !committed.contains(chunk)).count();
        if missing > self.allowance(common) {
            return Err(self.no_room(common, missing * common.geometry.chunk_len()));
        }
        while let Some((run, is_committed)) = self.next_alike(section, &mut rest) {
            if !is_committed {
                // SAFETY: nothing uses a reserved chunk before it is committed.
                unsafe { self.commit_unwritten(common, section, &run) }?;
                self.reserved.uncommitted.remove(run.clone());
                self.committed[section as usize].insert(run);
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `run` is reserved, and not committed.
    unsafe fn commit_unwritten(
        &mut self,
        common: &Common<P>,
        section: Section,
        run: &Run,
    ) -> Result<(), PlatformError> {
        let (backing, extent) = (&common.backing, common.geometry.extent_of(run));
        // SAFETY: nothing uses the chunks. No other process maps `file`, since a fork drops it.
        unsafe {
            if !backing.flips(section) {
                return backing.commit(&mut self.file, section, extent);
            }
            // Pages become executable only once they are written, since some hosts copy them then.
            (backing.open(section, &extent).and_then(|()| backing.protect(&extent, Access::READ)))
                .inspect_err(|_| backing.close(section, &extent))
        }
    }

    fn release_reserved(&mut self, common: &Common<P>, section: Section, block: &Extent) {
        let mut rest = common.geometry.touched_by(block);
        while let Some((run, is_committed)) = self.next_alike(section, &mut rest) {
            if is_committed {
                // SAFETY: nothing uses the block any more.
                unsafe { common.backing.close(section, &common.geometry.extent_of(&run)) };
                // The code was not replaced with traps, so its chunks must not stay as spare ones.
                self.spare[section as usize].insert(run.clone());
                self.decommit(common, section, run);
            } else {
                self.reserved.uncommitted.remove(run.clone());
                // SAFETY: the chunks are vacant now.
                unsafe { common.table.discard_tags(&run, |chunk| self.is_vacant(chunk)) };
            }
        }
        self.reserved.blocks -= 1;
        self.reserved.live -= block.len();
    }

    /// Takes from the start of `rest` the chunks that are all committed or all not, and says which.
    fn next_alike(&self, section: Section, rest: &mut Run) -> Option<(Run, bool)> {
        let (committed, start) = (&self.committed[section as usize], rest.clone().next()?);
        let is_committed = committed.contains(start);
        rest.start += rest.clone().take_while(|&n| committed.contains(n) == is_committed).count();
        Some((start..rest.start, is_committed))
    }
}
