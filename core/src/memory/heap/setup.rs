//! Finding the best strategy and the largest range that the host allows.

use crossbeam_utils::CachePadded;

use super::backing::Backing;
use super::chunk_pool::ChunkPool;
use super::chunk_set::Flags;
use super::chunk_table::ChunkTable;
use super::copy_on_write::CowFlags;
use super::eviction::MappedAliases;
use super::geometry::Geometry;
use super::shards::{Slot, arena_count};
use super::writes::OpenWrites;
use super::{Common, Heap, HeapError, HeapOptions, Reason, Strategy};
use crate::collections::List;
use crate::memory::reservation::as_large_as_fits;
use crate::platform::{HeapPlatform, Lock, NO_SWITCHED_PAGES};

/// A host's limits shrink a range down to this many pages.
const FEWEST_PAGES: usize = 16;

pub(super) struct Setup<'a, P> {
    pub(super) platform: &'a P,
    pub(super) options: HeapOptions,
    pub(super) forks: usize,
}

impl<P: HeapPlatform> Setup<'_, P> {
    pub(super) fn best_heap(&self) -> Result<Heap<P>, HeapError> {
        // This comes first, so that it has the most time before the heap needs a barrier.
        self.platform.prepare_sync_cores();
        if let Some(strategy) = self.options.strategy {
            return self.largest_heap(strategy, Reason::Chosen);
        }
        if let Some(strategy) = Strategy::from_environment(self.platform)? {
            return self.largest_heap(strategy, Reason::Environment).map_err(|error| match error {
                HeapError::Refused(refusal) => HeapError::StrategyRefused(refusal),
                other => other,
            });
        }
        let [better @ .., last] = Strategy::BEST_FIRST;
        let mut reason = Reason::Best;
        for strategy in better {
            match self.largest_heap(strategy, reason) {
                // Most hosts lack this strategy, so the earlier refusal is the more useful reason.
                Err(HeapError::Refused(NO_SWITCHED_PAGES)) => {}
                Err(HeapError::Refused(error) | HeapError::OutOfMemory(error)) => {
                    reason = Reason::Fallback(error);
                }
                outcome => return outcome,
            }
        }
        self.largest_heap(last, reason)
    }

    fn largest_heap(&self, strategy: Strategy, reason: Reason) -> Result<Heap<P>, HeapError> {
        let page_size = self.platform.page_size();
        let wanted = self.options.size.min(self.options.reach.range_len());
        if wanted < page_size {
            return Err(HeapError::OutOfReach { len: page_size, range: wanted });
        }
        let least = wanted.min(FEWEST_PAGES * page_size);
        if strategy == Strategy::GuardedViews {
            self.platform.can_guard_views()?;
        }

        let wanted = Geometry::new(wanted, page_size).len();
        let is_shortage = |error: &HeapError| matches!(error, HeapError::OutOfMemory(_));
        as_large_as_fits(wanted, least, is_shortage, |mut len| {
            loop {
                match self.heap(Geometry::new(len, page_size), strategy, reason) {
                    Err(HeapError::NoRoomNear(_)) if len > least => len = least.max(len / 2),
                    outcome => return outcome,
                }
            }
        })
    }

    fn heap(
        &self,
        geometry: Geometry,
        strategy: Strategy,
        reason: Reason,
    ) -> Result<Heap<P>, HeapError> {
        const { assert!(P::LANES >= 1 && P::LANES <= 64) };
        let platform = self.platform;
        let common = Common {
            geometry,
            backing: Backing::reserve(platform, geometry, &self.options, strategy)?,
            table: ChunkTable::new(platform, geometry)?,
            cow: CowFlags::none(platform, geometry.chunks, self.forks)?,
            aliases: MappedAliases::none(platform, geometry.chunks)?,
            roomy_arenas: Flags::clear(platform, arena_count(P::LANES))?,
        };
        let mut pool = ChunkPool::new(&common, self.options)?;
        pool.probe(&common)?;
        let arenas = List::from_fn(platform, arena_count(P::LANES), |_| Slot::empty())?;
        let writes = CachePadded::new(OpenWrites::new(platform));
        Ok(Heap { writes, common, pool: CachePadded::new(Lock::new(pool)), arenas, reason })
    }
}
