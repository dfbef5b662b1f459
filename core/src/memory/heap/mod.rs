//! A heap for code and its data: dense, within branch reach, never writable and executable at one
//! address, and safe across `fork`.
//!
//! A [`Heap`] is one range of addresses. A [`Draft`] is a block of it that is being written, and
//! publishing turns that into a [`Block`].
//!
//! The allocator uses *segregated-fit free lists with boundary tags*, much as TLSF does (Masmano et
//! al., 2004), so allocating and freeing take constant time and free neighbours coalesce at once.
//! Size-class slabs would waste more on functions, whose lengths vary widely and shrink once they
//! are assembled. It departs from the textbook in three ways:
//!
//! - The tags and list nodes lie in side tables, because the range itself is not writable.
//! - It is sharded. Each shard has an arena for each section, so threads seldom share a lock.
//! - Freed code is reused only after a barrier has cleared it from every core's pipeline.

// The range is divided into chunks. The `chunk_pool` commits them, by the calls that `backing`
// makes for the strategy, and hands them to an `arena`, which cuts them into blocks and keeps the
// rest in `free_lists`. The `chunk_table` holds each chunk's owner and the boundary tags.
// `shards` has the arenas' locks, and lets them use each other's holes.
// `lifecycle` takes one block from allocation to freeing, and `copy_on_write` keeps forked
// processes apart. `eviction` keeps pages with two views from counting twice as resident.
// `find`, `patch` and `writes` work on a published block, given an address in it, and `reserve`
// makes blocks whose chunks are committed later.
//
// The unsafe code rests on four invariants:
//
// - A chunk has at most one owner, an arena, and gains or loses it only under that arena's lock. An
//   arena's lock is taken before the pool's, and never together with another arena's.
// - The tags of a committed chunk are committed too, and its owner's lock guards them.
// - Only the holder of a block's `RawDraft` writes to it: its draft, or the one call that frees it.
//   That call comes from the block's handle or, without one, from the first `claim`. The exceptions
//   are patches and open writes, whose callers promise that the block stays meanwhile.
// - Every operation runs inside `enter`. There the process cannot fork, and every chunk that
//   another process may map is marked copy-on-write. Nothing writes to a marked chunk. An
//   open write goes on outside, so a fork gives the child its own copy of those chunks at once.

#![allow(unsafe_code, reason = "owns raw memory")]

mod arena;
mod backing;
mod block;
mod chunk_pool;
mod chunk_set;
mod chunk_table;
mod copy_on_write;
mod error;
mod eviction;
mod find;
mod free_lists;
mod geometry;
mod lifecycle;
mod options;
mod patch;
mod reach;
mod reserve;
mod setup;
mod shards;
mod space;
#[cfg(test)]
mod tests;
mod writes;

use core::fmt;

pub use block::{Block, Draft};
pub use error::HeapError;
pub use find::Found;
pub(crate) use geometry::GRANULE;
pub use geometry::Section;
pub use options::{HeapOptions, Reason, Strategy};
pub use reach::Reach;

use crossbeam_utils::CachePadded;

use self::backing::Backing;
use self::chunk_pool::ChunkPool;
use self::chunk_set::Flags;
use self::chunk_table::ChunkTable;
use self::copy_on_write::CowFlags;
use self::eviction::MappedAliases;
use self::geometry::{Geometry, LONGEST_SMALL_STEP};
use self::setup::Setup;
use self::shards::{Slot, section_of};
use self::writes::OpenWrites;
use crate::collections::List;
use crate::platform::{Addr, HeapPlatform, Lock, Span};

/// A heap for code and its data, which any number of threads can share. Dropping it frees every
/// block.
pub struct Heap<P: HeapPlatform> {
    /// First, so that what is still open ends before the memory goes.
    writes: CachePadded<OpenWrites<P>>,
    common: Common<P>,
    pool: CachePadded<P::Lock<ChunkPool<P>>>,
    /// One for each shard and section.
    arenas: List<Slot<P>, P>,
    reason: Reason,
}

