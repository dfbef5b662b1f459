//! Finds the calling thread's [`Thread`] handle for `Runtime::enter`, and registers one if need be.
//!
//! A thread has one handle for each runtime that it has entered. The one that it used last is in
//! `LATEST`, which is all that the fast path reads, and the rest are in `OTHERS`.

#![allow(
    unsafe_code,
    reason = "updating the `RefCell`'s flag would add a fifth to the time to enter"
)]

use std::cell::RefCell;
use std::mem::{self, ManuallyDrop};

use jitport_core::runtime::{Runtime, Thread};

use super::{Guard, RuntimeError};
use crate::Os;

thread_local! {
    /// It has no destructor, so reading it needs no check of whether it has been destroyed.
    static LATEST: RefCell<ManuallyDrop<Option<Thread<Os>>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
    static OTHERS: RefCell<Others> = const { RefCell::new(Others(Vec::new())) };
}

/// Its destructor runs when the thread ends, and drops the handle in `LATEST` too.
struct Others(Vec<Thread<Os>>);

impl Drop for Others {
    fn drop(&mut self) {
        replace_latest(None);
    }
}

#[inline(always)]
pub(super) fn enter(runtime: &Runtime<Os>) -> Result<Guard<'_>, RuntimeError> {
    let guard = LATEST.with(|latest| {
        // SAFETY: `enter_as` calls nothing that could change the handle.
        runtime.enter_as(unsafe { latest.try_borrow_unguarded() }.ok()?.as_ref()?)
    });
    guard.map_or_else(|| enter_slow(runtime), Ok)
}

#[cold]
fn enter_slow(runtime: &Runtime<Os>) -> Result<Guard<'_>, RuntimeError> {
    let known = OTHERS.try_with(|others| {
        let Others(handles) = &mut *others.borrow_mut();
        handles.retain(|handle| !handle.is_stale());
        let (at, guard) =
            handles.iter().enumerate().find_map(|(at, it)| Some((at, runtime.enter_as(it)?)))?;
        Some((handles.swap_remove(at), guard))
    });
    let (handle, guard) = match known {
        Ok(Some(known)) => known,
        _ => {
            let handle = runtime.register_thread()?;
            let guard = runtime.enter_as(&handle).expect("the handle is this runtime's");
            (handle, guard)
        }
    };
    // If the thread is ending and `OTHERS` is gone, `handle` is dropped here. The guard stays
    // valid, and frees the registration when it is dropped.
    let _ = OTHERS.try_with(|others| others.borrow_mut().0.extend(replace_latest(Some(handle))));
    Ok(guard)
}

fn replace_latest(handle: Option<Thread<Os>>) -> Option<Thread<Os>> {
    LATEST.with_borrow_mut(|latest| mem::replace(&mut **latest, handle))
}
