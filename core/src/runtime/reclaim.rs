//! From retirement to freeing (R2 to R4).

use core::mem;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use super::epoch::{Epoch, Stamp, Survey};
use super::group::{Group, Stage};
use super::hold::DOOMED;
use super::hub::{Books, Hub};
use super::inline_cache::Dropped;
use super::{Function, Runtime, RuntimeError};
use crate::collections::{Boxed, Links, Queue};
use crate::memory::heap::Block;
use crate::platform::{RuntimePlatform, Span};

/// What has been retired and not yet reclaimed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Backlog<ThreadId> {
    /// How many functions.
    pub functions: usize,
    /// The bytes that they and the retired blocks have of the heap.
    pub bytes: usize,
    /// The thread that has been inside longest, if anything waits for it. What waits for no thread
    /// has a hold, waits for a look-up, or goes when the runtime next reclaims.
    pub held_up_by: Option<ThreadId>,
}

/// The groups of a runtime, by their leaders.
pub(super) struct Lifetimes<P: RuntimePlatform> {
    /// Every group that is not doomed.
    pub(super) living: Queue<Function<P>>,
    stamped: Queue<Function<P>>,
    doomed: Queue<Function<P>>,
    blocks: Queue<RetiredBlock>,
    /// What sweeps had yet to free when a hook panicked.
    leftovers: Harvest<P>,
    retired_functions: usize,
    retired_bytes: usize,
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

struct RetiredBlock {
    span: Span,
    stamp: Stamp,
    links: Links<Self>,
}

impl<P: RuntimePlatform> Lifetimes<P> {
    pub(super) fn new() -> Self {
        Self {
            living: Queue::new(|leader| &leader.tenure.among_living),
            stamped: Queue::new(|leader| &leader.tenure.among_waiting),
            doomed: Queue::new(|leader| &leader.tenure.among_waiting),
            blocks: Queue::new(|block| &block.links),
            leftovers: Harvest::new(),
            retired_functions: 0,
            retired_bytes: 0,
            closure: Closure::Open,
        }
    }

    /// `function` is published in these books.
    pub(super) fn retire(&mut self, function: &Function<P>) {
        if function.is_retired.swap(true, Relaxed) {
            return;
        }
        function.cell.iter().for_each(|cell| cell.vacate(function));
        self.retired_functions += 1;
        self.retired_bytes += function.blocks().map(Span::len).sum::<usize>();
        // SAFETY: the function had a hold for not being retired (R2).
        unsafe { self.let_go(function.leader_ptr(), &function.hub.epoch) };
    }

    /// # Safety
    ///
    /// The caller gives up a hold on the group of `leader`, which is published in these books.
    pub(super) unsafe fn let_go(&mut self, leader: NonNull<Function<P>>, epoch: &Epoch) {
        // SAFETY: a group is only doomed under the lock, which the caller has.
        let function = unsafe { leader.as_ref() };
        if function.tenure.holds.fetch_sub(1, AcqRel) == 1 {
            // SAFETY: it had a hold, so it is not doomed.
            unsafe { self.stamp(leader, epoch) };
        }
    }

