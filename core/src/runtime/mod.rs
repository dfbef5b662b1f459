//! One lifetime for a compiled function's code, caches and deoptimization data.

pub mod deopt;
mod key;
mod observer;
mod profile;

pub use key::{FrameState, Key};
pub use observer::{Listing, Observer};
pub use profile::{Keep, Profile, ProfileError, Profiles, TypeCounts};
