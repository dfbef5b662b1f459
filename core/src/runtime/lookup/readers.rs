//! Knowing when the look-ups that may have found a function have ended.
//!
//! This is the grace period of sleepable RCU (SRCU). There is a counter, the *phase*, and each
//! look-up registers under the phase's parity. The phase advances only when no look-up is
//! registered under the parity that it is about to take. So after two advances every earlier
//! look-up has ended, and new look-ups never delay the old parity. Guards and epochs cannot serve
//! instead, because a look-up may run in a signal handler, on a thread that has not registered with
//! the runtime and cannot do so there.
//!
//! A look-up registers, fences, and then reads the index. The writer removes from the index,
//! fences, and then reads the registrations. So either the look-up is seen, or it cannot find the
//! function.
//!
//! SRCU counts its readers. Here each takes a slot instead, and writes there which thread it is on,
//! because the child of a `fork` must wait for the look-ups of the thread that forked, and must not
//! wait for those of the threads that it lacks. Only when every slot is taken is a look-up counted.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crossbeam_utils::CachePadded;

use crate::platform::RuntimePlatform;
use crate::sync::{AtomicU32, AtomicUsize, fence, fence_after_rmw};

/// Without an operating system there is no `fork`, and little memory.
const SLOTS: usize = if cfg!(any(loom, target_os = "none")) { 1 } else { 64 };

// The state of a slot is `FREE`, or else `TAKEN` with a parity and the platform's fork generation.
const FREE: usize = 0;
const TAKEN: usize = 0b10;
const PARITY: usize = 0b01;
const GENERATION_SHIFT: u32 = 2;

pub(crate) struct Readers {
    /// It changes under the runtime's lock.
    phase: CachePadded<AtomicU32>,
    slots: [CachePadded<Slot>; SLOTS],
    /// By parity, the look-ups that found no free slot.
    overflow: [AtomicUsize; 2],
}

#[derive(Default)]
pub(super) struct Slot {
    state: AtomicUsize,
    /// The token of the thread that has the slot. It is zero just after the slot is taken, and just
    /// before it is freed.
    thread: AtomicUsize,
}

impl Slot {
    #[inline]
    fn try_take(&self, state: usize, thread: usize) -> bool {
        let is_ours = self.state.compare_exchange(FREE, state, SeqCst, Relaxed).is_ok();
        if is_ours {
            self.thread.store(thread, Release);
        }
        is_ours
    }

    #[inline]
    fn free(&self) {
        self.thread.store(0, Release);
        self.state.store(FREE, Release);
    }

    /// Whether the look-up that took the slot with `state` is on a thread that a fork left behind.
    /// Such a slot stays taken, and is ignored.
    ///
    /// If the thread that forked has ended that look-up since `state` was read, the token is zero
    /// or another thread's. The answer is then true, which is harmless.
    fn was_left_behind(&self, state: usize, platform: &impl RuntimePlatform) -> bool {
        let generation = state >> GENERATION_SHIFT;
        generation != platform.generation() as usize
            && platform.token_was_left_behind(self.thread.load(Acquire), generation as u32)
    }
}

impl Readers {
    pub(crate) fn new(platform: &impl RuntimePlatform) -> Self {
        // The first call is not safe in a signal handler, so it is made here.
        platform.generation();
        let (phase, overflow) = Default::default();
        Self { phase, slots: core::array::from_fn(|_| CachePadded::default()), overflow }
    }

    /// Registers a look-up.
    #[inline]
    pub(super) fn register(&self, platform: &impl RuntimePlatform) -> Reader<'_> {
        let generation = (platform.generation() as usize) << GENERATION_SHIFT;
        let (state, thread) =
            (generation | TAKEN | self.phase() as usize & PARITY, platform.thread_token());
        // Each thread starts at a slot that its token hashes to, so that threads seldom share a
        // line.
        let first = ((thread as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58) as usize % SLOTS;
        let reader = match &*self.slots[first] {
            slot if slot.try_take(state, thread) => Reader::InSlot(slot),
            _ => self.register_elsewhere(first, state, thread),
        };
        fence_after_rmw();
        reader
    }

    #[cold]
    fn register_elsewhere(&self, first: usize, state: usize, thread: usize) -> Reader<'_> {
        let others = (1..SLOTS).map(|step| &*self.slots[(first + step) % SLOTS]);
        let mut free = others.filter(|slot| slot.state.load(Relaxed) == FREE);
        if let Some(slot) = free.find(|slot| slot.try_take(state, thread)) {
            return Reader::InSlot(slot);
        }
        let count = &self.overflow[state & PARITY];
        // The reader is made before the check, so that a panic takes it off the count again.
        let (before, reader) = (count.fetch_add(1, SeqCst), Reader::Counted(count));
        assert!(before <= usize::MAX / 2, "too many look-ups were leaked");
        reader
    }

    #[inline]
    pub(crate) fn phase(&self) -> u32 {
        self.phase.load(Relaxed)
    }

    /// Whether every look-up that began in `phase` or before has ended.
    pub(crate) fn have_ended(&self, phase: u32) -> bool {
        self.phase().wrapping_sub(phase) >= 2
    }

    /// Advances the phase up to twice, as the look-ups allow. The caller holds the lock.
    pub(crate) fn try_advance(&self, platform: &impl RuntimePlatform) {
        fence(SeqCst);
        let mut is_busy = self.overflow.each_ref().map(|count| count.load(Acquire) > 0);
        for slot in &self.slots {
            let state = slot.state.load(Acquire);
            is_busy[state & PARITY] |= state != FREE && !slot.was_left_behind(state, platform);
        }
        for _ in 0..2 {
            let next = self.phase().wrapping_add(1);
            if !is_busy[next as usize & PARITY] {
                self.phase.store(next, Relaxed);
            }
        }
    }
}

/// The registration of one look-up.
pub(super) enum Reader<'readers> {
    InSlot(&'readers Slot),
    Counted(&'readers AtomicUsize),
}

impl Drop for Reader<'_> {
    #[inline]
    fn drop(&mut self) {
        match self {
            Self::InSlot(slot) => slot.free(),
            Self::Counted(count) => _ = count.fetch_sub(1, Release),
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::vec::Vec;

    use super::*;
    use crate::platform::fake::Fake;

    #[test]
    fn a_look_up_that_finds_no_slot_is_waited_for_and_cannot_wrap_its_count() {
        let fake = Fake::with_page_size(4096);
        let readers = Readers::new(&fake);
        let in_slots: Vec<_> = (0..SLOTS).map(|_| readers.register(&fake)).collect();
        readers.overflow[0].store(usize::MAX / 2 + 1, Relaxed);
        assert!(catch_unwind(AssertUnwindSafe(|| readers.register(&fake))).is_err());
        assert_eq!(readers.overflow[0].swap(0, Relaxed), usize::MAX / 2 + 1);

        let counted = readers.register(&fake);
        drop(in_slots);
        readers.try_advance(&fake);
        assert!(!readers.have_ended(0));
        drop(counted);
        readers.try_advance(&fake);
        assert!(readers.have_ended(0));
    }
}
