//! Slabs of address space, in which a linker places regions of segments.

#![allow(unsafe_code, reason = "writes and protects pages; the ledger's rules say who may")]

mod error;
mod ledger;
mod load;
mod range;
mod region;
mod request;
#[cfg(test)]
mod tests;

pub use error::SlabError;
pub use request::{Action, ActionPair, ActionRunner, Lifetime, Segment};

use crate::collections::Errors;
use crate::platform::{Addr, Lock, Pages, Platform, PlatformError, Span, map_pages};
use ledger::{FreePages, Ledger, Removed, Slab};
use region::{Plan, Region};

/// The usual length of the range that small slabs share: the 2 GiB that a signed 32-bit
/// displacement reaches, or 128 MiB of a 32-bit address space.
pub const DEFAULT_RANGE: usize = if usize::BITS >= 64 { 1 << 31 } else { 1 << 27 };

type Failures<R, P> = Errors<SlabError<<R as ActionRunner>::Error>, P>;

/// Memory for a linker that lays it out itself.
///
/// The linker [reserves](Self::reserve) a *slab*, links against its addresses, and then
/// [initializes](Self::initialize) a *region* of segments inside it. Later it
/// [deinitializes](Self::deinitialize) the region or [releases](Self::release) the whole slab.
/// Dropping the map [shuts it down](Self::shutdown).
///
/// Any thread may call any method, and so may an action. Each takes logarithmic time in the
/// number of slabs and regions. Records come from `P`, and slabs from `M`.
pub struct SlabMap<P: Platform, R: ActionRunner, M: Pages = P> {
    platform: P,
    pages: M,
    runner: R,
    ledger: P::Lock<Ledger<P>>,
}

impl<P: Platform, R: ActionRunner> SlabMap<P, R> {
    /// A map whose small slabs share one range of [`DEFAULT_RANGE`] bytes.
    pub fn new(platform: &P, runner: R) -> Self {
        Self::with_pages(platform, runner, platform.clone(), DEFAULT_RANGE)
    }
}

impl<P: Platform, R: ActionRunner, M: Pages> SlabMap<P, R, M> {
    /// A map that takes its slabs from `pages`.
    ///
    /// Slabs of up to an eighth of the range share it. It is reserved on first use: `range_len`
    /// bytes, or under an address-space limit at most half of what is left. Zero gives every slab
    /// a reservation of its own, which suits a board whose memory is all within reach.
    pub fn with_pages(platform: &P, runner: R, pages: M, range_len: usize) -> Self {
        let ledger = Lock::new(Ledger::new(range_len));
        Self { platform: platform.clone(), pages, runner, ledger }
    }

    /// Where the slabs come from.
    pub fn pages(&self) -> &M {
        &self.pages
    }

    /// Reserves a slab of at least `len` bytes: writable, zero, and taking memory as it is used.
    ///
    /// A slab of no bytes is at address zero, and needs no release.
    pub fn reserve(&self, len: usize) -> Result<Span, SlabError<R::Error>> {
        let len = len.checked_next_multiple_of(self.pages.page_size());
        let len = len.ok_or(PlatformError::TOO_LARGE)?;
        if len == 0 {
            return Ok(Span::default());
        }
        let mut node = Slab::node(&self.platform)?;
        let span =
            match self.ledger.with(|ledger| ledger.lease(&self.platform, &self.pages, len))? {
                None => map_pages(&self.pages, len)?,
                Some(lease) => {
                    // SAFETY: the lease makes these pages of the range ours.
                    if let Err(error) = unsafe { self.pages.commit(lease.span()) } {
                        self.ledger.with(|ledger| ledger.end_lease(lease));
                        return Err(error.into());
                    }
                    node.value_mut().lease.insert(lease).span()
                }
            };
        node.value_mut().span = span;
        self.ledger.with(|ledger| ledger.add_slab(node));
        Ok(span)
    }

