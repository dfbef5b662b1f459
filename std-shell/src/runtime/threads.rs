//! Finds the calling thread's [`Thread`] handle for `Runtime::enter`, and registers one if need be.
//!
//! A thread has one handle for each runtime that it has entered. The one that it used last is in
//! `LATEST`, which is all that the fast path reads, and the rest are in `OTHERS`.

#![allow(
    unsafe_code,
    reason = "updating the `RefCell`'s flag would add a fifth to the time to enter"
)]

use std::cell::{Cell, RefCell};
use std::mem::{self, ManuallyDrop};

use jitport_core::runtime::{Runtime, Thread};

use super::{Guard, RuntimeError};
use crate::Os;

thread_local! {
    /// It has no destructor, so reading it needs no check of whether it has been destroyed.
    static LATEST: RefCell<ManuallyDrop<Option<Thread<Os>>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
    static OTHERS: RefCell<Others> = const { RefCell::new(Others(Vec::new())) };
    /// If this is false, no handle in `OTHERS` has a guard.
    static OTHERS_MAY_HAVE_GUARDS: Cell<bool> = const { Cell::new(false) };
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
    let _ = OTHERS.try_with(|others| {
        if let Some(displaced) = replace_latest(Some(handle)) {
            OTHERS_MAY_HAVE_GUARDS.set(OTHERS_MAY_HAVE_GUARDS.get() || displaced.guards() > 0);
            others.borrow_mut().0.push(displaced);
        }
    });
    Ok(guard)
}

fn replace_latest(handle: Option<Thread<Os>>) -> Option<Thread<Os>> {
    LATEST.with_borrow_mut(|latest| mem::replace(&mut **latest, handle))
}

/// How many guards each of this thread's handles had at one moment, by the handle's id.
#[cfg(all(target_os = "linux", feature = "traps"))]
pub(crate) struct GuardCounts {
    latest: (usize, usize),
    /// Only those that had any.
    others: Vec<(usize, usize)>,
}

#[cfg(all(target_os = "linux", feature = "traps"))]
impl GuardCounts {
    #[inline]
    pub(crate) fn now() -> Self {
        let latest = LATEST.with(|latest| {
            // SAFETY: nothing here could change the handle.
            unsafe { latest.try_borrow_unguarded() }.ok()?.as_ref().map(Self::count)
        });
        let others = if OTHERS_MAY_HAVE_GUARDS.get() { Self::count_others() } else { Vec::new() };
        Self { latest: latest.unwrap_or_default(), others }
    }

    /// When the result is dropped, it releases the guards that have been added since.
    ///
    /// # Safety
    ///
    /// Those guards will never be used or dropped.
    pub(crate) unsafe fn release_newer_on_drop(self) -> impl Drop {
        struct Release(GuardCounts);
        impl Drop for Release {
            fn drop(&mut self) {
                // Dropping a guard can run the language's hooks, which may enter a runtime. So the
                // handles are not borrowed meanwhile.
                while let Some(guard) = self.0.newer_guard() {
                    drop(guard);
                }
            }
        }
        Release(self)
    }

    #[inline]
    fn count(handle: &Thread<Os>) -> (usize, usize) {
        (handle.id(), handle.guards())
    }

    #[cold]
    fn count_others() -> Vec<(usize, usize)> {
        let counts = OTHERS.try_with(|others| {
            others.borrow().0.iter().map(Self::count).filter(|&(_, guards)| guards > 0).collect()
        });
        let counts: Vec<_> = counts.unwrap_or_default();
        OTHERS_MAY_HAVE_GUARDS.set(!counts.is_empty());
        counts
    }

    fn newer_guard(&self) -> Option<Guard<'static>> {
        let recover = |handle: &Thread<Os>| {
            let before = self.others.iter().chain([&self.latest]).find(|it| it.0 == handle.id());
            // A handle is stale if a guard was leaked and its runtime then dropped.
            let has_newer = handle.guards() > before.map_or(0, |it| it.1) && !handle.is_stale();
            // SAFETY: the promise to `release_newer_on_drop`.
            has_newer.then(|| unsafe { handle.recover_guard() })
        };
        let of_others = || OTHERS.try_with(|others| others.borrow().0.iter().find_map(recover));
        LATEST.with_borrow(|latest| recover(latest.as_ref()?)).or_else(|| of_others().ok()?)
    }
}
