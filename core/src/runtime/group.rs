//! Functions that are published together and freed together. Most groups have one member.

use core::cell::Cell;
use core::iter;
use core::mem;
use core::ptr::NonNull;

use super::Function;
use super::epoch::Stamp;
use crate::collections::{Boxed, Links};
use crate::platform::RuntimePlatform;
use crate::sync::AtomicUsize;

/// The part of a function's record that concerns its lifetime.
pub(super) struct Tenure<P: RuntimePlatform> {
    leader: NonNull<Function<P>>,
    next_member: Option<NonNull<Function<P>>>,
    /// The next function that the same invalidation has to tell the language of.
    pub(super) next_invalidated: Cell<Option<NonNull<Function<P>>>>,
    // The rest counts only in a leader.
    pub(super) holds: AtomicUsize,
    pub(super) among_living: Links<Function<P>>,
    pub(super) among_waiting: Links<Function<P>>,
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

impl<P: RuntimePlatform> Tenure<P> {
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

impl<P: RuntimePlatform> Function<P> {
    /// The pointer through which its group is freed.
    pub(super) fn leader_ptr(&self) -> NonNull<Self> {
        self.tenure.leader
    }

    pub(super) fn leader(&self) -> &Self {
        // SAFETY: whoever asks has a function that is in a group, whose members are freed together.
        unsafe { self.tenure.leader.as_ref() }
    }

    /// The members of its group, in the order in which they were added.
    pub(super) fn members(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self.leader()), |one| {
            // SAFETY: the same.
            Some(unsafe { one.tenure.next_member?.as_ref() })
        })
    }
}

/// The owner of a group that nothing else can reach: before it is published, or after it is doomed.
pub(super) struct Group<P: RuntimePlatform> {
    leader: Option<NonNull<Function<P>>>,
    last: Option<NonNull<Function<P>>>,
}

impl<P: RuntimePlatform> Group<P> {
    pub(super) fn new() -> Self {
        Self { leader: None, last: None }
    }

    /// # Safety
    ///
    /// `leader` is a [`leader_ptr`](Function::leader_ptr), and nothing else can reach its group.
    pub(super) unsafe fn from_leader(leader: NonNull<Function<P>>) -> Self {
        Self { leader: Some(leader), last: None }
    }

    pub(super) fn leader(&self) -> Option<&Function<P>> {
        // SAFETY: the group owns it.
        self.leader.map(|leader| unsafe { leader.as_ref() })
    }

    pub(super) fn add(&mut self, function: Boxed<Function<P>, P>) {
        let function = function.into_raw();
        // SAFETY: the group owns both, and is borrowed exclusively.
        unsafe {
            (*function.as_ptr()).tenure.leader = *self.leader.get_or_insert(function);
            if let Some(last) = self.last.replace(function) {
                (*last.as_ptr()).tenure.next_member = Some(function);
            }
        }
    }

    /// Leaves the members to the books.
    pub(super) fn hand_over(self) {
        mem::forget(self);
    }
}

impl<P: RuntimePlatform> Drop for Group<P> {
    fn drop(&mut self) {
        while let Some(member) = self.leader {
            // SAFETY: the group owns what `add` unboxed.
            let member = unsafe { Boxed::from_raw(member, member.as_ref().hub.platform().clone()) };
            self.leader = member.tenure.next_member;
        }
    }
}
