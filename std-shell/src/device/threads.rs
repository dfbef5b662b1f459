//! What the [worker](super::worker) needs of the host. The loom models replace this file.

pub(super) use std::sync::atomic::AtomicBool;
pub(super) use std::sync::{Condvar, Mutex, mpsc};
pub(super) use std::thread::JoinHandle;

use std::panic::{self, AssertUnwindSafe};
use std::sync::{MutexGuard, PoisonError};
use std::time::Duration;
use std::{process, thread};

use jitport_core::platform::PlatformError;
use rustix::io::Errno;

pub(super) use crate::os::lock;
pub(super) use crate::ring::now;
pub(super) use crate::spin::Spinner;

/// As much as a main thread has, since handlers may be foreign code.
const STACK_LEN: usize = 8 << 20;

pub(super) fn wait<T>(condvar: &Condvar, guard: MutexGuard<'_, T>, timeout: Duration) {
    drop(condvar.wait_timeout(guard, timeout).unwrap_or_else(PoisonError::into_inner));
}

/// Starts the server's thread. A panic that escapes aborts, or devices would wait for ever.
pub(super) fn spawn(run: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, PlatformError> {
    let run = || panic::catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| process::abort());
    let builder = thread::Builder::new().name("jitport-device".into()).stack_size(STACK_LEN);
    builder.spawn(run).map_err(|error| {
        let code = error.raw_os_error().unwrap_or(Errno::AGAIN.raw_os_error());
        PlatformError::new("pthread_create", code, "the server's thread could not be started")
    })
}