    /// # Safety
    ///
    /// The caller is counted among the visitors of `leader`, which is published in these books.
    pub(super) unsafe fn end_visit(&mut self, leader: NonNull<Function<P>>, epoch: &Epoch) {
        // SAFETY: a group with a visitor is not doomed.
        unsafe {
            let Function { visitors, tenure, .. } = leader.as_ref();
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
    unsafe fn stamp(&mut self, leader: NonNull<Function<P>>, epoch: &Epoch) {
        // SAFETY: the stage says whether it is in the queue, which it leaves before it is freed.
        unsafe {
            let function = leader.as_ref();
            // A hold that came and went may have let in a thread that the old stamp misses.
            if let Stage::Stamped(_) = function.tenure.stage.replace(Stage::Stamped(epoch.stamp()))
            {
                self.stamped.remove(function);
            }
            self.stamped.push(leader);
        }
    }

    fn end_sweep(&mut self) {
        if self.closure == Closure::Sweeping {
            self.closure = Closure::Swept;
        }
    }

    /// Whether the caller must [`sweep`](Hub::sweep).
    pub(super) fn claim_sweep(&mut self) -> bool {
        let is_due = self.closure == Closure::Swept;
        if is_due {
            self.closure = Closure::Sweeping;
        }
        is_due
    }

    fn oldest_stamps(&self) -> [Option<Stamp>; 2] {
        // SAFETY: what is in a queue has not been freed.
        let (group, block) = unsafe {
            (
                self.stamped.first().map(|one| one.as_ref()),
                self.blocks.first().map(|one| one.as_ref()),
            )
        };
        [group.and_then(stamp_of), block.map(|block| block.stamp)]
    }

    /// Dooms the groups that no thread can be running.
    fn doom(&mut self, hub: &Hub<P>, survey: &Survey<P>) {
        let is_due = |leader: &Function<P>| stamp_of(leader).is_some_and(|at| survey.frees(at));
        while let Some(leader) = self.stamped.pop_if(is_due) {
            // SAFETY: it was in the queue.
            let function = unsafe { leader.as_ref() };
            if function.visitors.get() > 0
                || function.tenure.holds.compare_exchange(0, DOOMED, Acquire, Relaxed).is_err()
            {
                function.tenure.stage.set(Stage::Held);
                continue;
            }
            for member in function.members() {
                hub.index.remove(member);
                member.unsubscribe();
            }
            function.tenure.stage.set(Stage::Doomed(hub.index.phase()));
            // SAFETY: it was living, and has left the queue that shares links with the doomed.
            unsafe {
                self.living.remove(function);
                self.doomed.push(leader);
            }
        }
    }
}

fn stamp_of<P: RuntimePlatform>(leader: &Function<P>) -> Option<Stamp> {
    match leader.tenure.stage.get() {
        Stage::Stamped(stamp) => Some(stamp),
        Stage::Held | Stage::Doomed(_) => None,
    }
}

/// What one pass took out of the books. It is freed outside the lock.
struct Harvest<P: RuntimePlatform> {
    groups: Queue<Function<P>>,
    blocks: Queue<RetiredBlock>,
    entries: Dropped,
}

impl<P: RuntimePlatform> Harvest<P> {
    fn new() -> Self {
        Self {
            groups: Queue::new(|leader| &leader.tenure.among_waiting),
            blocks: Queue::new(|block| &block.links),
            entries: Dropped::new(),
        }
    }

    fn is_empty(&self) -> bool {
        self.groups.first().is_none() && self.blocks.first().is_none() && self.entries.is_empty()
    }
}

/// A harvest that is being freed. If a hook panics, the next sweep gets the rest.
struct Freeing<'hub, P: RuntimePlatform>(&'hub Hub<P>, Harvest<P>);

impl<P: RuntimePlatform> Freeing<'_, P> {
    fn finish(mut self) {
        let Self(hub, Harvest { groups, blocks, entries }) = &mut self;
        // SAFETY: the books have given all these up, as nothing can reach them (R3, R4).
        unsafe {
            // Blocks come first, since they call no hook.
            while let Some(block) = blocks.pop() {
                hub.free_block(Boxed::from_raw(block, hub.platform().clone()).span.start());
            }
            while let Some(leader) = groups.pop() {
                drop(Group::from_leader(leader));
            }
        }
        entries.free(hub);
        mem::forget(self);
    }
}

impl<P: RuntimePlatform> Drop for Freeing<'_, P> {
    fn drop(&mut self) {
        let Self(hub, Harvest { groups, entries, .. }) = self;
        hub.locked(|Books { lifetimes, .. }| {
            // SAFETY: all harvests use the same links.
            unsafe { lifetimes.leftovers.groups.append(groups) };
            lifetimes.leftovers.entries.append(entries);
            lifetimes.end_sweep();
        });
    }
}

impl<P: RuntimePlatform> Books<P> {
    fn is_waiting(&self) -> bool {
        let Lifetimes { stamped, doomed, blocks, leftovers, .. } = &self.lifetimes;
        stamped.first().or(doomed.first()).is_some()
            || blocks.first().is_some()
            || !leftovers.is_empty()
            || self.cached.oldest_stamp().is_some()
    }

