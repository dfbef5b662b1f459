//! The record of an [`Assumption`](super::Assumption), and what a function stores to rely on one.

use core::cell::{Cell, RefCell};
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::group::Member;
use super::hub::Hub;
use crate::collections::{Links, Queue, Shared};
use crate::sync::AtomicUsize;

/// What the handles of an assumption and its subscriptions share.
pub(super) struct Fact<F: Member> {
    /// It changes under the lock.
    version: AtomicUsize,
    dependents: RefCell<Queue<Subscription<F>>>,
    pub(super) hub: Shared<Hub<F>, F::Platform>,
}

// SAFETY: the runtime's lock guards the queue (R1).
unsafe impl<F: Member> Sync for Fact<F> {}

impl<F: Member> Fact<F> {
    pub(super) fn new(hub: &Shared<Hub<F>, F::Platform>) -> Self {
        let dependents = RefCell::new(Queue::new(|one: &Subscription<F>| &one.links));
        Self { version: AtomicUsize::new(0), dependents, hub: hub.clone() }
    }

    pub(super) fn version(&self) -> usize {
        self.version.load(Relaxed)
    }

    /// Starts a new version, and gives up each dependent of the old. The caller holds the lock.
    pub(super) fn change(&self, mut dependent: impl FnMut(&F)) {
        self.version.store(self.version().wrapping_add(1), Release);
        while let Some(subscription) = self.dependents.borrow_mut().pop() {
            // SAFETY: a function unsubscribes, under the lock, before it is freed.
            let function = unsafe { subscription.as_ref().function.take().map(|f| f.as_ref()) };
            function.into_iter().for_each(&mut dependent);
        }
    }
}

/// A function's reliance on one version of an assumption.
pub(super) struct Subscription<F: Member> {
    fact: Shared<Fact<F>, F::Platform>,
    version: usize,
    /// Set while it is among the assumption's dependents.
    function: Cell<Option<NonNull<F>>>,
    links: Links<Self>,
}

impl<F: Member> Subscription<F> {
    pub(super) fn to(fact: &Shared<Fact<F>, F::Platform>) -> Self {
        let version = fact.version.load(Acquire);
        Self { fact: fact.clone(), version, function: Cell::new(None), links: Links::new() }
    }

    pub(super) fn stands(&self) -> bool {
        self.fact.version() == self.version
    }

    /// # Safety
    ///
    /// The caller holds the lock, does this once, and unsubscribes before this or `function` moves or
    /// is freed.
    pub(super) unsafe fn subscribe(&self, function: &F) {
        self.function.set(Some(function.into()));
        // SAFETY: the caller's promise.
        unsafe { self.fact.dependents.borrow_mut().push(self.into()) };
    }

    /// The caller holds the lock.
    pub(super) fn unsubscribe(&self) {
        if self.function.take().is_some() {
            // SAFETY: it had a function, so it is in the queue.
            unsafe { self.fact.dependents.borrow_mut().remove(self) };
        }
    }
}
