//! The origin of the counters' atomics, so that loom models the code that ships.

#[cfg(not(loom))]
pub(in crate::runtime) use core::sync::atomic::{
    AtomicPtr, AtomicU32, AtomicUsize, Ordering, fence,
};

#[cfg(loom)]
pub(in crate::runtime) use loom::sync::atomic::{
    AtomicPtr, AtomicU32, AtomicUsize, Ordering, fence,
};
