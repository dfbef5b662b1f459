//! Leaving freed code mapped while the process may be about to exit.
//!
//! A controller frees a program's code and then disconnects. But a shared library's threads and
//! destructors may call that code until the process is gone, as they could natively. So in an
//! executor that owns its process, such a free does everything except change the pages. Those
//! changes are queued, and are made before the next use of any slab, if one ever comes.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use jitport_core::platform::PlatformError;

use crate::diagnostics::log_error;
use crate::os::{Descriptor, lock};

type Change = Box<dyn FnOnce() -> Result<(), PlatformError> + Send>;

static QUEUE: Mutex<Vec<Change>> = Mutex::new(Vec::new());

/// The controller has opened a library, or JIT'd code imports `dlopen`.
pub(super) static MAY_USE_LIBRARIES: AtomicBool = AtomicBool::new(false);
pub(in crate::executor) static MAIN_HAS_RETURNED: AtomicBool = AtomicBool::new(false);
/// The connection has ended, and the process is the executor's own.
pub(in crate::executor) static IS_EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_POSTPONING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `free`, and queues its changes to pages if it may be the end of a program with libraries.
pub(super) fn during_free<R>(free: impl FnOnce() -> R) -> R {
    let may_be_called = MAIN_HAS_RETURNED.load(Relaxed) && MAY_USE_LIBRARIES.load(Relaxed);
    IS_POSTPONING.set(may_be_called && Descriptor::is_keeping());
    let outcome = free();
    IS_POSTPONING.set(false);
    outcome
}

/// Queues a change to a slab's pages, or makes it after those that are queued.
pub(super) fn apply(
    change: impl FnOnce() -> Result<(), PlatformError> + Send + 'static,
) -> Result<(), PlatformError> {
    if IS_POSTPONING.get() || IS_EXITING.load(Relaxed) {
        lock(&QUEUE).push(Box::new(change));
        return Ok(());
    }
    catch_up();
    change()
}

/// Makes the queued changes. The lock is held meanwhile, so that no later change overtakes them.
pub(super) fn catch_up() {
    lock(&QUEUE).drain(..).for_each(|change| change().unwrap_or_else(log_error));
}
