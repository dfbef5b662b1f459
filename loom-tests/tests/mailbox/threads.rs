//! The worker's threads and locks, on loom's. No time passes, so a sleep that misses its ring is a
//! deadlock.

use std::time::Duration;

pub(super) use jitport::internal as tsan;
use jitport_core::platform::PlatformError;
pub(super) use loom::sync::atomic::AtomicBool;
pub(super) use loom::sync::{Condvar, Mutex, mpsc};
pub(super) use loom::thread::JoinHandle;
use loom::{sync::MutexGuard, thread};

/// Longer than any polling interval.
const LONG: Duration = Duration::from_millis(100);

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

pub(super) fn now() -> Duration {
    Duration::ZERO
}

/// A short wait ends once another thread has run.
pub(super) fn wait<T>(condvar: &Condvar, guard: MutexGuard<'_, T>, timeout: Duration) {
    if timeout < LONG {
        drop(guard);
        thread::yield_now();
    } else {
        drop(condvar.wait(guard));
    }
}

pub(super) fn spawn(run: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, PlatformError> {
    Ok(thread::Builder::new().stack_size(1 << 16).spawn(run).unwrap())
}

#[derive(Default)]
pub(super) struct Spinner(());

impl Spinner {
    pub(super) fn spin(&self, _ready: impl FnMut() -> bool) -> bool {
        false
    }
}