    /// Makes a region of `segments`, all in one slab, and returns its key: the address of the
    /// lowest standard segment that is not empty.
    ///
    /// The segments are filled and protected, the finalize actions run in order, and then the
    /// finalize-only segments are freed. A malformed request is refused before memory is touched.
    /// After a later failure the dealloc actions of the earlier pairs have run, last to first, and
    /// the pages are free again.
    pub fn initialize(
        &self,
        segments: &[Segment<'_>],
        actions: &[ActionPair<'_>],
    ) -> Result<Addr, Failures<R, P>> {
        let mut errors = Errors::new(&self.platform);
        let plan = Plan::new(&self.platform, self.pages.page_size(), segments, actions);
        let Some(mut plan) = errors.note(plan) else { return Err(errors) };
        let claim = self.ledger.with(|ledger| ledger.begin_initialize(&mut plan, segments));
        let Some(free_pages) = errors.note(claim) else { return Err(errors) };

        let mut undoable = 0;
        let mut carry_out = || -> Result<(), SlabError<R::Error>> {
            // SAFETY: the plan checked the segments, and by L1 their pages are ours.
            unsafe { load::load(&self.pages, segments, free_pages)? };
            for pair in actions {
                pair.finalize.map_or(Ok(()), |action| self.run(action))?;
                undoable += usize::from(pair.dealloc.is_some());
            }
            // SAFETY: by L1 these pages are ours, and their lifetime has ended.
            Ok(plan
                .finalize_only
                .iter()
                .try_for_each(|&span| unsafe { self.pages.commit(span) })?)
        };
        if errors.note(carry_out()).is_some() {
            let key = plan.key;
            self.ledger.with(|ledger| ledger.end_initialize(plan));
            return Ok(key);
        }

        plan.region.value_mut().deallocs.truncate(undoable);
        self.run_deallocs(plan.region.value(), &mut errors);
        // SAFETY: by L1 these pages are ours, and the region never came to be.
        let left = unsafe { self.reset(plan.all_extents(), &mut errors) };
        self.ledger.with(|ledger| ledger.end_failed_initialize(&plan, left));
        Err(errors)
    }

    /// Ends the regions with these keys, last to first. All are tried, and every error is returned.
    ///
    /// A region's dealloc actions run last to first. Then its pages give their memory back, and are
    /// as [`reserve`](Self::reserve) left them.
    pub fn deinitialize(&self, keys: &[Addr]) -> Result<(), Failures<R, P>> {
        let mut errors = Errors::new(&self.platform);
        for &key in keys.iter().rev() {
            let region = self.ledger.with(|ledger| ledger.begin_deinitialize(key));
            let Some(region) = errors.note(region) else { continue };
            self.run_deallocs(region.value(), &mut errors);
            // SAFETY: by L1 these pages are ours, and the region has ended.
            let left = unsafe { self.reset(region.value().extents.iter().copied(), &mut errors) };
            self.ledger.with(|ledger| ledger.end_deinitialize(region.value(), left));
        }
        errors.into_result()
    }

    /// Frees the slabs that start at `bases`, last to first. All are tried, and every error is
    /// returned.
    ///
    /// First the dealloc actions of a slab's regions run, from the newest region to the oldest.
    pub fn release(&self, bases: &[Addr]) -> Result<(), Failures<R, P>> {
        let mut errors = Errors::new(&self.platform);
        for &base in bases.iter().rev().filter(|base| !base.is_null()) {
            let mut removed = Removed::new();
            errors.note(self.ledger.with(|ledger| {
                ledger.check_attached()?;
                ledger.remove_slab::<R::Error>(base, &mut removed)
            }));
            self.dispose(removed, &mut errors);
        }
        errors.into_result()
    }

    /// Keeps everything as it is until [`shutdown`](Self::shutdown), for when the linker has gone
    /// and its code runs on. Every later request is refused.
    pub fn detach(&self) {
        self.ledger.with(Ledger::detach);
    }

    /// Detaches, and frees everything.
    ///
    /// The dealloc actions of all regions run first, from the newest region to the oldest, since
    /// one may be code in another slab. Then the slabs go, from the highest address to the lowest.
    pub fn shutdown(&self) -> Result<(), Failures<R, P>> {
        let (mut errors, mut removed) = (Errors::new(&self.platform), Removed::new());
        self.ledger.with(|ledger| {
            ledger.detach();
            let mut base = Addr::NULL;
            while let Some(next) = ledger.slab_after(base) {
                errors.note(ledger.remove_slab::<R::Error>(next, &mut removed));
                base = next;
            }
        });
        self.dispose(removed, &mut errors);
        if let Some(range) = self.ledger.with(Ledger::take_unused_range) {
            // SAFETY: the range is a whole reservation, and no part of it is leased.
            errors.note(unsafe { self.pages.release(range) });
        }
        errors.into_result()
    }

    fn run(&self, action: Action<'_>) -> Result<(), SlabError<R::Error>> {
        let function = action.function;
        self.runner.run(action).map_err(|error| SlabError::Action { function, error })
    }

    fn run_deallocs(&self, region: &Region<P>, errors: &mut Failures<R, P>) {
        for dealloc in region.deallocs.iter().rev() {
            errors.note(self.run(dealloc.as_action()));
        }
    }

    /// # Safety
    ///
    /// The extents are the caller's, and no longer in use.
    unsafe fn reset(
        &self,
        extents: impl Iterator<Item = Span>,
        errors: &mut Failures<R, P>,
    ) -> FreePages {
        let mut left = FreePages::Writable;
        for span in extents {
            // SAFETY: the caller's promise.
            if errors.note(unsafe { self.pages.commit(span) }).is_none() {
                left = FreePages::Doubtful;
            }
        }
        left
    }

    fn dispose(&self, mut removed: Removed<P>, errors: &mut Failures<R, P>) {
        while let Some(region) = removed.regions.pop_last() {
            self.run_deallocs(region.value(), errors);
        }
        while let Some(mut slab) = removed.slabs.pop_last() {
            if let Some(lease) = slab.value_mut().lease.take() {
                // SAFETY: by L3 the slab is ours. If this fails, its next user commits it afresh.
                errors.note(unsafe { self.pages.discard(lease.span()) });
                self.ledger.with(|ledger| ledger.end_lease(lease));
            } else {
                // SAFETY: by L3 the slab is ours, and without a lease it is a whole reservation.
                errors.note(unsafe { self.pages.release(slab.value().span) });
            }
        }
    }
}

impl<P: Platform, R: ActionRunner, M: Pages> Drop for SlabMap<P, R, M> {
    fn drop(&mut self) {
        // Whoever wants the errors calls `shutdown` first.
        let _ = self.shutdown();
    }
}
