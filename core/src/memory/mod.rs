//! Memory for code and its data.
//!
//! A [`slab`] map serves a linker that lays memory out itself, as LLVM's does.
//! A [`heap`] packs functions that come and go one by one.
//! A [`buffer`] is filled, and sealed once.

pub mod buffer;
pub mod heap;
mod reservation;
pub mod slab;
