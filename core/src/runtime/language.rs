//! What the runtime asks of the language.

use super::hub::Hooks;
use super::{Function, Key};
use crate::platform::RuntimePlatform;

/// The embedder's hooks. None is called under a lock, so each may call back into the runtime.
///
/// Safe code can make any [`Key`] and hand it to the runtime. A language that takes keys for pointers
/// must keep its runtime, builders and generators from code that it does not trust.
///
/// A hook's panic reaches whoever called the runtime, which stays fit for use. The rest of that group
/// of functions leaks, or the rest of that invalidation goes untold.
///
/// The hooks live until the last handle into the runtime is dropped. So a language that itself keeps
/// a [`Hold`](super::Hold), an [`Assumption`](super::Assumption) or an
/// [`EntryCell`](super::EntryCell) must be made to drop it, or the heap is never freed.
pub trait Language<P: RuntimePlatform>: Send + Sync + 'static {
    /// Keeps `object` alive until a matching [`release`](Self::release).
    fn retain(&self, _object: Key) {}

    /// Undoes one [`retain`](Self::retain), or gives up a reference that a generator owned.
    fn release(&self, _object: Key) {}

    /// `function` has just been invalidated, by this thread. It happens once to a function.
    fn invalidated(&self, _function: &Function<P>) {}

    /// A guard of `function` has failed. Its `exit` has now been taken `count` times.
    fn guard_failed(&self, _function: &Function<P>, _exit: u32, _count: u32) {}
}

/// A language with no objects to keep alive.
impl<P: RuntimePlatform> Language<P> for () {}

impl<P: RuntimePlatform, L: Language<P>> Hooks<Function<P>> for L {
    fn retain(&self, object: Key) {
        Language::retain(self, object);
    }

    fn release(&self, object: Key) {
        Language::release(self, object);
    }

    fn invalidated(&self, function: &Function<P>) {
        Language::invalidated(self, function);
    }

    fn guard_failed(&self, function: &Function<P>, exit: u32, count: u32) {
        Language::guard_failed(self, function, exit, count);
    }
}
