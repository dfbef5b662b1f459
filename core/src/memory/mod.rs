//! Memory for code and its data.
//!
//! A [`SlabMap`] serves a linker that lays memory out itself, as LLVM's does.

mod slab;

pub(crate) use slab::Slabs;
pub use slab::{
    Action, ActionPair, ActionRunner, DEFAULT_RANGE, Lifetime, Segment, SlabError, SlabMap,
};
