//! Facts that code relies on without checking them.

use core::cell::{Cell, RefCell};
use core::fmt;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::hub::Hub;
use super::reclaim::Lifetimes;
use super::{Builder, Function, Hold, Runtime, RuntimeError};
use crate::collections::{Links, Queue, Shared};
use crate::platform::RuntimePlatform;
use crate::sync::{AtomicUsize, fence};

/// Stands for a fact of the language, such as "this global is constant".
///
/// A compiler [assumes](Builder::assume) it and then reads the fact. The language changes the fact
/// and then [invalidates](Self::invalidate) it. However they interleave, no valid function is left
/// with the old fact. Afterwards the assumption stands for the new one.
pub struct Assumption<P: RuntimePlatform>(Shared<Record<P>, P>);

struct Record<P: RuntimePlatform> {
    /// It changes under the lock.
    version: AtomicUsize,
    dependents: RefCell<Queue<Subscription<P>>>,
    hub: Shared<Hub<P>, P>,
}

// SAFETY: the runtime's lock guards the queue (R1).
unsafe impl<P: RuntimePlatform> Sync for Record<P> {}

/// A function's reliance on one version of an assumption.
pub(super) struct Subscription<P: RuntimePlatform> {
    assumption: Assumption<P>,
    version: usize,
    /// Set while it is among the assumption's dependents.
    function: Cell<Option<NonNull<Function<P>>>>,
    links: Links<Self>,
}

impl<P: RuntimePlatform> Runtime<P> {
    /// An assumption that nothing relies on yet.
    pub fn assumption(&self) -> Result<Assumption<P>, RuntimeError> {
        let dependents = RefCell::new(Queue::new(|one: &Subscription<P>| &one.links));
        let record = Record { version: AtomicUsize::new(0), dependents, hub: self.hub.clone() };
        Ok(Assumption(Shared::new(self.hub.platform(), record)?))
    }
}

impl<P: RuntimePlatform> Builder<'_, P> {
    /// Relies on `assumption` as it is now. Call this before reading the fact that it stands for.
    pub fn assume(&mut self, assumption: &Assumption<P>) -> Result<(), RuntimeError> {
        if !assumption.0.hub.is(&self.runtime.hub) {
            return Err(RuntimeError::Foreign("assumption"));
        }
        Ok(self.extras()?.subscriptions.push(Subscription {
            assumption: assumption.clone(),
            version: assumption.0.version.load(Acquire),
            function: Cell::new(None),
            links: Links::new(),
        })?)
    }
}

impl<P: RuntimePlatform> Assumption<P> {
    /// [Invalidates](Function::invalidate) every function that relies on it, and stops those that are
    /// being compiled from being published. It allocates nothing and cannot fail.
    pub fn invalidate(&self) {
        let Record { version, dependents, hub } = &*self.0;
        let invalidated = hub.locked(|books| {
            version.store(version.load(Relaxed).wrapping_add(1), Release);
            let mut invalidated = Invalidated(None);
            while let Some(subscription) = dependents.borrow_mut().pop() {
                // SAFETY: a function unsubscribes, under the lock, before it is freed.
                let function = unsafe { subscription.as_ref().function.take().map(|f| f.as_ref()) };
                function.into_iter().for_each(|one| invalidated.add(one, &mut books.lifetimes));
            }
            invalidated
        });
        invalidated.tell();
    }
}

impl<P: RuntimePlatform> Function<P> {
    /// Sets its guard word, retires it and tells the language. Calling it again does nothing.
    ///
    /// Once this returns, no call through its entry cell reaches it. A thread that is already inside
    /// goes on until it next reads the guard word.
    pub fn invalidate(&self) {
        let mut invalidated = Invalidated(None);
        self.hub.locked(|books| invalidated.add(self, &mut books.lifetimes));
        invalidated.tell();
    }

    pub(super) fn assumptions_stand(&self) -> bool {
        self.subscriptions().all(|one| one.assumption.0.version.load(Relaxed) == one.version)
    }

    /// # Safety
    ///
    /// The caller holds the lock, does this once, and unsubscribes before the function is freed.
    pub(super) unsafe fn subscribe(&self) {
        for subscription in self.subscriptions() {
            subscription.function.set(Some(self.into()));
            // SAFETY: the caller's promise, and the list no longer changes (R5).
            unsafe { subscription.assumption.0.dependents.borrow_mut().push(subscription.into()) };
        }
    }

    /// The caller holds the lock.
    pub(super) fn unsubscribe(&self) {
        for subscription in self.subscriptions().filter(|one| one.function.take().is_some()) {
            // SAFETY: it had a function, so it is in the queue.
            unsafe { subscription.assumption.0.dependents.borrow_mut().remove(subscription) };
        }
    }

    fn subscriptions(&self) -> impl Iterator<Item = &Subscription<P>> {
        self.part(|extras| &extras.subscriptions).iter()
    }
}

/// The functions that the language has yet to hear of. Each has a hold, and links to the next. A
/// function is invalidated once, so that link is this list's alone.
struct Invalidated<P: RuntimePlatform>(Option<NonNull<Function<P>>>);

impl<P: RuntimePlatform> Invalidated<P> {
    fn add(&mut self, function: &Function<P>, lifetimes: &mut Lifetimes<P>) {
        if function.guard_word.load(Relaxed) != 0 {
            return;
        }
        function.guard_word.store(1, Release);
        if let Some(hold) = function.hold() {
            function.tenure.next_invalidated.set(self.0.replace(hold.into_raw()));
        }
        lifetimes.retire(function);
    }

    fn tell(mut self) {
        fence(SeqCst);
        while let Some(function) = self.pop() {
            function.hub.language.invalidated(&function);
        }
    }

    fn pop(&mut self) -> Option<Hold<P>> {
        // SAFETY: `add` gave up a hold on it.
        let function = unsafe { Hold::from_raw(self.0?) };
        self.0 = function.tenure.next_invalidated.take();
        Some(function)
    }
}

/// Any are left only if a hook has panicked.
impl<P: RuntimePlatform> Drop for Invalidated<P> {
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}

impl<P: RuntimePlatform> Clone for Assumption<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: RuntimePlatform> fmt::Debug for Assumption<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Assumption").field("version", &self.0.version.load(Relaxed)).finish()
    }
}
