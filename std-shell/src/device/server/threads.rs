//! The threads, locks and clock that the [worker](super::worker) uses. The loom models compile the
//! worker against their own version of this file.

pub(super) use std::sync::atomic::AtomicBool;
pub(super) use std::sync::{Condvar, Mutex, mpsc};
pub(super) use std::thread::JoinHandle;

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, process, thread};

use jitport_core::platform::PlatformError;
use rustix::io::Errno;

pub(super) use crate::clock::now;
pub(super) use crate::os::{lock, tsan};
use crate::signals::{Mask, with_signals_blocked};
pub(super) use crate::spin::Spinner;

/// As much as a main thread has, since handlers may be foreign code.
const STACK_LEN: usize = 8 << 20;

thread_local! {
    /// On a thread from [`spawn_named`], the signal mask of the program's thread that started it.
    static PROGRAM_MASK: Cell<Option<Mask>> = const { Cell::new(None) };
}

pub(super) fn wait<T>(condvar: &Condvar, guard: MutexGuard<'_, T>, timeout: Duration) {
    drop(condvar.wait_timeout(guard, timeout).unwrap_or_else(PoisonError::into_inner));
}

/// Starts the server's thread. A panic that escapes aborts, or devices would wait for ever.
pub(super) fn spawn(run: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, PlatformError> {
    let run = || panic::catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| process::abort());
    spawn_named("jitport-device", run).map_err(|error| {
        let code = error.raw_os_error().unwrap_or(Errno::AGAIN.raw_os_error());
        PlatformError::new("pthread_create", code, "the server's thread could not be started")
    })
}

/// Starts a thread that blocks the signals which the program expects on its own threads.
pub(crate) fn spawn_named(
    name: &str,
    run: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let mask = PROGRAM_MASK.get().unwrap_or_else(Mask::current);
    let builder = thread::Builder::new().name(name.into()).stack_size(STACK_LEN);
    with_signals_blocked(|| {
        builder.spawn(move || {
            PROGRAM_MASK.set(Some(mask));
            run();
        })
    })
}

/// Runs `body` with the signal mask that the program gave to the thread that started this one. A
/// process that `body` starts inherits the mask, and must not find every signal blocked.
pub(crate) fn with_program_signals<R>(body: impl FnOnce() -> R) -> R {
    match PROGRAM_MASK.get() {
        Some(mask) => mask.around(body),
        None => body(),
    }
}
