//! Two ways to keep a forked child from inheriting a lock that one of its parent's threads holds.

#![allow(unsafe_code, reason = "publishes a box without a lock")]

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{mem, ptr};

use jitport_core::platform::Lanes;

use crate::os::{Os, generation, lock};

/// Runs `change` under a lock that is held briefly. A `fork` waits until it is released.
///
/// `change` must not use a heap, or call this again.
pub(crate) fn locked<T, R>(mutex: &Mutex<T>, change: impl FnOnce(&mut T) -> R) -> R {
    Os.enter(|_| change(&mut lock(mutex)))
}

/// A value under a lock that may be held for long. The child of a `fork` gets a new lock and the
/// default value, and neither touches nor drops its parent's.
pub(crate) struct PerProcess<T: Default> {
    generation: u32,
    value: Mutex<T>,
    /// Null, or a box that replaces this in a child. A `OnceLock` is itself a lock, which the next
    /// fork could copy while it is held.
    in_child: AtomicPtr<Self>,
}

impl<T: Default> PerProcess<T> {
    /// For a `static`, which is older than any fork.
    pub(crate) const fn for_static(value: T) -> Self {
        Self { generation: 0, value: Mutex::new(value), in_child: AtomicPtr::new(ptr::null_mut()) }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        if self.generation == generation() { lock(&self.value) } else { self.replacement().lock() }
    }

    #[cold]
    fn replacement(&self) -> &Self {
        if self.in_child.load(Acquire).is_null() {
            let new = Box::into_raw(Box::<Self>::default());
            if self.in_child.compare_exchange(ptr::null_mut(), new, AcqRel, Acquire).is_err() {
                // SAFETY: another thread was first, so no one else has seen this box.
                drop(unsafe { Box::from_raw(new) });
            }
        }
        // SAFETY: it is a box now, which only `drop` frees.
        unsafe { &*self.in_child.load(Acquire) }
    }
}

impl<T: Default> Default for PerProcess<T> {
    fn default() -> Self {
        Self { generation: generation(), value: Mutex::default(), in_child: AtomicPtr::default() }
    }
}

impl<T: Default> Drop for PerProcess<T> {
    fn drop(&mut self) {
        if self.generation != generation() {
            mem::forget(mem::take(self.value.get_mut().unwrap_or_else(PoisonError::into_inner)));
        }
        if !self.in_child.get_mut().is_null() {
            // SAFETY: `replacement` made it from a box, and nothing borrows it any more.
            drop(unsafe { Box::from_raw(*self.in_child.get_mut()) });
        }
    }
}
