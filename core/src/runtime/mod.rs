//! Keeps a compiled function's code, caches and deoptimization data, and frees them together.
//!
//! ```text
//!  Builder --publish--> published --retire--> retired --reclaim--> gone
//!                           '-----invalidate-----^
//! ```
//!
//! A thread runs a [`Runtime`]'s code under a [`Guard`]. A suspended frame or a direct caller keeps
//! a [`Function`] with a [`Hold`], which is a counted reference. [`Runtime::reclaim`] frees a
//! retired function when it has no hold left, and the guards that existed when it lost the last one
//! have all been dropped.
//!
//! Compilers also call a check in compiled code a *guard*. The *guard word* and
//! [`Function::guard_failed`] use that sense, and have nothing to do with a [`Guard`].
//!
//! Whatever machine code points at never moves, and exports its offsets.
//!
//! # Threads that stay in compiled code
//!
//! A guard that is kept for long holds up reclamation. To avoid that, a thread can call a helper
//! that takes a hold on each function on its stack, drops its guards and enters again. Its code
//! must then not use anything that it read earlier from an entry cell or an inline cache.
//!
//! # Fork
//!
//! Both processes can go on using a runtime and every handle into it. Neither sees what the other
//! retires, invalidates, installs or patches. The guards and look-ups of the thread that forked
//! still protect what they did.
//!
//! The child does not wait for the threads that it lacks, unless over 64 look-ups were under way:
//! then it waits for the excess. It cannot tell whose a [`Hold`] is, so the holds of those threads
//! stay. So do the holds of the generator frames that they had recycled, and of a function that
//! they were visiting.

// To read the source, start with `handle`, which has all of `Runtime`'s methods, and `inner`, which
// has the state behind them and the rules of the lock. Then each folder is one part:
//
// - `function`: a function's record or row of a batch, and how it is published and invalidated;
// - `reclaim`: how a retired function is freed, by epoch-based reclamation;
// - `lookup`: finding the function at an address, without a lock;
// - `cache`: inline caches, and cells for global names;
// - `generator`: frames that can be suspended;
// - `deopt`: the records that let code leave for the interpreter;
// - `profile`: counts of the types that the interpreter sees.

#![allow(unsafe_code, reason = "machine code and signal handlers reach records by address")]

mod cache;
pub mod deopt;
mod error;
mod function;
mod generator;
mod handle;
mod inner;
mod key;
mod language;
mod lookup;
mod observer;
mod profile;
mod reclaim;
#[cfg(all(test, not(loom)))]
mod tests;

pub use cache::{CacheEntry, CacheKind, CacheState, GlobalCell, Globals, InlineCache};
pub use error::RuntimeError;
pub use function::{Assumption, Builder, EntryCell, Function, Hold, Member};
pub use generator::{Footer, Generator, GeneratorState};
pub use handle::Runtime;
pub use key::{FrameState, Key};
pub use language::Language;
pub use lookup::{Lookup, Position, SourceFrame};
pub use observer::{Listing, Observer};
pub use profile::{Keep, Profile, ProfileError, Profiles, TypeCounts};
pub use reclaim::{Backlog, Guard, Thread};
