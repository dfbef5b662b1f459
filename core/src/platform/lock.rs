//! Mutual exclusion, as the host does it.

use spin::mutex::SpinMutex;

/// A lock around a `T`. The core never runs its user's code while it holds one.
///
/// # Safety
///
/// Calls of [`with`](Self::with) on one lock never overlap, and each sees what the last wrote.
pub unsafe trait Lock<T>: Send + Sync {
    /// An unlocked lock.
    fn new(value: T) -> Self;

    /// Runs `f` with the lock held.
    fn with<R>(&self, f: impl FnOnce(&mut T) -> R) -> R;
}

/// The lock for hosts that cannot put a thread to sleep.
#[derive(Debug)]
pub struct SpinLock<T>(SpinMutex<T>);

impl<T> SpinLock<T> {
    /// An unlocked lock.
    pub const fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }
}

// SAFETY: the guard is held for the whole of `f`.
unsafe impl<T: Send> Lock<T> for SpinLock<T> {
    fn new(value: T) -> Self {
        Self::new(value)
    }

    fn with<R>(&self, f: impl FnOnce(&mut T) -> R) -> R {
        f(&mut self.0.lock())
    }
}
