//! Epoch-based reclamation: knowing when every thread that could have seen something is done with
//! it.
//!
//! A thread *pins* itself by copying the global epoch into its [`Participant`] and fencing, and
//! only then reads pointers to code. A writer *unlinks* something, so that no thread which enters
//! later can reach it, and notes the epoch. Later the writer fences, and only then reads the
//! participants. Because both sides fence, either the writer sees that the thread is pinned, or the
//! thread cannot see what was unlinked. Epochs are used, rather than hazard pointers, because
//! compiled code then does nothing at all when one function calls another.
//!
//! The textbook scheme has three epochs, advances when every pinned thread has caught up, and keeps
//! garbage per thread. Here the epoch advances at every unlinking, under the runtime's lock, and
//! the garbage is in shared queues. That suits a JIT, which unlinks seldom and wants large blocks
//! of code back promptly: an item waits only for the threads that were pinned before it was
//! unlinked, and the runtime can name the thread that it waits for.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crossbeam_utils::CachePadded;

use crate::collections::{List, Shared};
use crate::platform::{PlatformError, RuntimePlatform};
use crate::sync::{AtomicUsize, RMW_IS_A_FENCE, fence, fence_after_rmw};

/// Epochs are odd, so that none is mistaken for this.
const UNPINNED: usize = 0;
const STEP: usize = 2;
/// How far the global epoch may get ahead of a pinned thread's. Any further, and it could wrap and
/// make that thread look newly pinned.
const MAX_LEAD: usize = usize::MAX / 2 + 1;

/// The epoch in which something was unlinked. Epochs wrap, so they are compared by their age.
#[derive(Clone, Copy, Default)]
pub(crate) struct Epoch(usize);

pub(crate) struct GlobalEpoch {
    /// Padded, since every thread reads it to pin itself.
    now: CachePadded<AtomicUsize>,
    /// `now` stops here. Each snapshot sets this to [`MAX_LEAD`] past the oldest pinned epoch.
    limit: AtomicUsize,
}

impl GlobalEpoch {
    pub(crate) fn new() -> Self {
        // Start just before the wrap, so that every test goes through it.
        let now = usize::MAX - 2 * STEP;
        let limit = AtomicUsize::new(now.wrapping_add(MAX_LEAD));
        Self { now: AtomicUsize::new(now).into(), limit }
    }

    /// Returns the epoch, and starts the next unless it is at its limit. The caller holds the lock,
    /// and has just unlinked something.
    pub(crate) fn advance(&self) -> Epoch {
        let now = self.now.load(Relaxed);
        if now != self.limit.load(Relaxed) {
            self.now.store(now.wrapping_add(STEP), Release);
        }
        Epoch(now)
    }
}

/// One thread's record in one runtime, which both of them own. It has a cache line to itself.
#[repr(align(64))]
pub(super) struct Participant<P: RuntimePlatform> {
    /// The epoch in which the thread pinned itself, or [`UNPINNED`].
    epoch: AtomicUsize,
    /// The address of the runtime's state, or zero once the runtime or the thread has gone.
    runtime: AtomicUsize,
    thread: P::ThreadId,
}

impl<P: RuntimePlatform> Participant<P> {
    pub(super) fn new(runtime: usize, thread: P::ThreadId) -> Self {
        Self { epoch: AtomicUsize::new(UNPINNED), runtime: AtomicUsize::new(runtime), thread }
    }

    #[inline]
    pub(super) fn pin(&self, global: &GlobalEpoch) {
        let now = global.now.load(Acquire);
        if RMW_IS_A_FENCE {
            // This takes half as long as a store and a fence.
            self.epoch.swap(now, SeqCst);
        } else {
            // A snapshot may read this store and not the unpinning before it. Release ordering
            // makes what the thread did under its previous guard visible even then.
            self.epoch.store(now, Release);
        }
        fence_after_rmw();
    }

    #[inline]
    pub(super) fn unpin(&self) {
        self.epoch.store(UNPINNED, Release);
    }

