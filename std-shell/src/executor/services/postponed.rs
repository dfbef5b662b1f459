//! Leaving freed code mapped while the process may be about to exit.
//!
//! A controller frees a program's code and then disconnects. But a shared library's threads and
//! destructors may call that code until the process is gone, as they could natively. So in an
//! executor that owns its process, such a free does everything except change the pages. Those
//! changes are queued, and are made before the next use of any slab, if one ever comes.
//!
//! With no library that could tell, a small slab's release is queued too, only until [`after_reply`].

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use jitport_core::platform::PlatformError;

use super::after_reply;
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

/// Runs `free`, and queues its changes to pages if they should wait.
pub(super) fn during_free<R>(is_small_slab: bool, free: impl FnOnce() -> R) -> R {
    let has_libraries = MAY_USE_LIBRARIES.load(Relaxed);
    let until_use = has_libraries && MAIN_HAS_RETURNED.load(Relaxed) && Descriptor::is_keeping();
    let until_reply = !has_libraries && is_small_slab && after_reply::is_possible();
    IS_POSTPONING.set(until_use || until_reply);
    let outcome = free();
    IS_POSTPONING.set(false);
    if until_reply {
        after_reply::add(catch_up);
    }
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
    // A dealloc action may load code, whose pages cannot wait.
    IS_POSTPONING.set(false);
    lock(&QUEUE).drain(..).for_each(|change| change().unwrap_or_else(log_error));
}
