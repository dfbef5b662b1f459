//! One lifetime for a compiled function's code, caches and deoptimization data.
//!
//! ```text
//!  Builder --publish--> published --retire--> retired --reclaim--> gone
//!                           '-----invalidate-----^
//! ```
//!
//! A thread runs a [`Runtime`]'s code under a [`Guard`]. A retired [`Function`] is reclaimed once it
//! has no [`Hold`] and every guard from before then has been dropped. Suspended frames and direct
//! callers have holds.
//!
//! Whatever machine code points at never moves, and exports its offsets.

// R1. A runtime has one lock. It guards the `Books`, and every `Cell` and `Links` of the records
//     that are in them. Neither the language's code nor the heap's runs under it.
// R2. A group of functions has one count of holds, on its leader, which includes one for each member
//     that is not retired. The count falls to zero only under the lock, which stamps the group.
// R3. What is stamped is out of the reach of threads that enter later. It stays until every thread
//     that was inside has left.
// R4. Then a group is doomed, unless it has gained a hold or has a visitor. A doomed group gains
//     neither and is not in the index. It is freed once every look-up that might have found it has
//     ended.
// R5. Once a function is published, only its atomics and the fields of R1 change.

#![allow(unsafe_code, reason = "machine code and signal handlers reach records by address")]

mod assumption;
mod builder;
pub mod deopt;
mod entry;
mod epoch;
mod error;
mod exits;
mod function;
mod generator;
mod globals;
mod group;
mod hold;
mod hub;
mod index;
mod inline_cache;
mod key;
mod language;
mod observer;
mod patch;
mod pool;
mod position;
mod profile;
mod publish;
mod reclaim;
mod references;
mod table;
#[cfg(all(test, not(loom)))]
mod tests;
mod thread;
mod visit;

use core::fmt;

pub use assumption::Assumption;
pub use builder::Builder;
pub use entry::EntryCell;
pub use error::RuntimeError;
pub use function::Function;
pub use generator::{Footer, Generator, GeneratorState};
pub use globals::{GlobalCell, Globals};
pub use hold::Hold;
pub use index::Lookup;
pub use inline_cache::{CacheEntry, CacheKind, CacheState, InlineCache};
pub use key::{FrameState, Key};
pub use language::Language;
pub use observer::{Listing, Observer};
pub use position::{Position, SourceFrame};
pub use reclaim::Backlog;
pub use thread::{Guard, Thread};

use self::hub::Hub;
use crate::collections::Shared;
use crate::memory::heap::Heap;
use crate::platform::RuntimePlatform;

/// A code heap, and all that is known about the functions in it. Any number of threads can share
/// it.
///
/// Dropping it forgets every [`GlobalCell`], retires every function and reclaims those that have no
/// [`Hold`]. Each of the others goes with its last hold.
pub struct Runtime<P: RuntimePlatform> {
    hub: Shared<Hub<P>, P>,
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
        self.release_references();
    }
}

impl<P: RuntimePlatform> fmt::Debug for Runtime<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").field("heap", self.heap()).finish_non_exhaustive()
    }
}
pub use profile::{Keep, Profile, ProfileError, Profiles, TypeCounts};
