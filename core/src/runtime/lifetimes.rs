//! The stages of a group from retirement until it can be freed (R2 to R4). All is under the lock.

use core::mem;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use super::cached::{Cached, Dropped};
use super::epoch::{Epoch, Stamp, Survey};
use super::group::{DOOMED, Member, Stage};
use super::index::Index;
use crate::collections::{Boxed, Links, Queue};
use crate::platform::Span;

/// The groups of a runtime, by their leaders.
pub(super) struct Lifetimes<F: Member> {
    /// Every group that is not doomed.
    pub(super) living: Queue<F>,
    stamped: Queue<F>,
    doomed: Queue<F>,
    blocks: Queue<RetiredBlock>,
    /// What sweeps had yet to free when a hook panicked.
    leftovers: Harvest<F>,
    pub(super) retired_functions: usize,
    pub(super) retired_bytes: usize,
    closure: Closure,
}

/// Once the runtime is dropped no one calls `reclaim`, so whoever drops a last hold sweeps. One
/// sweeper at a time keeps a long chain of callers from becoming a deep recursion.
#[derive(Clone, Copy, PartialEq)]
enum Closure {
    Open,
    Sweeping,
    Swept,
}

pub(super) struct RetiredBlock {
    pub(super) span: Span,
    stamp: Stamp,
    links: Links<Self>,
}

impl RetiredBlock {
    pub(super) fn new(span: Span) -> Self {
        Self { span, stamp: Stamp::default(), links: Links::new() }
    }
}

impl<F: Member> Lifetimes<F> {
    pub(super) fn new() -> Self {
        Self {
            living: Queue::new(|leader| &leader.tenure().among_living),
            stamped: Queue::new(|leader| &leader.tenure().among_waiting),
            doomed: Queue::new(|leader| &leader.tenure().among_waiting),
            blocks: Queue::new(|block| &block.links),
            leftovers: Harvest::new(),
            retired_functions: 0,
            retired_bytes: 0,
            closure: Closure::Open,
        }
    }

    /// `function` is published in these books.
    pub(super) fn retire(&mut self, function: &F, epoch: &Epoch) {
        if !function.withdraw() {
            return;
        }
        self.retired_functions += 1;
        self.retired_bytes += function.bytes();
        // SAFETY: the function had a hold for not being retired (R2).
        unsafe { self.let_go(function.leader_ptr(), epoch) };
    }

    pub(super) fn retire_block(
        &mut self,
        mut block: Boxed<RetiredBlock, F::Platform>,
        epoch: &Epoch,
    ) {
        block.stamp = epoch.stamp();
        self.retired_bytes += block.span.len();
        // SAFETY: it is new, and is freed only after it has left the queue.
        unsafe { self.blocks.push(block.into_raw()) };
    }

    /// Retires every function. The caller must then sweep.
    pub(super) fn close(&mut self, epoch: &Epoch) {
        self.closure = Closure::Sweeping;
        // Newest first, which is the order in which libgcc 12 forgets unwind tables quickly.
        let mut next = self.living.last();
        // SAFETY: retiring leaves a group among the living.
        while let Some(leader) = next.map(|leader| unsafe { leader.as_ref() }) {
            leader.members().for_each(|member| self.retire(member, epoch));
            // SAFETY: the same.
            next = unsafe { self.living.before(leader) };
        }
    }

    /// # Safety
    ///
    /// The caller gives up a hold on the group of `leader`, which is published in these books.
    pub(super) unsafe fn let_go(&mut self, leader: NonNull<F>, epoch: &Epoch) {
        // SAFETY: a group is only doomed under the lock, which the caller has.
        let function = unsafe { leader.as_ref() };
        if function.tenure().holds.fetch_sub(1, AcqRel) == 1 {
            // SAFETY: it had a hold, so it is not doomed.
            unsafe { self.stamp(leader, epoch) };
        }
    }

    /// # Safety
    ///
    /// The caller is counted among the visitors of `leader`, which is published in these books.
    pub(super) unsafe fn end_visit(&mut self, leader: NonNull<F>, epoch: &Epoch) {
        // SAFETY: a group with a visitor is not doomed.
        unsafe {
            let (visitors, tenure) = (leader.as_ref().visitors(), leader.as_ref().tenure());
            visitors.set(visitors.get() - 1);
            // Its turn came during a visit, which cost it its stamp.
            if matches!(tenure.stage.get(), Stage::Held) && tenure.holds.load(Acquire) == 0 {
                self.stamp(leader, epoch);
            }
        }
    }

    /// # Safety
    ///
    /// The group of `leader` is among the living.
    unsafe fn stamp(&mut self, leader: NonNull<F>, epoch: &Epoch) {
        // SAFETY: the stage says whether it is in the queue, which it leaves before it is freed.
        unsafe {
            let function = leader.as_ref();
            // A hold that came and went may have let in a thread that the old stamp misses.
            if let Stage::Stamped(_) =
                function.tenure().stage.replace(Stage::Stamped(epoch.stamp()))
            {
                self.stamped.remove(function);
            }
            self.stamped.push(leader);
        }
    }

