//! Functions that are published together and freed together. Most groups have one member.

use core::cell::Cell;
use core::iter;
use core::mem;
use core::ptr::NonNull;

use super::cached::Way;
use super::epoch::Stamp;
use crate::collections::{Boxed, Links};
use crate::platform::RuntimePlatform;
use crate::sync::AtomicUsize;

/// The count of a group that can gain no hold (R4).
pub(super) const DOOMED: usize = usize::MAX;

/// All that the hub needs of a [`Function`](super::Function), which has a share of the hub and so
/// lies above it. Nothing else implements this.
pub(super) trait Member: Sized + 'static {
    type Platform: RuntimePlatform;

    fn platform(&self) -> &Self::Platform;

    fn tenure(&self) -> &Tenure<Self>;

    fn tenure_mut(&mut self) -> &mut Tenure<Self>;

    /// How many are visiting the group that it leads.
    fn visitors(&self) -> &Cell<u16>;

    /// How much it has of the heap.
    fn bytes(&self) -> usize;

    /// The ways of its inline caches.
    fn ways(&self) -> impl Iterator<Item = &Way>;

    /// Marks it as retired and takes it out of its entry cell, or gives false if that was done. The
    /// caller holds the lock.
    fn withdraw(&self) -> bool;

    /// Takes it out of the index and its assumptions. The caller holds the lock.
    fn unlist(&self);

    /// The pointer through which its group is freed.
    fn leader_ptr(&self) -> NonNull<Self> {
        self.tenure().leader
    }

    fn leader(&self) -> &Self {
        // SAFETY: whoever asks has a function that is in a group, whose members are freed together.
        unsafe { self.leader_ptr().as_ref() }
    }

    /// The members of its group, in the order in which they were added.
    fn members(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self.leader()), |one| {
            // SAFETY: the same.
            Some(unsafe { one.tenure().next_member?.as_ref() })
        })
    }
}

/// The part of a function's record that concerns its lifetime.
pub(super) struct Tenure<F> {
    leader: NonNull<F>,
    next_member: Option<NonNull<F>>,
    /// The next function that the same invalidation has to tell the language of.
    pub(super) next_invalidated: Cell<Option<NonNull<F>>>,
    // The rest counts only in a leader.
    pub(super) holds: AtomicUsize,
    pub(super) among_living: Links<F>,
    pub(super) among_waiting: Links<F>,
    pub(super) stage: Cell<Stage>,
}

#[derive(Clone, Copy)]
pub(super) enum Stage {
    Held,
    /// Waiting for the threads that were inside.
    Stamped(Stamp),
    /// Waiting for the look-ups that began before this phase.
    Doomed(usize),
}

impl<F> Tenure<F> {
    pub(super) fn new() -> Self {
        Self {
            leader: NonNull::dangling(),
            next_member: None,
            next_invalidated: Cell::new(None),
            holds: AtomicUsize::new(0),
            among_living: Links::new(),
            among_waiting: Links::new(),
            stage: Cell::new(Stage::Held),
        }
    }
}

/// The owner of a group that nothing else can reach: before it is published, or after it is doomed.
pub(super) struct Group<F: Member> {
    leader: Option<NonNull<F>>,
    last: Option<NonNull<F>>,
}

impl<F: Member> Group<F> {
    pub(super) fn new() -> Self {
        Self { leader: None, last: None }
    }

    /// # Safety
    ///
    /// `leader` is a [`leader_ptr`](Member::leader_ptr), and nothing else can reach its group.
    pub(super) unsafe fn from_leader(leader: NonNull<F>) -> Self {
        Self { leader: Some(leader), last: None }
    }

    pub(super) fn leader(&self) -> Option<&F> {
        // SAFETY: the group owns it.
        self.leader.map(|leader| unsafe { leader.as_ref() })
    }

    pub(super) fn add(&mut self, function: Boxed<F, F::Platform>) {
        let function = function.into_raw();
        // SAFETY: the group owns both, and is borrowed exclusively.
        unsafe {
            (*function.as_ptr()).tenure_mut().leader = *self.leader.get_or_insert(function);
            if let Some(last) = self.last.replace(function) {
                (*last.as_ptr()).tenure_mut().next_member = Some(function);
            }
        }
    }

    /// Leaves the members to the books.
    pub(super) fn hand_over(self) {
        mem::forget(self);
    }
}

impl<F: Member> Drop for Group<F> {
    fn drop(&mut self) {
        while let Some(member) = self.leader {
            // SAFETY: the group owns what `add` unboxed.
            let member = unsafe { Boxed::from_raw(member, member.as_ref().platform().clone()) };
            self.leader = member.tenure().next_member;
        }
    }
}
