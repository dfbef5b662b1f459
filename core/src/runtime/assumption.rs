//! Facts that code relies on without checking them.

use core::fmt;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use super::lifetimes::Lifetimes;
use super::subscription::{Fact, Subscription};
use super::{Builder, Function, Hold, Runtime, RuntimeError};
use crate::collections::Shared;
use crate::platform::RuntimePlatform;
use crate::sync::fence;

/// Stands for a fact of the language, such as "this global is constant".
///
/// A compiler [assumes](Builder::assume) it and then reads the fact. The language changes the fact
/// and then [invalidates](Self::invalidate) it. However they interleave, no valid function is left
/// with the old fact. Afterwards the assumption stands for the new one.
pub struct Assumption<P: RuntimePlatform>(Shared<Fact<Function<P>>, P>);

impl<P: RuntimePlatform> Runtime<P> {
    /// An assumption that nothing relies on yet.
    pub fn assumption(&self) -> Result<Assumption<P>, RuntimeError> {
        Ok(Assumption(Shared::new(self.hub.platform(), Fact::new(&self.hub))?))
    }
}

impl<P: RuntimePlatform> Builder<'_, P> {
    /// Relies on `assumption` as it is now. Call this before reading the fact that it stands for.
    ///
    /// Earlier invalidations do not matter, since it now stands for the new fact. After a later one,
    /// [`publish`](Self::publish) gives [`RuntimeError::AssumptionBroken`].
    pub fn assume(&mut self, assumption: &Assumption<P>) -> Result<(), RuntimeError> {
        if !assumption.0.hub.is(&self.runtime.hub) {
            return Err(RuntimeError::Foreign("assumption"));
        }
        Ok(self.extras()?.subscriptions.push(Subscription::to(&assumption.0))?)
    }
}

impl<P: RuntimePlatform> Assumption<P> {
    /// [Invalidates](Function::invalidate) every function that relies on it, and stops those that are
    /// being compiled from being published. It allocates nothing and cannot fail.
    pub fn invalidate(&self) {
        let invalidated = self.0.hub.locked(|books| {
            let mut invalidated = Invalidated(None);
            self.0.change(|function| invalidated.add(function, &mut books.lifetimes));
            invalidated
        });
        invalidated.tell();
    }
}

impl<P: RuntimePlatform> Function<P> {
    /// Sets its guard word, retires it and tells the language. Calling it again does nothing.
    ///
    /// Once this returns, no call through its entry cell reaches it. A thread that is already inside,
    /// or that calls it directly, goes on until it next reads the guard word.
    pub fn invalidate(&self) {
        let mut invalidated = Invalidated(None);
        self.hub.locked(|books| invalidated.add(self, &mut books.lifetimes));
        invalidated.tell();
    }
}

/// The functions that the language has yet to hear of. Each has a hold, and links to the next. A
/// function is invalidated once, so that link is this list's alone.
struct Invalidated<P: RuntimePlatform>(Option<NonNull<Function<P>>>);

impl<P: RuntimePlatform> Invalidated<P> {
    fn add(&mut self, function: &Function<P>, lifetimes: &mut Lifetimes<Function<P>>) {
        if function.guard_word.load(Relaxed) != 0 {
            return;
        }
        function.guard_word.store(1, Release);
        if let Some(hold) = function.hold() {
            function.tenure.next_invalidated.set(self.0.replace(hold.into_raw()));
        }
        lifetimes.retire(function, &function.hub.epoch);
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
        f.debug_struct("Assumption").field("version", &self.0.version()).finish()
    }
}
