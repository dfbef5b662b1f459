//! The language's handle on a runtime. Each operation adds its methods to it.

use core::fmt;

use super::hub::Hub;
use super::{Function, Globals, Language, Observer, RuntimeError};
use crate::collections::Shared;
use crate::memory::heap::Heap;
use crate::platform::RuntimePlatform;

/// A code heap, and all that is known about the functions in it. Any number of threads can share
/// it.
///
/// Dropping it forgets every [`GlobalCell`](super::GlobalCell), retires every function and reclaims
/// those that have no [`Hold`](super::Hold). Each of the others goes with its last hold.
pub struct Runtime<P: RuntimePlatform> {
    pub(super) hub: Shared<Hub<Function<P>>, P>,
}

impl<P: RuntimePlatform> Runtime<P> {
    /// A runtime for `language` that keeps its code in `heap`.
    pub fn new(heap: Heap<P>, language: impl Language<P>) -> Result<Self, RuntimeError> {
        Ok(Self { hub: Hub::new(heap, language, None::<()>)? })
    }

    /// Like [`new`](Self::new), and `observer` hears of every function.
    pub fn observed(
        heap: Heap<P>,
        language: impl Language<P>,
        observer: impl Observer,
    ) -> Result<Self, RuntimeError> {
        Ok(Self { hub: Hub::new(heap, language, Some(observer))? })
    }

    /// Where functions get their code and data.
    pub fn heap(&self) -> &Heap<P> {
        &self.hub.heap
    }

    /// Whether anything reads unwind tables. If not, a compiler need not make them.
    pub fn wants_unwind_tables(&self) -> bool {
        self.hub.observer.as_ref().is_some_and(|observer| observer.reads_unwind_tables())
    }

    /// The cells that cache global names.
    pub fn globals(&self) -> &Globals<P> {
        &self.hub.globals
    }
}

impl<P: RuntimePlatform> Drop for Runtime<P> {
    fn drop(&mut self) {
        self.hub.globals.close();
        self.hub.close();
        self.hub.release_references();
    }
}

impl<P: RuntimePlatform> fmt::Debug for Runtime<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").field("heap", self.heap()).finish_non_exhaustive()
    }
}
