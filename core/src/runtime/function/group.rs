//! Functions that are published together and freed together.
//!
//! Functions that call each other directly would keep each other alive if each had its own count of
//! holds. So they form a *group* with one count, which is kept by its first member, the *leader*.
//! Most groups have one member.

use core::cell::Cell;
use core::iter;
use core::ptr::NonNull;

use intrusive_collections::LinkedListLink;

use super::{Function, Record};
use crate::collections::Boxed;
use crate::platform::RuntimePlatform;
use crate::runtime::reclaim::{Epoch, Stage};
use crate::sync::AtomicUsize;

/// The part of a function's record that decides when it is freed.
pub(crate) struct Lifecycle<P: RuntimePlatform> {
    leader: NonNull<Record<P>>,
    next_member: Option<NonNull<Record<P>>>,
    /// The link of an `Invalidated` list. The thread that owns the list reads it without the lock.
    pub(super) next_invalidated: Cell<Option<NonNull<Function<P>>>>,

    // The rest is used only in a leader, and is for the whole group.
    /// The count of holds, with one for each member that is not retired; or [`DEAD`](super::DEAD).
    pub(crate) holds: AtomicUsize,
    /// How many calls of `visit_functions` are at this group.
    pub(crate) visitors: Cell<u16>,
    pub(crate) stage: Cell<Stage>,
    /// The epoch in which it began to await guards.
    pub(crate) epoch: Cell<Epoch>,
    /// The phase of the runtime's `Readers` in which it began to await look-ups.
    pub(crate) phase: Cell<u32>,
    pub(crate) live_link: LinkedListLink,
    pub(crate) queue_link: LinkedListLink,
}

impl<P: RuntimePlatform> Lifecycle<P> {
    pub(super) fn new() -> Self {
        Self {
            leader: NonNull::dangling(),
            next_member: None,
            next_invalidated: Cell::new(None),
            holds: AtomicUsize::new(0),
            visitors: Cell::new(0),
            stage: Cell::new(Stage::Held),
            epoch: Cell::default(),
            phase: Cell::new(0),
            live_link: LinkedListLink::new(),
            queue_link: LinkedListLink::new(),
        }
    }
}

// These are only for a function that has been added to a `Group`.
impl<P: RuntimePlatform> Record<P> {
    /// The pointer that the leader was allocated as, through which its group may be freed.
    pub(crate) fn leader_ptr(&self) -> NonNull<Self> {
        self.lifecycle.leader
    }

    pub(crate) fn leader(&self) -> &Self {
        // SAFETY: the members of a group are freed together.
        unsafe { self.leader_ptr().as_ref() }
    }

    /// The members of its group, in the order in which they were added.
    pub(crate) fn members(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self.leader()), |member| {
            // SAFETY: the same.
            Some(unsafe { member.lifecycle.next_member?.as_ref() })
        })
    }
}

/// Owns a group that nothing else can reach: before it is published, or once it is garbage.
pub(crate) struct Group<P: RuntimePlatform> {
    leader: Option<NonNull<Record<P>>>,
    last: Option<NonNull<Record<P>>>,
}

impl<P: RuntimePlatform> Group<P> {
    pub(super) fn new() -> Self {
        Self { leader: None, last: None }
    }

    /// # Safety
    ///
    /// `leader` is a [`leader_ptr`](Record::leader_ptr), and nothing else can reach its group.
    pub(crate) unsafe fn from_leader(leader: NonNull<Record<P>>) -> Self {
        Self { leader: Some(leader), last: None }
    }

    pub(super) fn leader(&self) -> Option<&Record<P>> {
        // SAFETY: the group owns it.
        self.leader.map(|leader| unsafe { leader.as_ref() })
    }

    pub(super) fn add(&mut self, function: Boxed<Record<P>, P>) {
        let function = function.into_raw();
        // For `Function::form`, which finds the record from its head.
        function.expose_provenance();
        // SAFETY: the group owns both, and is borrowed exclusively.
        unsafe {
            (*function.as_ptr()).lifecycle.leader = *self.leader.get_or_insert(function);
            if let Some(last) = self.last.replace(function) {
                (*last.as_ptr()).lifecycle.next_member = Some(function);
            }
        }
    }
}

impl<P: RuntimePlatform> Drop for Group<P> {
    fn drop(&mut self) {
        while let Some(member) = self.leader {
            // SAFETY: the group owns what `add` unboxed.
            let member =
                unsafe { Boxed::from_raw(member, member.as_ref().runtime.platform().clone()) };
            self.leader = member.lifecycle.next_member;
            drop(member);
        }
    }
}
