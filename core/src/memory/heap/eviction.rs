//! Evicting aliases: taking pages that are not being written out of the writable view's page table.
//!
//! A page that is mapped in both views counts twice towards the resident size, although it exists
//! once. Eviction loses nothing, and the next write to the page takes a minor fault. So all of this
//! is advice, and threads may race in it.
//!
//! An arena that grows evicts behind itself. Writes elsewhere are followed by an eviction only as
//! often as the platform finds affordable, so a burst of them runs at full speed.

use core::sync::atomic::Ordering::Relaxed;

use super::Common;
use super::chunk_set::Flags;
use super::geometry::{Extent, LARGE_PAGE, Run};
use crate::platform::{HeapPlatform, Platform, PlatformError};
use crate::sync::AtomicUsize;

/// A growing arena evicts this much at a time, and a block of this length is evicted on its own.
const STEP: usize = 128 << 10;

/// No call but `trim` evicts more, so that none takes long.
const LONGEST_STEP: usize = 4 * LARGE_PAGE;

/// The chunks that have been written since their aliases were last evicted.
pub(super) struct MappedAliases<P: Platform> {
    chunks: Flags<P>,
    /// Where the next eviction starts to look, so that every part of the range has its turn.
    next: AtomicUsize,
}

impl<P: HeapPlatform> MappedAliases<P> {
    pub(super) fn none(platform: &P, chunks: usize) -> Result<Self, PlatformError> {
        let chunks = Flags::clear(platform, if P::EVICTS_ALIASES { chunks } else { 0 })?;
        Ok(Self { chunks, next: AtomicUsize::new(0) })
    }

    /// Notes that no page of these aliases is mapped.
    pub(super) fn forget(&self, run: Run) {
        if P::EVICTS_ALIASES {
            self.chunks.remove(run);
        }
    }
}

impl<P: HeapPlatform> Common<P> {
    /// Prepares for a write to `bytes` through their alias.
    #[inline(always)]
    pub(super) fn will_write_alias(&self, bytes: &Extent) {
        let (first, last) = (
            self.geometry.chunk_at(bytes.start),
            self.geometry.chunk_at(bytes.end.wrapping_sub(1)),
        );
        let is_mapped = |chunk| self.aliases.chunks.contains(chunk);
        if P::EVICTS_ALIASES
            && !bytes.is_empty()
            && !(is_mapped(first) && (first + 1..last + 1).all(is_mapped))
        {
            self.map_aliases(bytes);
        }
    }

    /// Evicts the alias of `block`, which has just been written, if it is long.
    #[inline]
    pub(super) fn did_write_alias(&self, block: &Extent) {
        if block.len() >= STEP {
            self.evict_aliases(self.geometry.touched_by(block));
        }
    }

    /// Adds `new` to the chunks that an arena is `filling`, and evicts those that it has filled.
    pub(super) fn evict_aliases_behind(&self, filling: &mut Run, new: Run) {
        if filling.end != new.start || filling.start == filling.end {
            return self.evict_aliases(core::mem::replace(filling, new));
        }
        // The next block may start in the last of the old chunks.
        let filled = filling.start..new.start - 1;
        filling.end = new.end;
        if filled.len() >= self.geometry.chunk_at(STEP) {
            filling.start = filled.end;
            self.evict_aliases(filled);
        }
    }

    /// Evicts some aliases, unless the platform has done so too recently.
    pub(super) fn evict_aliases_if_due(&self) {
        let (chunks, large) = (self.geometry.chunks, self.geometry.large_page());
        let from = |start| self.aliases.chunks.first_in(start..chunks);
        if P::EVICTS_ALIASES
            && self.backing.platform().eviction_is_due()
            && let Some(first) = from(self.aliases.next.load(Relaxed)).or_else(|| from(0))
        {
            let start = first / large * large;
            let end = chunks.min(start + self.geometry.chunk_at(LONGEST_STEP).max(large));
            self.aliases.next.store(end, Relaxed);
            self.evict_aliases(start..end);
        }
    }

    pub(super) fn evict_aliases(&self, run: Run) {
        if P::EVICTS_ALIASES
            && !run.is_empty()
            && let Some(alias) = self.backing.alias_of(&self.geometry.extent_of(&run))
        {
            self.aliases.forget(run);
            // SAFETY: these are whole pages of the heap's aliases.
            unsafe { self.backing.platform().evict_alias(alias) };
        }
    }

    #[cold]
    fn map_aliases(&self, bytes: &Extent) {
        self.evict_aliases_if_due();
        self.aliases.chunks.insert(self.geometry.touched_by(bytes));
        if let Some(alias) = self.backing.alias_of(bytes) {
            // SAFETY: the caller is about to write these bytes.
            unsafe { self.backing.platform().prefault_alias(alias) };
        }
    }
}
