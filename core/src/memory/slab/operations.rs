//! The work of a [`SlabMap`](super::SlabMap), whose methods of the same names say what each does.
//!
//! Here each operation takes its runner as an argument, so that an executor can run actions as part
//! of a call.

use super::load::with_prefix;
use super::range::Lease;
use super::region::{Plan, Region};
use super::table::{DUMP_STEP, FreePages, Removed, Slab, SlabTable};
use super::{Action, ActionPair, ActionRunner, Failures, Segment, SlabError, load};
use crate::collections::Errors;
use crate::memory::reservation::code_prefix_len;
use crate::platform::{Addr, Lock, Pages, Platform, PlatformError, Span, map_pages};

/// Dropping it frees the memory that is left, and runs no actions.
pub(crate) struct Slabs<P: Platform, M: Pages> {
    pub(crate) platform: P,
    pub(crate) pages: M,
    table: P::Lock<SlabTable<P>>,
}

impl<P: Platform, M: Pages> Slabs<P, M> {
    pub(crate) fn new(platform: &P, pages: M, range_len: usize) -> Self {
        Self { platform: platform.clone(), pages, table: Lock::new(SlabTable::new(range_len)) }
    }

    /// No `fork` happens meanwhile, so a child never finds the lock held.
    fn with_table<R>(&self, change: impl FnOnce(&mut SlabTable<P>) -> R) -> R {
        self.pages.hold_off_forks(|| self.table.with(change))
    }

    pub(crate) fn reserve<E>(&self, len: usize) -> Result<Span, SlabError<E>> {
        let len = len.checked_next_multiple_of(self.pages.page_size());
        let len = len.ok_or(PlatformError::TOO_LARGE)?;
        if len == 0 {
            return Ok(Span::default());
        }
        let mut node = Slab::node(&self.platform)?;
        let prefix = code_prefix_len(&self.pages);
        let reserved = match self.committed_lease(len)? {
            Some(lease) => node.value_mut().lease.insert(lease).span(),
            None => map_pages(&self.pages, len.saturating_add(prefix))?,
        };
        let span = reserved.split_at(prefix).1;
        if len > DUMP_STEP {
            // SAFETY: the slab is new, and committed.
            unsafe { self.pages.set_dumped(span.split_at(DUMP_STEP).1, false) };
        }
        node.value_mut().span = span;
        self.with_table(|table| table.add_slab(node));
        Ok(span)
    }

    /// Does the work of reserving `len` bytes ahead of time, and returns where the slab will be.
    #[cfg(any(feature = "connection", test))]
    pub(crate) fn prepare_spare(&self, len: usize) -> Option<Span> {
        let lease = self.committed_lease::<()>(len).ok()??;
        let slab = lease.span().split_at(code_prefix_len(&self.pages)).1;
        if let Some(another_threads) = self.with_table(|table| table.spare.replace(lease)) {
            let _ = self.discard(another_threads);
        }
        Some(slab)
    }

    /// Writable pages of the range for a slab of `len` bytes and its prefix, if the slab is small.
    fn committed_lease<E>(&self, len: usize) -> Result<Option<Lease<P>>, SlabError<E>> {
        if self.pages.reserving_is_free()
            && let Some(spare) =
                self.with_table(|table| table.check_attached().map(|()| table.spare.take()))?
        {
            if spare.span().len() - code_prefix_len(&self.pages) == len {
                return Ok(Some(spare));
            }
            let _ = self.discard(spare);
        }
        let lease = self.with_table(|table| table.lease(&self.platform, &self.pages, len))?;
        let Some(lease) = lease else { return Ok(None) };
        // SAFETY: the lease makes these pages of the range ours.
        if let Err(error) = unsafe { self.pages.commit(lease.span()) } {
            self.with_table(|table| table.end_lease(lease));
            return Err(error.into());
        }
        Ok(Some(lease))
    }

    /// Ends a lease that no slab has. After a failure, the next user commits the pages afresh.
    fn discard(&self, lease: Lease<P>) -> Result<(), PlatformError> {
        // SAFETY: the lease makes these pages of the range ours.
        let outcome = unsafe { self.pages.discard(lease.span()) };
        self.with_table(|table| table.end_lease(lease));
        outcome
    }

