//! A heap for code and its data: dense, within branch reach, never writable and executable at one
//! address, and safe across `fork`.
//!
//! A [`Heap`] is one range of addresses. A [`Draft`] is a block of it that is being written, and
//! publishing turns that into a [`Block`].

// The range is made of chunks. The `supply` commits them, in the way that `backing` knows for the
// strategy, and hands them to an `arena`, which cuts them into blocks. The `ledger` says what lies
// where. `slot` takes one block through its life, and `fork` keeps two processes apart.
//
// H1. A chunk has at most one owner, an arena. Only the holder of its lock makes it the owner, or
//     ends that. An arena's lock is taken before the supply's, and never with another arena's.
// H2. The tags of a chunk are committed while it is provided, and its owner's lock guards them.
// H3. A block is written only by the holder of its `Slot`: its draft, or the one call that frees
//     it. That right is its handle's, or else goes to the first `claim`. The exception is a
//     `patch`, which is one atomic store.
// H4. Every operation runs inside `enter`, where the process cannot fork and every chunk in a file
//     that another process may map is frozen. Nothing writes to a frozen chunk.

#![allow(unsafe_code, reason = "owns raw memory")]

mod arena;
mod backing;
mod block;
mod chunk_set;
mod error;
mod fork;
mod frozen;
mod geometry;
mod holes;
mod ledger;
mod options;
mod patch;
mod reach;
mod setup;
mod slot;
mod space;
mod supply;
#[cfg(test)]
mod tests;

use core::fmt;

pub use block::{Block, Draft};
pub use error::HeapError;
pub(crate) use geometry::GRANULE;
pub use geometry::Section;
pub use options::{HeapOptions, Reason, Strategy};
pub use reach::Reach;

use crossbeam_utils::CachePadded;

use self::arena::Arena;
use self::backing::Backing;
use self::frozen::Frozen;
use self::geometry::Geometry;
use self::ledger::{Ledger, Owner};
use self::setup::Setup;
use self::supply::Supply;
use crate::collections::List;
use crate::platform::{Addr, HeapPlatform, Lock, PlatformError, Span};

/// A heap for code and its data, which any number of threads can share. Dropping it frees every
/// block.
pub struct Heap<P: HeapPlatform> {
    ground: Ground<P>,
    supply: CachePadded<P::Lock<Supply<P>>>,
    /// One for each lane and section.
    arenas: List<CachePadded<P::Lock<Arena<P>>>, P>,
    reason: Reason,
}

/// What the parts of a heap share without a lock.
struct Ground<P: HeapPlatform> {
    geometry: Geometry,
    backing: Backing<P>,
    ledger: Ledger<P>,
    frozen: Frozen<P>,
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
        platform.enter(|caller| Setup { platform, options, forks: caller.forks }.best_heap())
    }

    /// Publishes `code` that needs no relocating.
    ///
    /// # Errors
    ///
    /// As for [`draft`](Self::draft) and [`Draft::publish`].
    pub fn publish(&self, code: &[u8]) -> Result<Block<'_, P>, HeapError> {
        self.enter(|lane| {
            let mut slot = self.allocate(lane, Section::Code, code.len(), 1)?;
            self.write(&mut slot, 0, code).inspect_err(|_| self.abandon(slot.clone()))?;
            Ok(Block::new(self, self.seal(slot)?))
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
        Ok(Draft::new(self, self.enter(|lane| self.allocate(lane, section, len, align))?))
    }

    /// Frees the published block that starts at `addr`.
    ///
    /// # Errors
    ///
    /// [`HeapError::NotLive`] for any other address.
    ///
    /// # Safety
    ///
    /// If a block starts there, it gave up its handle with [`Block::into_addr`], and no thread is
    /// using it or will.
    pub unsafe fn release(&self, addr: Addr) -> Result<(), HeapError> {
        let offset = Span::between(self.range().start(), addr).map(Span::len);
        self.enter(|_| {
            let block = offset.and_then(|offset| self.claim(offset));
            // SAFETY: the claim is the right to free it, and the caller promises the rest.
            block.map(|block| unsafe { self.free(block) }).ok_or(HeapError::NotLive(addr))
        })
    }

    /// Gives back the empty chunks that the heap keeps for its next blocks.
    ///
    /// # Errors
    ///
    /// If the platform refuses the barrier that freed code waits for. The other chunks still go
    /// back.
    pub fn trim(&self) -> Result<(), HeapError> {
        self.enter(|_| {
            let barrier = self.let_go();
            self.supply.with(|supply| supply.trim(&self.ground));
            Ok(barrier?)
        })
    }

    /// The addresses that every block lies in.
    pub fn range(&self) -> Span {
        self.ground.backing.range()
    }

    /// How the heap writes code.
    pub fn strategy(&self) -> Strategy {
        self.ground.backing.strategy()
    }

    /// Why it does so.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// How much the heap holds. The figures are exact while no other thread changes it.
    pub fn stats(&self) -> HeapStats {
        let (reserved, committed) = (self.range().len(), self.ground.backing.committed());
        let mut stats = HeapStats { reserved, committed, ..HeapStats::default() };
        self.enter(|_| {
            for arena in self.arenas.iter() {
                arena.with(|arena| {
                    stats.live += arena.live;
                    stats.blocks += arena.blocks;
                });
            }
        });
        stats
    }

    pub(crate) fn platform(&self) -> &P {
        self.ground.backing.platform()
    }

    /// Runs `operation` with the caller's lane, under H4.
    fn enter<R>(&self, operation: impl FnOnce(usize) -> R) -> R {
        self.platform().enter(|caller| {
            if !self.ground.frozen.knows_of(caller.forks) {
                self.supply.with(|supply| supply.freeze(&self.ground, caller.forks));
            }
            operation(caller.lane)
        })
    }

    /// Makes what the arenas hold back fit for reuse.
    fn let_go(&self) -> Result<(), PlatformError> {
        let mut owners = 0..self.arenas.len() as Owner;
        owners.clone().for_each(|owner| self.with_arena(owner, |arena| arena.stop_growing()));
        owners.try_for_each(|owner| self.with_arena(owner, |arena| arena.end_waiting()))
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
