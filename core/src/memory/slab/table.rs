//! The slab table: which slabs and regions exist, in trees ordered by address. It lives under the
//! map's lock, and touches no slab's memory.
//!
//! The lock is not held while pages change or actions run, since an action may use the map. So a
//! request has three steps: a `begin_*` *claims* extents under the lock, the work is done without
//! it, and an `end_*` records the outcome. These rules make that safe:
//!
//! - A thread changes only pages that it has claimed. They stay listed until its `end_*`, so no
//!   other thread can claim them.
//! - In that time the slab is busy, and a busy slab cannot be removed.
//! - A removed slab, with its regions, belongs to the thread that removed it.

use core::{iter, mem};

use super::load::with_prefix;
use super::range::{self, Lease, Range};
use super::region::{Extents, Plan, Region, RegionNode};
use super::{Segment, SlabError};
use crate::collections::{Node, Tree};
use crate::memory::reservation::code_prefix_len;
use crate::platform::{Addr, Pages, Platform, PlatformError, Span};

/// A core dump holds a slab up to its highest region so far, rounded up to this. Linkers reserve
/// a gigabyte and use little of it.
pub(super) const DUMP_STEP: usize = 4 << 20;

pub(super) struct Slab<P: Platform> {
    pub(super) span: Span,
    /// Absent if the slab is a reservation of its own.
    pub(super) lease: Option<Lease<P>>,
    requests_in_progress: usize,
    state: FreePages,
    /// How many bytes from its start a core dump includes.
    dumped: usize,
}

impl<P: Platform> Slab<P> {
    pub(super) fn node(platform: &P) -> Result<SlabNode<P>, PlatformError> {
        let state = FreePages::Writable;
        let slab = Self {
            span: Span::default(),
            lease: None,
            requests_in_progress: 0,
            state,
            dumped: DUMP_STEP,
        };
        Node::new(platform, Addr::NULL, slab)
    }

    /// All that was reserved for it.
    pub(super) fn reservation(&self, pages: &impl Pages) -> Span {
        with_prefix(pages, self.span.start(), self.span)
    }
}

pub(super) type SlabNode<P> = Node<Addr, Slab<P>, P>;

/// What is known about the pages of a slab that no region uses.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum FreePages {
    Writable,
    /// The platform once refused to reset some, so each must be reset before it is written.
    MayNeedReset,
}

/// Slabs and regions that have left the table and are yet to be freed. The regions are keyed by
/// serial, which is the order of their dealloc actions.
pub(super) struct Removed<P: Platform> {
    pub(super) slabs: Tree<Addr, Slab<P>, P>,
    pub(super) regions: Tree<u64, Region<P>, P>,
}

impl<P: Platform> Removed<P> {
    pub(super) const fn new() -> Self {
        Self { slabs: Tree::new(), regions: Tree::new() }
    }
}

pub(super) struct SlabTable<P: Platform> {
    range_len: usize,
    range: Option<Range<P>>,
    /// Committed for the next slab, which takes it or gives it back.
    pub(super) spare: Option<Lease<P>>,
    slabs: Tree<Addr, Slab<P>, P>,
    regions: Tree<u64, Region<P>, P>,
    extents: Extents<P>,
    regions_completed: u64,
    detached: bool,
}

impl<P: Platform> SlabTable<P> {
    pub(super) const fn new(range_len: usize) -> Self {
        Self {
            range_len,
            range: None,
            spare: None,
            slabs: Tree::new(),
            regions: Tree::new(),
            extents: Extents::new(),
            regions_completed: 0,
            detached: false,
        }
    }

    pub(super) fn detach(&mut self) {
        self.detached = true;
    }

    pub(super) fn check_attached<E>(&self) -> Result<(), SlabError<E>> {
        if self.detached { Err(SlabError::Detached) } else { Ok(()) }
    }

    /// A part of the range for a slab of `len` bytes and its prefix, if the slab is small.
    pub(super) fn lease<E>(
        &mut self,
        platform: &P,
        pages: &impl Pages,
        len: usize,
    ) -> Result<Option<Lease<P>>, SlabError<E>> {
        self.check_attached()?;
        if !pages.reserving_is_free() {
            return Ok(None);
        }
        let prefix = code_prefix_len(pages);
        if self.range.is_none() && range::is_small(len, self.range_len) {
            // So that eight slabs of the largest small size still fit.
            let with_prefixes = self.range_len.saturating_add(8 * prefix);
            self.range = Some(Range::reserve(platform, pages, with_prefixes)?);
        }
        let padded = len.saturating_add(prefix);
        let small = self.range.as_mut().filter(|range| range::is_small(padded, range.span().len()));
        let Some(range) = small else { return Ok(None) };
        let full = SlabError::OutOfReach { wanted: len, range: range.span() };
        range.take(platform, padded)?.map(Some).ok_or(full)
    }

    pub(super) fn end_lease(&mut self, lease: Lease<P>) {
        self.range.as_mut().expect("the range outlives its leases").give_back(lease);
    }