/// What the parts of a heap share without a lock.
struct Common<P: HeapPlatform> {
    geometry: Geometry,
    backing: Backing<P>,
    table: ChunkTable<P>,
    cow: CowFlags<P>,
    aliases: MappedAliases<P>,
    /// The arenas that may have holes worth stealing. Each one's lock guards changes to its flag.
    roomy_arenas: Flags<P>,
}

/// How much a heap holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeapStats {
    /// The bytes of the range.
    pub reserved: usize,
    /// The bytes of the range that the platform has committed.
    pub committed: usize,
    /// The sum of the lengths of all drafts and blocks.
    pub live: usize,
    /// The number of drafts and blocks.
    pub blocks: usize,
}

impl<P: HeapPlatform + Default> Heap<P> {
    /// An empty heap with the default options.
    ///
    /// # Errors
    ///
    /// As for [`on`](Self::on).
    pub fn new() -> Result<Self, HeapError> {
        Self::with_options(HeapOptions::new())
    }

    /// An empty heap.
    ///
    /// # Errors
    ///
    /// As for [`on`](Self::on).
    pub fn with_options(options: HeapOptions) -> Result<Self, HeapError> {
        Self::on(&P::default(), options)
    }
}

impl<P: HeapPlatform> Heap<P> {
    /// An empty heap on `platform`. Its range shrinks to what the host's limits allow.
    ///
    /// # Errors
    ///
    /// [`HeapError::NoRoomNear`], [`HeapError::OutOfReach`] if the options leave less than a page,
    /// or the refusal of the last strategy that was tried.
    pub fn on(platform: &P, options: HeapOptions) -> Result<Self, HeapError> {
        let mut heap =
            platform.enter(|caller| Setup { platform, options, forks: caller.forks }.best_heap());
        heap.iter_mut().for_each(|heap| heap.common.backing.add_range());
        heap
    }

