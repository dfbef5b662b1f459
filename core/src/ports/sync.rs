//! The origin of the ports' atomics, so that loom models the code that ships.

#[cfg(not(loom))]
pub(super) use core::sync::atomic::{AtomicU32, fence};

#[cfg(loom)]
pub(super) use loom::sync::atomic::{AtomicU32, fence};
