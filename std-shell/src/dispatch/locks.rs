//! `std`'s locks, made visible to ThreadSanitizer.
//!
//! A C program may be built with it and link a library that is not. It then sees our `memcpy` and
//! `free` but not our futexes, and would take a call that passes between threads for a race.

pub(super) use std::sync::{Condvar, Mutex};

use std::ops::{Deref, DerefMut};
use std::sync::{self, PoisonError};
use std::time::Duration;

use crate::os::tsan;

pub(super) struct MutexGuard<'a, T> {
    /// Tells the sanitizer of the unlock. It is dropped first, while the lock is still held.
    unlocking: Unlocking<'a, T>,
    guard: sync::MutexGuard<'a, T>,
}

struct Unlocking<'a, T>(&'a Mutex<T>);

impl<T> Drop for Unlocking<'_, T> {
    fn drop(&mut self) {
        tsan::happens_before(self.0);
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    let guard = mutex.lock().unwrap_or_else(PoisonError::into_inner);
    tsan::happens_after(mutex);
    MutexGuard { unlocking: Unlocking(mutex), guard }
}

pub(super) fn wait<'a, T>(
    condvar: &Condvar,
    MutexGuard { unlocking, guard }: MutexGuard<'a, T>,
    timeout: Option<Duration>,
) -> MutexGuard<'a, T> {
    tsan::happens_before(unlocking.0);
    let guard = match timeout {
        None => condvar.wait(guard).unwrap_or_else(PoisonError::into_inner),
        Some(timeout) => {
            condvar.wait_timeout(guard, timeout).unwrap_or_else(PoisonError::into_inner).0
        }
    };
    tsan::happens_after(unlocking.0);
    MutexGuard { unlocking, guard }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}
