//! What the runtime asks of the language.

use super::{Function, Key};
use crate::platform::RuntimePlatform;

/// The embedder's hooks. None is called under a lock, so each may call back into the runtime.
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