    /// Only the thread itself may ask.
    #[inline]
    pub(super) fn is_pinned(&self) -> bool {
        self.epoch.load(Relaxed) != UNPINNED
    }

    #[inline]
    pub(super) fn belongs_to(&self, runtime: usize) -> bool {
        self.runtime.load(Relaxed) == runtime
    }

    pub(super) fn is_unregistered(&self) -> bool {
        self.runtime.load(Acquire) == 0
    }

    pub(super) fn unregister(&self) {
        self.runtime.store(0, Release);
    }
}

/// The threads that may enter a runtime.
pub(crate) struct Participants<P: RuntimePlatform>(List<Shared<Participant<P>, P>, P>);

impl<P: RuntimePlatform> Participants<P> {
    pub(crate) fn new(platform: &P) -> Self {
        Self(List::new(platform))
    }

    pub(super) fn add(&mut self, new: Shared<Participant<P>, P>) -> Result<(), PlatformError> {
        if self.0.len().is_power_of_two() {
            self.prune();
        }
        self.0.push(new)
    }

    pub(super) fn unregister_all(&mut self) {
        self.0.iter().for_each(|participant| participant.unregister());
        self.0.truncate(0);
    }

    /// Finds the thread that has been pinned longest, and moves the global epoch's limit to match.
    pub(super) fn snapshot(&mut self, global: &GlobalEpoch) -> Snapshot<P> {
        self.prune();
        fence(SeqCst);
        let now = global.now.load(Relaxed);
        let pinned = self.0.iter().filter_map(|participant| {
            let epoch = participant.epoch.load(Acquire);
            (epoch != UNPINNED).then_some((now.wrapping_sub(epoch), participant.thread))
        });
        let oldest = pinned.max_by_key(|(age, _)| *age);
        let room = MAX_LEAD.saturating_sub(oldest.map_or(0, |(age, _)| age));
        global.limit.store(now.wrapping_add(room), Relaxed);
        Snapshot { now, oldest }
    }

    /// Forgets the threads that have ended. In the child of a fork, that is all but the one that
    /// forked.
    fn prune(&mut self) {
        let platform = self.0.platform().clone();
        self.0.retain(|one| !one.is_unregistered() && !platform.was_left_behind(one.thread));
    }
}

/// Which threads were pinned at one moment. It is valid only for what was unlinked before then.
pub(crate) struct Snapshot<P: RuntimePlatform> {
    now: usize,
    /// The age of the oldest pinned epoch, and its thread.
    oldest: Option<(usize, P::ThreadId)>,
}

impl<P: RuntimePlatform> Snapshot<P> {
    /// A thread that pinned itself in `epoch` or before, and so may reach what was unlinked in it.
    pub(super) fn blocking_thread(&self, epoch: Epoch) -> Option<P::ThreadId> {
        let (age, thread) = self.oldest?;
        (age >= self.now.wrapping_sub(epoch.0)).then_some(thread)
    }

    /// Whether no thread can still reach what was unlinked in `epoch`.
    pub(crate) fn has_expired(&self, epoch: Epoch) -> bool {
        self.blocking_thread(epoch).is_none()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::platform::fake::Fake;

    #[test]
    fn the_epoch_never_wraps_past_a_thread_that_stays_pinned() {
        let (fake, global) = (Fake::with_page_size(4096), GlobalEpoch::new());
        let participant = Shared::new(&fake, Participant::new(1, fake.current_thread())).unwrap();
        let mut participants = Participants::new(&fake);
        participants.add(participant.clone()).unwrap();
        participant.pin(&global);
        // As if it had advanced almost all the way round, which it can on a 32-bit host.
        global.now.fetch_sub(4 * STEP, Relaxed);
        participants.snapshot(&global);
        for _ in 0..8 {
            let epoch = global.advance();
            assert!(!participants.snapshot(&global).has_expired(epoch));
        }

        participant.unpin();
        participants.snapshot(&global);
        let epoch = global.advance();
        participant.pin(&global);
        assert!(participants.snapshot(&global).has_expired(epoch));
    }
}
