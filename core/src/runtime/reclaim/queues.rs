//! The queues in which retired things wait until they can be freed. The [parent module](super)
//! describes the stages. Everything here runs under the runtime's lock.
//!
//! The lists are intrusive, so retiring allocates nothing and cannot fail. Each queue is in the
//! order of its items' epochs or phases, so only its front has to be tested. A group is represented
//! by its leader.

use core::mem;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use intrusive_collections::{LinkedList, LinkedListLink, UnsafeRef, intrusive_adapter};

use super::{Epoch, GlobalEpoch, Snapshot};
use crate::collections::Boxed;
use crate::platform::{RuntimePlatform, Span};
use crate::runtime::cache::{CacheEntries, EntryList};
use crate::runtime::function::{DEAD, Record};
use crate::runtime::inner::RuntimeInner;

intrusive_adapter!(pub(super) LiveAdapter<P> = UnsafeRef<Record<P>>:
    Record<P> { lifecycle.live_link => LinkedListLink } where P: RuntimePlatform);
intrusive_adapter!(pub(super) QueueAdapter<P> = UnsafeRef<Record<P>>:
    Record<P> { lifecycle.queue_link => LinkedListLink } where P: RuntimePlatform);
intrusive_adapter!(pub(super) BlockAdapter = UnsafeRef<RetiredBlock>:
    RetiredBlock { link => LinkedListLink });

/// Which queue a group is in.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    /// In no queue, because it has a hold or a visitor.
    Held,
    AwaitingGuards,
    AwaitingLookups,
}

pub(crate) struct Queues<P: RuntimePlatform> {
    /// The *live* groups, in the order of publication: those that a thread may be running, retired
    /// or not. That is every group that is held or awaiting guards.
    pub(super) live: LinkedList<LiveAdapter<P>>,
    awaiting_guards: LinkedList<QueueAdapter<P>>,
    awaiting_lookups: LinkedList<QueueAdapter<P>>,
    blocks: LinkedList<BlockAdapter>,
    /// What a collection had not yet freed when a hook panicked.
    leftovers: Garbage<P>,
    pub(super) retired_functions: usize,
    pub(super) retired_bytes: usize,
    shutdown: Shutdown,
}

/// Who collects after the `Runtime` has been dropped. No one can call `reclaim` then, so whoever
/// drops a group's last hold collects. Only one collection runs at a time, or freeing a long chain
/// of callers would recurse once for each.
#[derive(Clone, Copy, PartialEq)]
enum Shutdown {
    /// The `Runtime` still exists.
    NotStarted,
    Collecting,
    Idle,
}

pub(super) struct RetiredBlock {
    pub(super) span: Span,
    epoch: Epoch,
    link: LinkedListLink,
}

impl RetiredBlock {
    pub(super) fn new(span: Span) -> Self {
        Self { span, epoch: Epoch::default(), link: LinkedListLink::new() }
    }
}

/// What nothing can reach any more. It owns its items, which are freed outside the lock.
pub(super) struct Garbage<P: RuntimePlatform> {
    pub(super) groups: LinkedList<QueueAdapter<P>>,
    pub(super) blocks: LinkedList<BlockAdapter>,
    pub(super) cache_entries: EntryList,
}

impl<P: RuntimePlatform> Garbage<P> {
    fn new() -> Self {
        let (groups, blocks, cache_entries) = Default::default();
        Self { groups, blocks, cache_entries }
    }

    fn is_empty(&self) -> bool {
        self.groups.is_empty() && self.blocks.is_empty() && self.cache_entries.is_empty()
    }
}

impl<P: RuntimePlatform> Queues<P> {
    pub(crate) fn new() -> Self {
        Self {
            live: LinkedList::default(),
            awaiting_guards: LinkedList::default(),
            awaiting_lookups: LinkedList::default(),
            blocks: LinkedList::default(),
            leftovers: Garbage::new(),
            retired_functions: 0,
            retired_bytes: 0,
            shutdown: Shutdown::NotStarted,
        }
    }

