//! One lifetime for a compiled function's code, caches and deoptimization data.

mod key;
mod observer;

pub use key::{FrameState, Key};
pub use observer::{Listing, Observer};