    /// Publishes `code` that needs no relocating.
    ///
    /// # Errors
    ///
    /// As for [`draft`](Self::draft) and [`Draft::publish`].
    pub fn publish(&self, code: &[u8]) -> Result<Block<'_, P>, HeapError> {
        self.enter(|shard| {
            let mut raw = self.allocate(shard, Section::Code, code.len(), 1)?;
            self.write(&mut raw, 0, code).inspect_err(|_| self.abandon(raw.clone()))?;
            Ok(Block::new(self, self.seal(raw)?))
        })
    }

    /// Starts a block of `len` bytes, aligned to 64.
    ///
    /// # Errors
    ///
    /// [`HeapError::OutOfReach`] if the range has no gap for it, [`HeapError::OverBudget`], or the
    /// platform's refusal.
    pub fn draft(&self, section: Section, len: usize) -> Result<Draft<'_, P>, HeapError> {
        self.draft_aligned(section, len, 1)
    }

    /// Starts a block of `len` bytes, aligned to 64 and to `align`, which is a power of two.
    ///
    /// # Errors
    ///
    /// [`HeapError::BadAlignment`], or as for [`draft`](Self::draft).
    pub fn draft_aligned(
        &self,
        section: Section,
        len: usize,
        align: usize,
    ) -> Result<Draft<'_, P>, HeapError> {
        Ok(Draft::new(self, self.enter(|shard| self.allocate(shard, section, len, align))?))
    }

    /// Frees the published block that starts at `addr`.
    ///
    /// # Errors
    ///
    /// [`HeapError::NotLive`] or [`HeapError::WritableAddress`] for any other address.
    ///
    /// # Safety
    ///
    /// If a block starts there, it gave up its handle with [`Block::into_addr`], and no thread is
    /// using it or will.
    pub unsafe fn release(&self, addr: Addr) -> Result<(), HeapError> {
        let offset = self.offset_of(addr);
        self.enter(|_| {
            let block = offset.and_then(|offset| self.claim(offset));
            // SAFETY: the claim is the right to free it, and the caller promises the rest.
            block.map(|block| unsafe { self.free(block) })
        })
        .ok_or_else(|| self.explain_miss(addr, HeapError::NotLive(addr)))
    }

    /// Gives back the empty chunks that the heap keeps for its next blocks.
    ///
    /// # Errors
    ///
    /// If the platform refuses the barrier that freed code waits for. The other chunks still go
    /// back.
    pub fn trim(&self) -> Result<(), HeapError> {
        self.enter(|_| {
            let barrier = self.flush_arenas();
            self.pool.with(|pool| pool.trim(&self.common));
            self.common.evict_aliases(0..self.common.geometry.chunks);
            Ok(barrier?)
        })
    }

    /// The addresses that every block lies in.
    pub fn range(&self) -> Span {
        self.common.backing.range()
    }

    /// How the heap writes code.
    pub fn strategy(&self) -> Strategy {
        self.common.backing.strategy()
    }

    /// Why it does so.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// How much the heap holds. The figures are exact while no other thread changes it.
    pub fn stats(&self) -> HeapStats {
        let (reserved, committed) = (self.range().len(), self.common.backing.committed());
        let mut stats = HeapStats { reserved, committed, ..HeapStats::default() };
        self.enter(|_| {
            (stats.blocks, stats.live) =
                self.pool.with(|it| (it.reserved.blocks, it.reserved.live));
            self.for_each_arena(|arena| {
                let (blocks, live) = arena.counts();
                (stats.blocks, stats.live) = (stats.blocks + blocks, stats.live + live);
            });
        });
        stats
    }

    /// A hint that blocks of code are about to be drafted, with `len` bytes in all.
    #[inline]
    pub(crate) fn will_draft_code(&self, len: usize) {
        if len > LONGEST_SMALL_STEP {
            let commit =
                |pool: &mut ChunkPool<P>| pool.commit_ahead(&self.common, Section::Code, len);
            self.enter(|_| self.pool.with(commit));
        }
    }

    pub(crate) fn platform(&self) -> &P {
        self.common.backing.platform()
    }

    /// Runs `operation` with the caller's shard, after catching up with any fork since the last
    /// call.
    #[inline]
    fn enter<R>(&self, operation: impl FnOnce(usize) -> R) -> R {
        self.platform().enter(|caller| {
            if Common::<P>::CAN_SHARE && !self.common.cow.is_current(caller.forks) {
                self.catch_up_with(caller.forks);
            }
            if Common::<P>::CAN_SHARE && self.common.cow.is_sweeping() {
                self.sweep();
            }
            operation(caller.shard)
        })
    }

    #[cold]
    fn catch_up_with(&self, forks: usize) {
        self.pool.with(|pool| {
            pool.mark_after_fork(&self.common, forks);
            // The fork gave each side its own memory for these, and they are being written. A thread
            // that has seen one marked meanwhile waits for this lock, and then looks again.
            self.platform().for_each_open_write(|chunks| {
                if let Some(start) = self.offset_of(chunks.start())
                    && let Some(owner) = self.common.table.owner_at(start)
                {
                    let run = self.common.geometry.touched_by(&(start..start + chunks.len()));
                    pool.cow_counts.unmark(&self.common.cow, section_of(owner), run);
                }
            });
        });
    }

    #[cold]
    fn sweep(&self) {
        self.pool.with(|pool| pool.sweep(&self.common));
    }

    fn offset_of(&self, addr: Addr) -> Option<usize> {
        let range = self.range();
        Span::between(range.start(), addr).map(Span::len).filter(|&offset| offset < range.len())
    }
}

impl<P: HeapPlatform> fmt::Debug for Heap<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Heap")
            .field("range", &self.range())
            .field("strategy", &self.strategy())
            .finish_non_exhaustive()
    }
}
