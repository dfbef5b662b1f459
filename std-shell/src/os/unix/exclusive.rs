//! Keeping every thread out of the heaps for a moment, with the locks that a fork takes.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::Duration;
use std::{array, thread};

use super::fork::{FORK_IS_WAITING, READERS, WRITER};
use super::shards::SHARDS;

const TIMEOUT_MILLIS: u32 = 2000;

/// Runs `operation` while no thread is inside a heap or forks. It gives up if one stays there, which
/// may be the caller's own if a debugger has made it call this.
pub(in crate::os) fn exclude_all<R>(operation: impl FnOnce() -> R) -> Option<R> {
    let mut millis_left = TIMEOUT_MILLIS;
    let _writer = lock_within(&WRITER, &mut millis_left)?;
    FORK_IS_WAITING.store(true, Relaxed);
    let readers: [_; SHARDS] =
        array::from_fn(|shard| lock_within(&READERS[shard].0, &mut millis_left));
    let outcome = readers.iter().all(Option::is_some).then(operation);
    FORK_IS_WAITING.store(false, Relaxed);
    outcome
}

fn lock_within<'a, T>(mutex: &'a Mutex<T>, millis_left: &mut u32) -> Option<MutexGuard<'a, T>> {
    loop {
        match mutex.try_lock() {
            Ok(guard) => return Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => *millis_left = millis_left.checked_sub(1)?,
        }
        thread::sleep(Duration::from_millis(1));
    }
}
