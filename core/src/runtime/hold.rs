//! Counted references to functions (R2).

use core::fmt;
use core::ops::Deref;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Function;
use crate::platform::RuntimePlatform;

/// The count of a group that can gain no hold (R4).
pub(super) const DOOMED: usize = usize::MAX;

/// Keeps a function from being reclaimed, even after it is retired. Dropping a hold does not retire
/// the function.
pub struct Hold<P: RuntimePlatform>(NonNull<Function<P>>);

// SAFETY: a hold gives only shared access to a function, which any thread may free.
unsafe impl<P: RuntimePlatform> Send for Hold<P> {}
// SAFETY: the same.
unsafe impl<P: RuntimePlatform> Sync for Hold<P> {}

impl<P: RuntimePlatform> Function<P> {
    /// A hold on it. That fails only if a [`Lookup`](super::Lookup) found it when it was retired and
    /// no thread could be running it.
    pub fn hold(&self) -> Option<Hold<P>> {
        let more = |holds: usize| {
            assert!(holds == DOOMED || holds < usize::MAX / 2, "too many holds were leaked");
            holds.checked_add(1)
        };
        self.leader().tenure.holds.fetch_update(Acquire, Relaxed, more).ok()?;
        Some(Hold(self.into()))
    }
}

impl<P: RuntimePlatform> Hold<P> {
    /// # Safety
    ///
    /// The caller has one of the holds that are counted for `function`, and gives it up.
    #[inline]
    pub(super) unsafe fn from_raw(function: NonNull<Function<P>>) -> Self {
        Self(function)
    }

    #[inline]
    pub(super) fn into_raw(self) -> NonNull<Function<P>> {
        core::mem::ManuallyDrop::new(self).0
    }

    /// The start of its code as a function pointer of type `F`.
    ///
    /// # Safety
    ///
    /// The code starts with a function of type `F`. That is only called while the function has a
    /// hold, or under a [`Guard`](super::Guard) from when it had one. Code that calls through
    /// an entry cell or reads an inline cache runs under a guard in any case.
    pub unsafe fn entry<F: Copy>(&self) -> F {
        // SAFETY: the caller's promise.
        unsafe { self.code.start().as_entry() }
    }

    #[cold]
    fn drop_last(&mut self) {
        // Once the count is zero, another thread may free the function and its share of the hub.
        let hub = self.hub.clone();
        let leader = self.leader_ptr();
        // SAFETY: this hold is counted, and ends here.
        let must_sweep = hub.locked(|books| unsafe {
            books.lifetimes.let_go(leader, &hub.epoch);
            books.lifetimes.claim_sweep()
        });
        if must_sweep {
            hub.sweep();
        }
    }
}

impl<P: RuntimePlatform> Deref for Hold<P> {
    type Target = Function<P>;

    #[inline]
    fn deref(&self) -> &Function<P> {
        // SAFETY: a group with a hold is not doomed.
        unsafe { self.0.as_ref() }
    }
}

impl<P: RuntimePlatform> Clone for Hold<P> {
    fn clone(&self) -> Self {
        self.hold().expect("a group with a hold is not doomed")
    }
}

impl<P: RuntimePlatform> Drop for Hold<P> {
    fn drop(&mut self) {
        let fewer = |holds: usize| (holds > 1).then(|| holds - 1);
        if self.leader().tenure.holds.fetch_update(Release, Relaxed, fewer).is_err() {
            self.drop_last();
        }
    }
}

impl<P: RuntimePlatform> fmt::Debug for Hold<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
