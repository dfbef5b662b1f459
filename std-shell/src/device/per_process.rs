//! A lock that may be held for long, and so at a `fork`, by a thread that the child will not have.

use std::mem;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use super::threads::lock;
use crate::os::generation;

/// A value under a lock. The child of a `fork` gets a new lock and the default value, and neither
/// touches nor drops its parent's.
pub(super) struct PerProcess<T: Default> {
    generation: u32,
    value: Mutex<T>,
    in_child: OnceLock<Box<Self>>,
}

impl<T: Default> PerProcess<T> {
    /// For a `static`, which is older than any fork.
    pub(super) const fn for_static(value: T) -> Self {
        Self { generation: 0, value: Mutex::new(value), in_child: OnceLock::new() }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, T> {
        if self.generation == generation() {
            lock(&self.value)
        } else {
            self.in_child.get_or_init(Box::default).lock()
        }
    }
}

impl<T: Default> Default for PerProcess<T> {
    fn default() -> Self {
        Self { generation: generation(), value: Mutex::default(), in_child: OnceLock::new() }
    }
}

impl<T: Default> Drop for PerProcess<T> {
    fn drop(&mut self) {
        if self.generation != generation() {
            mem::forget(mem::take(self.value.get_mut().unwrap_or_else(PoisonError::into_inner)));
        }
    }
}
