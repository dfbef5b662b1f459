//! Knowing when every thread that was inside has left (R3).
//!
//! A thread announces the epoch as it enters, fences, and only then reads what leads to code. A
//! reclaimer unlinks, advances the epoch, fences, and only then reads the announcements. So either
//! the thread is seen, or it cannot see what was unlinked.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::compiler_fence;

use crate::collections::{List, Shared};
use crate::platform::{PlatformError, RuntimePlatform};
use crate::sync::{AtomicUsize, fence};

/// Epochs are odd, so that none is mistaken for this.
const OUTSIDE: usize = 0;
const STEP: usize = 2;
/// How far the epoch may run ahead of a thread that is inside: half a lap.
const LEAD: usize = usize::MAX / 2 + 1;

/// The epoch that something was unlinked in. Stamps wrap, so they are compared by their age.
#[derive(Clone, Copy, Default)]
pub(super) struct Stamp(usize);

/// It has a cache line to itself, since every thread that enters reads it.
#[repr(align(64))]
pub(super) struct Epoch {
    now: AtomicUsize,
    /// Where it stops until the next survey, so that it never laps a thread.
    limit: AtomicUsize,
}

impl Epoch {
    pub(super) fn new() -> Self {
        // The wrap comes early, so that every test meets it.
        let now = usize::MAX - 2 * STEP;
        Self { now: AtomicUsize::new(now), limit: AtomicUsize::new(now.wrapping_add(LEAD)) }
    }

    /// Ends the epoch, if it may. The caller holds the lock, and has unlinked what it stamps.
    pub(super) fn stamp(&self) -> Stamp {
        let now = self.now.load(Relaxed);
        if now != self.limit.load(Relaxed) {
            self.now.store(now.wrapping_add(STEP), Release);
        }
        Stamp(now)
    }
}

/// What a runtime and one of its threads both keep.
#[repr(align(64))]
pub(super) struct Presence<P: RuntimePlatform> {
    announced: AtomicUsize,
    /// The address of the hub, or zero once either side has gone.
    hub: AtomicUsize,
    thread: P::ThreadId,
}

impl<P: RuntimePlatform> Presence<P> {
    pub(super) fn new(hub: usize, thread: P::ThreadId) -> Self {
        Self { announced: AtomicUsize::new(OUTSIDE), hub: AtomicUsize::new(hub), thread }
    }

    #[inline]
    pub(super) fn enter(&self, epoch: &Epoch) {
        let now = epoch.now.load(Acquire);
        if cfg!(all(target_arch = "x86_64", not(any(loom, miri)))) {
            // Here an exchange is a full fence, and half the price of a store with one.
            self.announced.swap(now, SeqCst);
            compiler_fence(SeqCst);
        } else {
            // A release, since a reclaimer may see only this of the thread's having left before.
            self.announced.store(now, Release);
            fence(SeqCst);
        }
    }

    #[inline]
    pub(super) fn leave(&self) {
        self.announced.store(OUTSIDE, Release);
    }

    /// Only the thread itself may ask.
    #[inline]
    pub(super) fn is_inside(&self) -> bool {
        self.announced.load(Relaxed) != OUTSIDE
    }

    #[inline]
    pub(super) fn is_with(&self, hub: usize) -> bool {
        self.hub.load(Relaxed) == hub
    }

    pub(super) fn has_parted(&self) -> bool {
        self.hub.load(Acquire) == 0
    }

    pub(super) fn part(&self) {
        self.hub.store(0, Release);
    }
}

/// The threads that may enter a runtime.
pub(super) struct Presences<P: RuntimePlatform>(List<Shared<Presence<P>, P>, P>);

impl<P: RuntimePlatform> Presences<P> {
    pub(super) fn new(platform: &P) -> Self {
        Self(List::new(platform))
    }

    pub(super) fn add(&mut self, presence: Shared<Presence<P>, P>) -> Result<(), PlatformError> {
        if self.0.len().is_power_of_two() {
            self.prune();
        }
        self.0.push(presence)
    }

    pub(super) fn part_with_all(&mut self) {
        self.0.iter().for_each(|presence| presence.part());
        self.0.truncate(0);
    }

    /// Finds the thread that has been inside longest.
    pub(super) fn survey(&mut self, epoch: &Epoch) -> Survey<P> {
        self.prune();
        fence(SeqCst);
        let now = epoch.now.load(Relaxed);
        let inside = self.0.iter().filter_map(|presence| {
            let announced = presence.announced.load(Acquire);
            (announced != OUTSIDE).then_some((now.wrapping_sub(announced), presence.thread))
        });
        let oldest = inside.max_by_key(|(age, _)| *age);
        let room = LEAD.saturating_sub(oldest.map_or(0, |(age, _)| age));
        epoch.limit.store(now.wrapping_add(room), Relaxed);
        Survey { now, oldest }
    }

    fn prune(&mut self) {
        let platform = self.0.platform().clone();
        self.0.retain(|one| !one.has_parted() && !platform.was_left_behind(one.thread));
    }
}

/// Who was inside at one moment. It speaks only for stamps from before that.
pub(super) struct Survey<P: RuntimePlatform> {
    now: usize,
    oldest: Option<(usize, P::ThreadId)>,
}

impl<P: RuntimePlatform> Survey<P> {
    /// A thread that may still reach what has this stamp.
    pub(super) fn holding_up(&self, stamp: Stamp) -> Option<P::ThreadId> {
        let (age, thread) = self.oldest?;
        (age >= self.now.wrapping_sub(stamp.0)).then_some(thread)
    }

    pub(super) fn frees(&self, stamp: Stamp) -> bool {
        self.holding_up(stamp).is_none()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::platform::fake::Fake;

    #[test]
    fn a_thread_that_stays_inside_is_never_lapped() {
        let (fake, epoch) = (Fake::with_page_size(4096), Epoch::new());
        let presence = Shared::new(&fake, Presence::new(1, fake.current_thread())).unwrap();
        let mut presences = Presences::new(&fake);
        presences.add(presence.clone()).unwrap();
        presence.enter(&epoch);
        // Nearly a lap, which a 32-bit host can run.
        epoch.now.fetch_sub(4 * STEP, Relaxed);
        presences.survey(&epoch);
        for _ in 0..8 {
            let stamp = epoch.stamp();
            assert!(!presences.survey(&epoch).frees(stamp));
        }

        presence.leave();
        presences.survey(&epoch);
        let stamp = epoch.stamp();
        presence.enter(&epoch);
        assert!(presences.survey(&epoch).frees(stamp));
    }
}
