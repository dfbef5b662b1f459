//! Memory for code and its data.
//!
//! A [`SlabMap`] serves a linker that lays memory out itself, as LLVM's does.
//! A [`heap`] packs functions that come and go one by one.
//! A [`buffer`] is filled, and sealed once.

pub mod buffer;
pub mod heap;
mod reservation;
mod slab;

pub(crate) use slab::Slabs;
pub use slab::{
    Action, ActionPair, ActionRunner, DEFAULT_RANGE, Lifetime, Segment, SlabError, SlabMap,
};