    /// # Safety
    ///
    /// The group of `leader` is new, and the caller gives up its ownership of it.
    pub(crate) unsafe fn add_group(&mut self, leader: &Record<P>) {
        // SAFETY: a group is freed only after it has left the lists.
        self.live.push_back(unsafe { UnsafeRef::from_raw(leader.leader_ptr().as_ptr()) });
    }

    /// Retires a function of this runtime, unless that has been done.
    pub(crate) fn retire(&mut self, function: &Record<P>) {
        if function.head.is_retired.swap(true, Relaxed) {
            return;
        }
        function.entry_cell.iter().for_each(|cell| cell.uninstall(function));
        self.retired_functions += function.functions().len();
        self.retired_bytes += function.heap_bytes();
        // SAFETY: publishing counted one hold for the function, which lasts until it is retired.
        unsafe { self.release_holds(function.leader(), 1) };
    }

    pub(super) fn retire_block(&mut self, mut block: Boxed<RetiredBlock, P>, global: &GlobalEpoch) {
        block.epoch = global.advance();
        self.retired_bytes += block.span.len();
        self.blocks.push_back(block.into_unsafe_ref());
    }

    /// # Safety
    ///
    /// The caller gives up `count` holds on the group of `leader`, which is of this runtime.
    pub(crate) unsafe fn release_holds(&mut self, leader: &Record<P>, count: usize) {
        if leader.lifecycle.holds.fetch_sub(count, AcqRel) == count {
            // SAFETY: it had a hold, so it is live.
            unsafe { self.await_guards(leader) };
        }
    }

    /// # Safety
    ///
    /// The caller is counted among the visitors of `leader`, which is of this runtime.
    pub(super) unsafe fn end_visit(&mut self, leader: &Record<P>) {
        let lifecycle = &leader.lifecycle;
        lifecycle.visitors.update(|visitors| visitors - 1);
        // If its epoch expired during the visit, it was taken out of the queue and must wait again.
        if lifecycle.stage.get() == Stage::Held && lifecycle.holds.load(Acquire) == 0 {
            // SAFETY: it had a visitor, so it is live.
            unsafe { self.await_guards(leader) };
        }
    }

    /// Puts a group at the back of the queue for guards, with the current epoch.
    ///
    /// # Safety
    ///
    /// The group of `leader` is in `self.live`.
    unsafe fn await_guards(&mut self, leader: &Record<P>) {
        let (lifecycle, pointer) = (&leader.lifecycle, leader.leader_ptr().as_ptr());
        // It is queued already if it gained a hold while it waited, and has now lost that. A thread
        // may have reached it through that hold after the old epoch, so it must wait again.
        if lifecycle.stage.replace(Stage::AwaitingGuards) == Stage::AwaitingGuards {
            // SAFETY: its stage says that it is in this queue.
            unsafe { self.awaiting_guards.cursor_mut_from_ptr(pointer) }.remove();
        }
        lifecycle.epoch.set(leader.runtime.epoch.advance());
        // SAFETY: a group is freed only after it has left the lists.
        self.awaiting_guards.push_back(unsafe { UnsafeRef::from_raw(pointer) });
    }

    /// The epochs of the first group and the first block that wait for guards.
    pub(super) fn oldest_epochs(&self) -> [Option<Epoch>; 2] {
        let group = self.awaiting_guards.front().get().map(|leader| leader.lifecycle.epoch.get());
        [group, self.blocks.front().get().map(|block| block.epoch)]
    }

    pub(super) fn is_empty(&self) -> bool {
        self.awaiting_guards.is_empty()
            && self.awaiting_lookups.is_empty()
            && self.blocks.is_empty()
            && self.leftovers.is_empty()
    }

