//! What compiled code remembers of the language's look-ups, in data that it reads without a lock.
//!
//! - [`inline`] has the polymorphic inline cache of one site, and [`entries`] owns what those point
//!   at.
//! - [`globals`] has one shared word for each global name.

mod entries;
mod globals;
mod inline;

pub use entries::CacheEntry;
pub(super) use entries::{CacheEntries, EntryList, KeyVersions};
pub use globals::{GlobalCell, Globals};
pub(super) use inline::CachePool;
pub use inline::{CacheKind, CacheState, InlineCache};