    /// Gives up the range, unless a part of it is leased.
    pub(super) fn take_unused_range(&mut self) -> Option<Span> {
        self.range.take_if(|range| range.is_unused()).map(|range| range.span())
    }

    /// For dropping the map: removes one reservation, whatever it holds. The range comes last.
    pub(super) fn take_reservation(&mut self, pages: &impl Pages) -> Option<Span> {
        let mut slabs = iter::from_fn(|| self.slabs.pop_last());
        let own = slabs.find(|slab| slab.value().lease.is_none());
        own.map(|slab| slab.value().reservation(pages))
            .or_else(|| self.range.take().map(|range| range.span()))
    }

    pub(super) fn add_slab(&mut self, slab: SlabNode<P>) {
        let base = slab.value().span.start();
        self.slabs.insert(slab.with_key(base));
    }

    /// Checks `plan` against what exists, and claims its extents.
    pub(super) fn begin_initialize<E>(
        &mut self,
        pages: &impl Pages,
        plan: &mut Plan<P>,
        segments: &[Segment<'_>],
    ) -> Result<FreePages, SlabError<E>> {
        self.check_attached()?;
        let slab = self.slabs.at_or_below(plan.key).map_or(Span::default(), |(_, slab)| slab.span);
        if let Some(outside) = segments.iter().find(|segment| !slab.covers(segment.span)) {
            return Err(SlabError::OutsideSlab(outside.span));
        }
        plan.all_extents().try_for_each(|pages| self.extents.check_free(pages))?;

        self.extents.absorb(mem::replace(&mut plan.claims, Extents::new()));
        plan.region.value_mut().slab = slab.start();
        let slab = self.slab_mut(slab.start());
        slab.requests_in_progress += 1;
        if pages.reserving_is_free()
            && let Some(end) = plan.all_extents().map(Span::end).max()
            && let used = (end.get() - slab.span.start().get()) as usize
            && used > slab.dumped
        {
            let wanted = used.next_multiple_of(DUMP_STEP).min(slab.span.len());
            let more = slab.span.split_at(wanted).0.split_at(slab.dumped).1;
            // SAFETY: these are pages of the slab, which is committed.
            unsafe { pages.set_dumped(more, true) };
            slab.dumped = wanted;
        }
        Ok(slab.state)
    }

    /// Lists the region, whose finalize-only extents have been reset.
    pub(super) fn end_initialize(&mut self, Plan { mut region, finalize_only, .. }: Plan<P>) {
        self.end_request(region.value().slab, &finalize_only, FreePages::Writable);
        region.value_mut().serial = self.regions_completed;
        self.regions_completed += 1;
        self.regions.insert(region);
    }

    pub(super) fn end_failed_initialize(&mut self, plan: &Plan<P>, left: FreePages) {
        self.extents.remove_all(&plan.finalize_only);
        self.end_deinitialize(plan.region.value(), left);
    }

    pub(super) fn begin_deinitialize<E>(
        &mut self,
        key: Addr,
    ) -> Result<RegionNode<P>, SlabError<E>> {
        self.check_attached()?;
        let region = self.regions.remove(key.get()).ok_or(SlabError::UnknownRegion(key))?;
        self.slab_mut(region.value().slab).requests_in_progress += 1;
        Ok(region)
    }

    pub(super) fn end_deinitialize(&mut self, region: &Region<P>, left: FreePages) {
        self.end_request(region.slab, &region.extents, left);
    }

    pub(super) fn slab_at(&self, addr: Addr) -> Option<Span> {
        self.slabs.at_or_below(addr).map(|(_, slab)| slab.span).filter(|span| span.contains(addr))
    }

    /// The base of the lowest slab above `base`.
    pub(super) fn slab_after(&self, base: Addr) -> Option<Addr> {
        self.slabs.at_or_above(Addr::new(base.get() + 1)).map(|(base, _)| base)
    }

    /// Moves the slab at `base` and its regions into `removed`.
    pub(super) fn remove_slab<E>(
        &mut self,
        base: Addr,
        removed: &mut Removed<P>,
    ) -> Result<(), SlabError<E>> {
        if self.slabs.get(base).is_some_and(|slab| slab.requests_in_progress > 0) {
            return Err(SlabError::Busy(base));
        }
        let slab = self.slabs.remove(base).ok_or(SlabError::UnknownSlab(base))?;
        while let Some((key, _)) = self.regions.at_or_above(base.get())
            && slab.value().span.contains(Addr::new(key))
            && let Some(region) = self.regions.remove(key)
        {
            self.extents.remove_all(&region.value().extents);
            let serial = region.value().serial;
            removed.regions.insert(region.with_key(serial));
        }
        removed.slabs.insert(slab);
        Ok(())
    }

    fn end_request(&mut self, slab: Addr, freed: &[Span], left: FreePages) {
        self.extents.remove_all(freed);
        let slab = self.slab_mut(slab);
        slab.requests_in_progress -= 1;
        slab.state = slab.state.max(left);
    }

    fn slab_mut(&mut self, base: Addr) -> &mut Slab<P> {
        self.slabs.get_mut(base).expect("a slab outlives its regions and requests")
    }
}