    pub(super) fn end_sweep(&mut self) {
        if self.closure == Closure::Sweeping {
            self.closure = Closure::Swept;
        }
    }

    /// Whether the caller must sweep.
    pub(super) fn claim_sweep(&mut self) -> bool {
        let is_due = self.closure == Closure::Swept;
        if is_due {
            self.closure = Closure::Sweeping;
        }
        is_due
    }

    pub(super) fn oldest_stamps(&self) -> [Option<Stamp>; 2] {
        // SAFETY: what is in a queue has not been freed.
        let (group, block) = unsafe {
            (
                self.stamped.first().map(|one| one.as_ref()),
                self.blocks.first().map(|one| one.as_ref()),
            )
        };
        [group.and_then(stamp_of), block.map(|block| block.stamp)]
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.stamped.first().or(self.doomed.first()).is_some()
            || self.blocks.first().is_some()
            || !self.leftovers.is_empty()
    }

    /// Takes out all that nothing can reach, with the cache entries of that and those that are due.
    pub(super) fn harvest(
        &mut self,
        index: &Index<F, F::Platform>,
        survey: &Survey<F::Platform>,
        cached: &mut Cached<F::Platform>,
    ) -> Option<Harvest<F>> {
        self.doom(index, survey);
        if self.doomed.first().is_some() {
            index.wait_out_lookups();
        }

        let mut harvest = mem::replace(&mut self.leftovers, Harvest::new());
        cached.take_due(survey, &mut harvest.entries);
        // A look-up borrows the runtime, so any that is still counted once that has gone was leaked.
        let is_closed = self.closure != Closure::Open;
        let is_unseen = |leader: &F| match leader.tenure().stage.get() {
            Stage::Doomed(phase) => index.is_past(phase),
            Stage::Held | Stage::Stamped(_) => false,
        };
        // SAFETY: each item goes from one queue to another, and is freed only after it has left that.
        unsafe {
            while let Some(leader) = self.doomed.pop_if(|one| is_closed || is_unseen(one)) {
                for member in leader.as_ref().members() {
                    cached.empty_ways(member.ways(), &mut harvest.entries);
                    self.retired_functions -= 1;
                    self.retired_bytes -= member.bytes();
                }
                harvest.groups.push(leader);
            }
            while let Some(block) = self.blocks.pop_if(|block| survey.frees(block.stamp)) {
                self.retired_bytes -= block.as_ref().span.len();
                harvest.blocks.push(block);
            }
        }
        (!harvest.is_empty()).then_some(harvest)
    }

    /// Ends a sweep that a hook cut short after the blocks of `harvest`. The next gets the rest.
    pub(super) fn put_back(&mut self, harvest: &mut Harvest<F>) {
        // SAFETY: all harvests use the same links.
        unsafe { self.leftovers.groups.append(&mut harvest.groups) };
        self.leftovers.entries.append(&mut harvest.entries);
        self.end_sweep();
    }

    /// Dooms the groups that no thread can be running.
    fn doom(&mut self, index: &Index<F, F::Platform>, survey: &Survey<F::Platform>) {
        let is_due = |leader: &F| stamp_of(leader).is_some_and(|at| survey.frees(at));
        while let Some(leader) = self.stamped.pop_if(is_due) {
            // SAFETY: it was in the queue.
            let function = unsafe { leader.as_ref() };
            if function.visitors().get() > 0
                || function.tenure().holds.compare_exchange(0, DOOMED, Acquire, Relaxed).is_err()
            {
                function.tenure().stage.set(Stage::Held);
                continue;
            }
            function.members().for_each(F::unlist);
            function.tenure().stage.set(Stage::Doomed(index.phase()));
            // SAFETY: it was living, and has left the queue that shares links with the doomed.
            unsafe {
                self.living.remove(function);
                self.doomed.push(leader);
            }
        }
    }
}

fn stamp_of<F: Member>(leader: &F) -> Option<Stamp> {
    match leader.tenure().stage.get() {
        Stage::Stamped(stamp) => Some(stamp),
        Stage::Held | Stage::Doomed(_) => None,
    }
}

/// What one pass took out of the books. It is freed outside the lock.
pub(super) struct Harvest<F: Member> {
    pub(super) groups: Queue<F>,
    pub(super) blocks: Queue<RetiredBlock>,
    pub(super) entries: Dropped,
}

impl<F: Member> Harvest<F> {
    fn new() -> Self {
        Self {
            groups: Queue::new(|leader| &leader.tenure().among_waiting),
            blocks: Queue::new(|block| &block.links),
            entries: Dropped::new(),
        }
    }

    fn is_empty(&self) -> bool {
        self.groups.first().is_none() && self.blocks.first().is_none() && self.entries.is_empty()
    }
}