    pub(crate) fn initialize<R: ActionRunner>(
        &self,
        runner: &R,
        segments: &[Segment<'_>],
        actions: &[ActionPair<'_>],
    ) -> Result<Addr, Failures<R, P>> {
        let mut errors = Errors::new(&self.platform);
        let plan = Plan::new(&self.platform, self.pages.page_size(), segments, actions);
        let Some(mut plan) = errors.note(plan) else { return Err(errors) };
        let claim =
            self.with_table(|table| table.begin_initialize(&self.pages, &mut plan, segments));
        let Some(free_pages) = errors.note(claim) else { return Err(errors) };

        let (base, mut undoable) = (plan.region.value().slab, 0);
        let mut carry_out = || -> Result<(), SlabError<R::Error>> {
            // SAFETY: the plan checked the segments, and we have claimed their pages.
            unsafe { load::load(&self.pages, base, segments, free_pages)? };
            for pair in actions {
                pair.finalize.map_or(Ok(()), |action| run(runner, action))?;
                undoable += usize::from(pair.dealloc.is_some());
            }
            // SAFETY: we have claimed these pages, and their lifetime has ended.
            Ok(plan.finalize_only.iter().try_for_each(|&span| unsafe {
                self.pages.commit(with_prefix(&self.pages, base, span))
            })?)
        };
        if errors.note(carry_out()).is_some() {
            let key = plan.key;
            self.with_table(|table| table.end_initialize(plan));
            return Ok(key);
        }

        plan.region.value_mut().deallocs.truncate(undoable);
        self.run_deallocs(runner, plan.region.value(), &mut errors);
        // SAFETY: we have claimed these pages, and the region was never listed.
        let left = unsafe { self.reset(base, plan.all_extents(), &mut errors) };
        self.with_table(|table| table.end_failed_initialize(&plan, left));
        Err(errors)
    }

    pub(crate) fn deinitialize<R: ActionRunner>(
        &self,
        runner: &R,
        keys: &[Addr],
    ) -> Result<(), Failures<R, P>> {
        let mut errors = Errors::new(&self.platform);
        for &key in keys.iter().rev() {
            let region = self.with_table(|table| table.begin_deinitialize(key));
            let Some(region) = errors.note(region) else { continue };
            self.run_deallocs(runner, region.value(), &mut errors);
            let Region { slab, extents, .. } = region.value();
            // SAFETY: we have claimed these pages, and the region has ended.
            let left = unsafe { self.reset(*slab, extents.iter().copied(), &mut errors) };
            self.with_table(|table| table.end_deinitialize(region.value(), left));
        }
        errors.into_result()
    }

    pub(crate) fn release<R: ActionRunner>(
        &self,
        runner: &R,
        bases: &[Addr],
    ) -> Result<(), Failures<R, P>> {
        let mut errors = Errors::new(&self.platform);
        for &base in bases.iter().rev().filter(|base| !base.is_null()) {
            let mut removed = Removed::new();
            errors.note(self.with_table(|table| {
                table.check_attached()?;
                table.remove_slab::<R::Error>(base, &mut removed)
            }));
            self.dispose(runner, removed, &mut errors);
        }
        errors.into_result()
    }

    pub(crate) fn slab_at(&self, addr: Addr) -> Option<Span> {
        self.with_table(|table| table.slab_at(addr))
    }

    pub(crate) fn detach(&self) {
        self.with_table(SlabTable::detach);
    }

    pub(crate) fn shutdown<R: ActionRunner>(&self, runner: &R) -> Result<(), Failures<R, P>> {
        let (mut errors, mut removed) = (Errors::new(&self.platform), Removed::new());
        self.with_table(|table| {
            table.detach();
            let mut base = Addr::NULL;
            while let Some(next) = table.slab_after(base) {
                errors.note(table.remove_slab::<R::Error>(next, &mut removed));
                base = next;
            }
        });
        self.dispose(runner, removed, &mut errors);
        if self.pages.reserving_is_free()
            && let Some(spare) = self.with_table(|table| table.spare.take())
        {
            errors.note(self.discard(spare));
        }
        if let Some(range) = self.with_table(SlabTable::take_unused_range) {
            // SAFETY: the range is a whole reservation, and no part of it is leased.
            errors.note(unsafe { self.pages.release(range) });
        }
        errors.into_result()
    }

    fn run_deallocs<R: ActionRunner>(
        &self,
        runner: &R,
        region: &Region<P>,
        errors: &mut Failures<R, P>,
    ) {
        for dealloc in region.deallocs.iter().rev() {
            errors.note(run(runner, dealloc.as_action()));
        }
    }

    /// # Safety
    ///
    /// The extents are the caller's, lie in the slab at `base`, and are no longer in use.
    unsafe fn reset<E>(
        &self,
        base: Addr,
        extents: impl Iterator<Item = Span>,
        errors: &mut Errors<SlabError<E>, P>,
    ) -> FreePages {
        let mut left = FreePages::Writable;
        for span in extents.map(|extent| with_prefix(&self.pages, base, extent)) {
            // SAFETY: the caller's promise.
            if errors.note(unsafe { self.pages.commit(span) }).is_none() {
                left = FreePages::MayNeedReset;
            }
        }
        left
    }

    fn dispose<R: ActionRunner>(
        &self,
        runner: &R,
        mut removed: Removed<P>,
        errors: &mut Failures<R, P>,
    ) {
        while let Some(region) = removed.regions.pop_last() {
            self.run_deallocs(runner, region.value(), errors);
        }
        while let Some(mut slab) = removed.slabs.pop_last() {
            if self.pages.reserving_is_free()
                && let Some(lease) = slab.value_mut().lease.take()
            {
                errors.note(self.discard(lease));
            } else {
                // SAFETY: we removed the slab, and without a lease it is a whole reservation.
                errors.note(unsafe { self.pages.release(slab.value().reservation(&self.pages)) });
            }
        }
    }
}

impl<P: Platform, M: Pages> Drop for Slabs<P, M> {
    fn drop(&mut self) {
        while let Some(reservation) = self.with_table(|table| table.take_reservation(&self.pages)) {
            // SAFETY: it is a whole one, and its users end with the map. There is no one to tell.
            let _ = unsafe { self.pages.release(reservation) };
        }
    }
}

fn run<R: ActionRunner>(runner: &R, action: Action<'_>) -> Result<(), SlabError<R::Error>> {
    runner.run(action).map_err(|error| SlabError::Action { function: action.function, error })
}
