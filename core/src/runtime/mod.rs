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

// The layers, from the bottom up. A module uses only its own layer and those before it.

// 1. Plain records, which know no function.
mod blueprint;
mod cached;
pub mod deopt;
mod epoch;
mod error;
mod globals;
mod key;
mod observer;
mod pool;
mod profile;
mod table;

// 2. The hub, which all handles share. It knows a function only as a `group::Member`.
mod group;
mod hub;
mod index;
mod lifetimes;
mod sweep;

// 3. The function with its holds, and its parts that point at the hub.
mod entry_word;
mod function;
mod subscription;
mod ways;

// 4. What the language starts from.
mod builder;
mod handle;
mod language;

// 5. Operations. Each adds its own methods to `Runtime`, `Builder`, `Function` or `Guard`.
mod assumption;
mod entry;
mod exits;
mod generator;
mod inline_cache;
mod lookup;
mod patch;
mod position;
mod publish;
mod reclaim;
mod recycle;
mod references;
mod shelf;
mod thread;
mod visit;

#[cfg(all(test, not(loom)))]
mod tests;

pub use assumption::Assumption;
pub use builder::Builder;
pub use cached::CacheEntry;
pub use entry::EntryCell;
pub use error::RuntimeError;
pub use function::{Function, Hold};
pub use generator::{Footer, Generator, GeneratorState};
pub use globals::{GlobalCell, Globals};
pub use handle::Runtime;
pub use inline_cache::{CacheState, InlineCache};
pub use key::{FrameState, Key};
pub use language::Language;
pub use lookup::Lookup;
pub use observer::{Listing, Observer};
pub use position::{Position, SourceFrame};
pub use profile::{Keep, Profile, ProfileError, Profiles, TypeCounts};
pub use reclaim::Backlog;
pub use thread::{Guard, Thread};
pub use ways::CacheKind;
