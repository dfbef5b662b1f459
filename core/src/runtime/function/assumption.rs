//! Invalidation: facts that code relies on without checking them, and the code that depends on
//! each.
//!
//! A compiler runs without the lock, so a fact may change while it works. This is settled by
//! optimistic concurrency control. An assumption has a version, which the builder notes in a
//! [`Dependency`]. Publishing checks every version and links the dependencies to their assumptions
//! in one step under the lock, so an invalidation either fails that check or finds the function.

use core::cell::{Cell, RefCell};
use core::fmt;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use intrusive_collections::{LinkedList, LinkedListLink, UnsafeRef, intrusive_adapter};

use super::{Builder, Function, Hold, Record};
use crate::collections::Shared;
use crate::platform::RuntimePlatform;
use crate::runtime::RuntimeError;
use crate::runtime::inner::{RuntimeInner, RuntimeRef};
use crate::runtime::reclaim::Queues;
use crate::sync::{AtomicUsize, fence};

/// Stands for a fact of the language, such as "this global is constant".
///
/// A compiler [assumes](Builder::assume) it and then reads the fact. The language changes the fact
/// and then [invalidates](Self::invalidate) it. However they interleave, no valid function is left
/// with the old fact. Afterwards the assumption stands for the new one.
pub struct Assumption<P: RuntimePlatform>(Shared<AssumptionInner<P>, P>);

struct AssumptionInner<P: RuntimePlatform> {
    /// It changes under the lock.
    version: AtomicUsize,
    dependents: RefCell<LinkedList<DependencyAdapter<P>>>,
    runtime: Shared<RuntimeInner<P>, P>,
}

// SAFETY: the runtime's lock protects the list and its items.
unsafe impl<P: RuntimePlatform> Send for AssumptionInner<P> {}
// SAFETY: the same.
unsafe impl<P: RuntimePlatform> Sync for AssumptionInner<P> {}

impl<P: RuntimePlatform> Assumption<P> {
    pub(crate) fn new(runtime: &RuntimeRef<P>) -> Result<Self, RuntimeError> {
        let (version, dependents) = Default::default();
        let inner = AssumptionInner { version, dependents, runtime: runtime.downgrade() };
        Ok(Self(Shared::new(runtime.platform(), inner)?))
    }

    /// [Invalidates](Function::invalidate) every function that relies on it, and stops those that
    /// are being compiled from being published. It allocates nothing and cannot fail.
    pub fn invalidate(&self) {
        let AssumptionInner { version, dependents, runtime } = &*self.0;
        let mut invalidated = Invalidated(None);
        runtime.locked(|state| {
            version.store(version.load(Relaxed).wrapping_add(1), Release);
            while let Some(dependency) = dependents.borrow_mut().pop_front() {
                // SAFETY: a function unlinks its dependencies, under the lock, before it is freed.
                invalidated.add(unsafe { dependency.function.get().as_ref() }, &mut state.queues);
            }
        });
        invalidated.notify();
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

impl<P: RuntimePlatform> Builder<'_, P> {
    /// Relies on `assumption` as it is now. Call this before reading the fact that it stands for.
    ///
    /// Earlier invalidations do not matter, since it now stands for the new fact. After a later
    /// one, [`publish`](Self::publish) gives [`RuntimeError::AssumptionBroken`].
    pub fn assume(&mut self, assumption: &Assumption<P>) -> Result<(), RuntimeError> {
        if !assumption.0.runtime.is(self.runtime) {
            return Err(RuntimeError::Foreign("assumption"));
        }
        Ok(self.extras()?.dependencies.push(Dependency {
            assumption: assumption.clone(),
            version: assumption.0.version.load(Acquire),
            function: Cell::new(NonNull::dangling()),
            link: LinkedListLink::new(),
        })?)
    }
}

/// A function's reliance on one version of an assumption. The function owns it.
pub(crate) struct Dependency<P: RuntimePlatform> {
    assumption: Assumption<P>,
    version: usize,
    /// It is set when the dependency is linked.
    function: Cell<NonNull<Record<P>>>,
    link: LinkedListLink,
}

intrusive_adapter!(DependencyAdapter<P> = UnsafeRef<Dependency<P>>:
    Dependency<P> { link => LinkedListLink } where P: RuntimePlatform);

impl<P: RuntimePlatform> Dependency<P> {
    pub(super) fn is_valid(&self) -> bool {
        self.assumption.0.version.load(Relaxed) == self.version
    }

    /// Adds it to its assumption's dependents.
    ///
    /// # Safety
    ///
    /// The caller holds the lock. It is [unlinked](Self::unlink) before it or `function` moves or
    /// is freed.
    pub(super) unsafe fn link(&self, function: &Record<P>) {
        self.function.set(function.into());
        // SAFETY: the caller's promise.
        self.assumption.0.dependents.borrow_mut().push_back(unsafe { UnsafeRef::from_raw(self) });
    }

    /// The caller holds the lock.
    pub(crate) fn unlink(&self) {
        if self.link.is_linked() {
            // SAFETY: it is only ever linked into its own assumption's list.
            unsafe { self.assumption.0.dependents.borrow_mut().cursor_mut_from_ptr(self).remove() };
        }
    }
}

impl<P: RuntimePlatform> Function<P> {
    /// Sets its guard word, retires it and tells the language. Calling it again does nothing.
    ///
    /// Once this returns, no call through its entry cell reaches it. A thread that is already
    /// running it, or that calls it directly, goes on until it next reads the guard word.
    pub fn invalidate(&self) {
        let Some(record) = self.record() else {
            // A function of a batch is in no entry cell, and its publisher decides when it goes.
            if self.guard_word.swap(1, SeqCst) == 0 {
                self.retire();
                self.runtime().language().invalidated(self);
            }
            return;
        };
        let mut invalidated = Invalidated(None);
        record.runtime.locked(|state| invalidated.add(record, &mut state.queues));
        invalidated.notify();
    }
}

/// The functions that were invalidated under the lock, of which the language is told once the lock
/// is released. The list has a hold on each. It is linked through their records, so it allocates
/// nothing; a function is invalidated only once, so it is never in two such lists.
struct Invalidated<P: RuntimePlatform>(Option<NonNull<Function<P>>>);

impl<P: RuntimePlatform> Invalidated<P> {
    fn add(&mut self, function: &Record<P>, queues: &mut Queues<P>) {
        if function.head.guard_word.load(Relaxed) != 0 {
            return;
        }
        function.head.guard_word.store(1, Release);
        if let Some(hold) = function.head.hold() {
            function.lifecycle.next_invalidated.set(self.0.replace(hold.into_raw()));
        }
        queues.retire(function);
    }

    fn notify(mut self) {
        // The guard words and entry cells become visible before anything that the caller does next.
        fence(SeqCst);
        while let Some(function) = self.pop() {
            function.runtime().language().invalidated(&function);
        }
    }

    fn pop(&mut self) -> Option<Hold<P>> {
        // SAFETY: `add` gave the list a hold on it.
        let function = unsafe { Hold::from_raw(self.0?) };
        self.0 = function.record().and_then(|record| record.lifecycle.next_invalidated.take());
        Some(function)
    }
}

/// Releases the holds that are left if a hook has panicked.
impl<P: RuntimePlatform> Drop for Invalidated<P> {
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}
