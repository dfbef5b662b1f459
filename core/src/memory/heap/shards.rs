//! The arenas of a heap's shards: their numbers, their locks, and how they share their holes.
//!
//! An arena *steals* a hole from another shard before it grows. Threads that come and go, or that
//! compile in turns, would otherwise each leave their holes in an arena of their own. Only an arena
//! with much room is stolen from, so threads that publish side by side seldom meet at a lock.

use super::arena::{Arena, Locked, Request};
use super::chunk_table::ArenaId;
use super::{Heap, HeapError, Section};
use crate::collections::Boxed;
use crate::platform::{HeapPlatform, Lock, PlatformError};

/// The first sections have an arena in each shard. Those in place spend their time in system calls,
/// so they have one each, and those arenas come first.
const SHARDED: usize = 3;
const UNSHARDED: usize = Section::ALL.len() - SHARDED;

pub(super) fn arena_count(shards: usize) -> usize {
    UNSHARDED + shards * SHARDED
}

#[inline]
pub(super) fn owner_of(shard: usize, section: Section) -> ArenaId {
    let sharded = arena_count(shard) + section as usize;
    (section as usize).checked_sub(SHARDED).unwrap_or(sharded) as ArenaId
}

#[inline]
pub(super) fn section_of(owner: ArenaId) -> Section {
    let owner = usize::from(owner);
    Section::ALL[owner.checked_sub(UNSHARDED).map_or(SHARDED + owner, |rest| rest % SHARDED)]
}

/// An arena's lock, on a cache line of its own. Most arenas are never used, and so never made.
#[repr(align(64))]
pub(super) struct Slot<P: HeapPlatform>(P::Lock<Option<Boxed<Arena<P>, P>>>);

impl<P: HeapPlatform> Slot<P> {
    pub(super) fn empty() -> Self {
        Self(Lock::new(None))
    }
}

impl<P: HeapPlatform> Heap<P> {
    /// Makes the arena, unless it exists. It then stays as long as the heap.
    pub(super) fn make_arena(&self, owner: ArenaId) -> Result<(), PlatformError> {
        self.arenas[usize::from(owner)].0.with(|arena| {
            if arena.is_none() {
                *arena = Some(Boxed::new(self.platform(), Arena::new(self.platform()))?);
            }
            Ok(())
        })
    }

    #[inline(always)]
    pub(super) fn with_arena_if_made<R>(
        &self,
        owner: ArenaId,
        f: impl FnOnce(&mut Locked<'_, P>) -> R,
    ) -> Option<R> {
        self.arenas[usize::from(owner)].0.with(|arena| {
            // SAFETY: this is the lock of `owner`.
            Some(f(&mut unsafe { Locked::new(self, arena.as_deref_mut()?, owner) }))
        })
    }

    #[inline(always)]
    pub(super) fn with_arena<R>(
        &self,
        owner: ArenaId,
        f: impl FnOnce(&mut Locked<'_, P>) -> R,
    ) -> R {
        self.with_arena_if_made(owner, f).expect("the arena has been made")
    }

    pub(super) fn for_each_arena(&self, mut f: impl FnMut(&mut Locked<'_, P>)) {
        (0..self.arenas.len()).for_each(|owner| _ = self.with_arena_if_made(owner as _, &mut f));
    }

    /// Makes the arenas give up their preallocated chunks, and reuse their waiting blocks.
    pub(super) fn flush_arenas(&self) -> Result<(), PlatformError> {
        let mut barrier = Ok(());
        self.for_each_arena(|arena| {
            arena.stop_growing();
            barrier = barrier.and_then(|()| arena.flush_waiting());
        });
        barrier
    }

    /// Sets a block aside, in the arena of `owner` if it can, and says in which and where.
    #[inline(always)]
    pub(super) fn set_aside(
        &self,
        owner: ArenaId,
        request: Request,
    ) -> Result<(ArenaId, usize), HeapError> {
        match self.with_arena_if_made(owner, |arena| arena.allocate_quickly(request)) {
            Some(Some(start)) => Ok((owner, start)),
            _ => self.set_aside_slowly(owner, request),
        }
    }

    /// Steals a hole, or else grows. If that fails it flushes every arena, and tries all shards.
    #[cold]
    fn set_aside_slowly(
        &self,
        owner: ArenaId,
        request: Request,
    ) -> Result<(ArenaId, usize), HeapError> {
        let allocate = |owner| {
            self.make_arena(owner)?;
            Ok((owner, self.with_arena(owner, |arena| arena.allocate(request))?))
        };
        if let Some(stolen) = self.steal(owner, request) {
            return Ok(stolen);
        }
        allocate(owner).or_else(|error: HeapError| {
            let barrier = self.flush_arenas();
            (0..P::LANES)
                .find_map(|shard| allocate(owner_of(shard, section_of(owner))).ok())
                .ok_or_else(|| barrier.err().map_or(error, HeapError::from))
        })
    }

    fn steal(&self, thief: ArenaId, request: Request) -> Option<(ArenaId, usize)> {
        let mut rest = 0..if P::LANES > 1 { self.arenas.len() } else { 0 };
        while let Some(index) = self.common.roomy_arenas.first_in(rest.clone()) {
            rest.start = index + 1;
            let victim = index as ArenaId;
            if victim != thief
                && section_of(victim) == section_of(thief)
                && let Some(start) =
                    self.with_arena(victim, |arena| arena.allocate_if_roomy(request))
            {
                return Some((victim, start));
            }
        }
        None
    }
}