    /// Moves everything to the last stage that it can reach now, and returns the garbage, if any.
    pub(super) fn take_garbage(
        &mut self,
        runtime: &RuntimeInner<P>,
        snapshot: &Snapshot<P>,
        cache_entries: &mut CacheEntries<P>,
    ) -> Option<Garbage<P>> {
        self.move_expired_groups(runtime, snapshot);
        if !self.awaiting_lookups.is_empty() {
            runtime.readers.try_advance(runtime.platform());
        }

        let mut garbage = mem::replace(&mut self.leftovers, Garbage::new());
        cache_entries.take_expired(snapshot, &mut garbage.cache_entries);
        // A look-up borrows the `Runtime`. One that is still registered at shutdown was leaked.
        let ignores_lookups = self.shutdown != Shutdown::NotStarted;
        while let Some(leader) = self.awaiting_lookups.front().get()
            && (ignores_lookups || runtime.readers.have_ended(leader.lifecycle.phase.get()))
        {
            for member in leader.members() {
                // SAFETY: nothing can reach the member, which is of this runtime.
                unsafe { cache_entries.clear_ways(member.head.ways(), &mut garbage.cache_entries) };
                self.retired_functions -= member.functions().len();
                self.retired_bytes -= member.heap_bytes();
            }
            garbage.groups.push_back(self.awaiting_lookups.pop_front()?);
        }
        while let Some(block) = self.blocks.front().get()
            && snapshot.has_expired(block.epoch)
        {
            self.retired_bytes -= block.span.len();
            garbage.blocks.push_back(self.blocks.pop_front()?);
        }
        (!garbage.is_empty()).then_some(garbage)
    }

    /// Moves the groups whose epoch has expired from `awaiting_guards` to `awaiting_lookups`.
    fn move_expired_groups(&mut self, runtime: &RuntimeInner<P>, snapshot: &Snapshot<P>) {
        while let Some(oldest) = self.awaiting_guards.front().get()
            && snapshot.has_expired(oldest.lifecycle.epoch.get())
            && let Some(leader) = self.awaiting_guards.pop_front()
        {
            let lifecycle = &leader.lifecycle;
            if lifecycle.visitors.get() > 0
                || lifecycle.holds.compare_exchange(0, DEAD, Acquire, Relaxed).is_err()
            {
                // The end of the visit, or of the last hold, will queue it again.
                lifecycle.stage.set(Stage::Held);
                continue;
            }
            for member in leader.members() {
                runtime.index.remove(member.code);
                member.dependencies().for_each(|dependency| dependency.unlink());
            }
            lifecycle.stage.set(Stage::AwaitingLookups);
            lifecycle.phase.set(runtime.readers.phase());
            // SAFETY: a group that awaits guards is live.
            unsafe { self.live.cursor_mut_from_ptr(&*leader) }.remove();
            self.awaiting_lookups.push_back(leader);
        }
    }

    /// Keeps what is left of `garbage` for the next collection, after a hook has panicked.
    pub(super) fn put_back(&mut self, garbage: &mut Garbage<P>) {
        self.leftovers.groups.cursor_mut().splice_before(garbage.groups.take());
        self.leftovers.cache_entries.cursor_mut().splice_before(garbage.cache_entries.take());
        self.end_collection();
    }

    /// Retires every function, as the `Runtime` is dropped. The caller must then collect.
    pub(super) fn shut_down(&mut self) {
        self.shutdown = Shutdown::Collecting;
        // Newest first, since libgcc 12 deregisters unwind tables quickly only in that order.
        let mut next = self.live.back().clone_pointer();
        while let Some(leader) = next {
            leader.members().for_each(|member| self.retire(member));
            // SAFETY: retiring leaves a group live.
            next = unsafe { self.live.cursor_from_ptr(&*leader) }.peek_prev().clone_pointer();
        }
    }

    /// Whether the caller, who has dropped a last hold, must collect. See [`Shutdown`].
    pub(crate) fn claim_collection(&mut self) -> bool {
        let is_idle = self.shutdown == Shutdown::Idle;
        if is_idle {
            self.shutdown = Shutdown::Collecting;
        }
        is_idle
    }

    pub(super) fn end_collection(&mut self) {
        if self.shutdown == Shutdown::Collecting {
            self.shutdown = Shutdown::Idle;
        }
    }
}
