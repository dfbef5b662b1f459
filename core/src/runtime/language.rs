//! What the runtime asks of the language.

use super::{Function, Key};
use crate::platform::RuntimePlatform;

/// The embedder's hooks. None is called under a lock, so each may call back into the runtime.
///
/// Safe code can make any [`Key`] and hand it to the runtime. A language that takes keys for
/// pointers must keep its runtime, builders and generators from code that it does not trust.
///
/// A hook's panic reaches whoever called the runtime, which can still be used. But the rest of a
/// group of functions that was being freed is leaked, and the language is not told of the rest of
/// an invalidation.
///
/// The hooks are dropped with the runtime or its last function. So a language that itself keeps a
/// [`Hold`](super::Hold) makes a cycle of references, and must be made to drop it.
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