    fn harvest(&mut self, hub: &Hub<P>) -> Option<Harvest<P>> {
        if !self.is_waiting() {
            return None;
        }
        let survey = self.presences.survey(&hub.epoch);
        let lifetimes = &mut self.lifetimes;
        lifetimes.doom(hub, &survey);
        if lifetimes.doomed.first().is_some() {
            hub.index.wait_out_lookups();
        }

        let mut harvest = mem::replace(&mut lifetimes.leftovers, Harvest::new());
        self.cached.take_due(&survey, &mut harvest.entries);
        // A look-up borrows the runtime, so any that is still counted once that has gone was leaked.
        let is_closed = lifetimes.closure != Closure::Open;
        let is_unseen = |leader: &Function<P>| matches!(leader.tenure.stage.get(), Stage::Doomed(phase) if hub.index.is_past(phase));
        // SAFETY: each item goes from one queue to another, and is freed only after it has left that.
        unsafe {
            while let Some(leader) = lifetimes.doomed.pop_if(|one| is_closed || is_unseen(one)) {
                for member in leader.as_ref().members() {
                    self.cached.empty_caches(member, &mut harvest.entries);
                    lifetimes.retired_functions -= 1;
                    lifetimes.retired_bytes -= member.blocks().map(Span::len).sum::<usize>();
                }
                harvest.groups.push(leader);
            }
            while let Some(block) = lifetimes.blocks.pop_if(|block| survey.frees(block.stamp)) {
                lifetimes.retired_bytes -= block.as_ref().span.len();
                harvest.blocks.push(block);
            }
        }
        (!harvest.is_empty()).then_some(harvest)
    }
}

impl<P: RuntimePlatform> Hub<P> {
    /// Frees all that can be, including the callees that this lets go of.
    pub(super) fn sweep(&self) {
        while let Some(harvest) = self.locked(|books| {
            let harvest = books.harvest(self);
            if harvest.is_none() {
                books.lifetimes.end_sweep();
            }
            harvest
        }) {
            Freeing(self, harvest).finish();
        }
    }

    /// Retires everything. No guard or look-up is in use, since they borrow the runtime.
    pub(super) fn close(&self) {
        self.locked(|Books { lifetimes, presences, .. }| {
            presences.part_with_all();
            lifetimes.closure = Closure::Sweeping;
            // Newest first, which is the order in which libgcc 12 forgets unwind tables quickly.
            let mut next = lifetimes.living.last();
            // SAFETY: retiring leaves a group among the living.
            while let Some(leader) = next.map(|leader| unsafe { leader.as_ref() }) {
                leader.members().for_each(|member| lifetimes.retire(member));
                // SAFETY: the same.
                next = unsafe { lifetimes.living.before(leader) };
            }
        });
        self.sweep();
    }
}

impl<P: RuntimePlatform> Function<P> {
    /// Takes it out of its entry cell, and lets it be reclaimed. Its own code may call this, and
    /// calling it again does nothing.
    pub fn retire(&self) {
        self.hub.locked(|books| books.lifetimes.retire(self));
    }
}

impl<P: RuntimePlatform> Runtime<P> {
    /// Frees all that is retired and out of reach, and reports the rest. It does not wait.
    ///
    /// Starting a [`builder`](Self::builder) reclaims too, and nothing else does. So a language
    /// knows where a function's references can be released.
    pub fn reclaim(&self) -> Backlog<P::ThreadId> {
        self.hub.sweep();
        self.backlog()
    }

    /// Reports what is retired and not yet reclaimed.
    pub fn backlog(&self) -> Backlog<P::ThreadId> {
        self.hub.locked(|Books { lifetimes, presences, cached, .. }| {
            let survey = presences.survey(&self.hub.epoch);
            let stamps = lifetimes.oldest_stamps().into_iter().chain([cached.oldest_stamp()]);
            Backlog {
                functions: lifetimes.retired_functions,
                bytes: lifetimes.retired_bytes,
                held_up_by: stamps.flatten().find_map(|stamp| survey.holding_up(stamp)),
            }
        })
    }

    /// Frees `block` once the threads that are inside now have left.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::Foreign`] or [`RuntimeError::Memory`]. The block then stays until its heap
    /// goes.
    pub fn retire_block(&self, block: Block<'_, P>) -> Result<(), RuntimeError> {
        let (is_ours, span) = (block.is_of(self.heap()), block.span());
        block.into_addr();
        if !is_ours {
            return Err(RuntimeError::Foreign("block"));
        }
        let retired = RetiredBlock { span, stamp: Stamp::default(), links: Links::new() };
        let mut retired = Boxed::new(self.hub.platform(), retired)?;
        self.hub.locked(|books| {
            retired.stamp = self.hub.epoch.stamp();
            books.lifetimes.retired_bytes += span.len();
            // SAFETY: it is new, and is freed only after it has left the queue.
            unsafe { books.lifetimes.blocks.push(retired.into_raw()) };
        });
        Ok(())
    }
}
