//! Three ways to keep a forked child from waiting for a lock that a thread of its parent held.

use std::mem;
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use jitport_core::platform::Lanes;
use once_cell::race::OnceBox;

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
    /// What replaces this in a child. A `OnceLock` is itself a lock, which the next
    /// fork could copy while it is held.
    in_child: OnceBox<Self>,
}

impl<T: Default> PerProcess<T> {
    /// For a `static`, which is older than any fork.
    pub(crate) const fn for_static(value: T) -> Self {
        Self { generation: 0, value: Mutex::new(value), in_child: OnceBox::new() }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        if self.generation == generation() {
            lock(&self.value)
        } else {
            self.in_child.get_or_init(Box::default).lock()
        }
    }
}

impl<T: Default> Default for PerProcess<T> {
    fn default() -> Self {
        Self { generation: generation(), value: Mutex::default(), in_child: OnceBox::new() }
    }
}

impl<T: Default> Drop for PerProcess<T> {
    fn drop(&mut self) {
        if self.generation != generation() {
            mem::forget(mem::take(self.value.get_mut().unwrap_or_else(PoisonError::into_inner)));
        }
    }
}

/// A value under a lock that may be held for long, and which the child of a `fork` keeps unless it
/// was locked at that moment.
pub(crate) struct Inherited<T> {
    generation: u32,
    value: Mutex<T>,
    /// A child finds this out before any of its own threads takes the lock.
    was_locked_at_fork: PerProcess<Option<bool>>,
}

impl<T> Inherited<T> {
    pub(crate) fn new(value: T) -> Self {
        let was_locked_at_fork = PerProcess::default();
        Self { generation: generation(), value: Mutex::new(value), was_locked_at_fork }
    }

    /// `None` if the lock is held by a thread that this process lacks.
    pub(crate) fn lock(&self) -> Option<MutexGuard<'_, T>> {
        let is_locked = || matches!(self.value.try_lock(), Err(TryLockError::WouldBlock));
        let is_lost = self.generation != generation()
            && *self.was_locked_at_fork.lock().get_or_insert_with(is_locked);
        (!is_lost).then(|| lock(&self.value))
    }
}
