//! Each thread's [`Thread`] handles, one for each runtime that it has entered.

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
    /// The handle that was used last. It has no destructor, so reading it needs no check of its
    /// state.
    static LATEST: RefCell<ManuallyDrop<Option<Thread<Os>>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
    static EARLIER: RefCell<Earlier> = const { RefCell::new(Earlier(Vec::new())) };
}

/// The other handles. When the thread ends, this drops the latest too.
struct Earlier(Vec<Thread<Os>>);

impl Drop for Earlier {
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
    let known = EARLIER.try_with(|earlier| {
        let Earlier(handles) = &mut *earlier.borrow_mut();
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
    // If the thread is ending and its thread-locals are gone, the guard frees the registration.
    let _ = EARLIER.try_with(|earlier| earlier.borrow_mut().0.extend(replace_latest(Some(handle))));
    Ok(guard)
}

fn replace_latest(handle: Option<Thread<Os>>) -> Option<Thread<Os>> {
    LATEST.with_borrow_mut(|latest| mem::replace(&mut **latest, handle))
}
