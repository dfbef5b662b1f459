//! The locks and the thread of an `AsyncClient`. The loom models replace this file.

pub(super) use std::sync::atomic::AtomicBool;
pub(super) use std::sync::{Condvar, Mutex};
use std::{io, thread};

pub(super) use crate::os::lock;
use crate::signals::with_signals_blocked;

pub(super) fn spawn(run: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let thread = thread::Builder::new().name("jitport-ring".into());
    with_signals_blocked(|| thread.spawn(run)).map(drop)
}
