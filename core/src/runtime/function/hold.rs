//! Counted references to a function. The count is that of its group, and is kept by the leader.

use core::fmt;
use core::mem::ManuallyDrop;
use core::ops::Deref;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Form, Function, Record};
use crate::platform::RuntimePlatform;
use crate::runtime::reclaim;

/// The count of a group that is about to be freed, and can gain no hold.
pub(crate) const DEAD: usize = usize::MAX;

/// Keeps a function from being reclaimed, even after it is retired. Dropping a hold does not retire
/// the function.
pub struct Hold<P: RuntimePlatform>(NonNull<Function<P>>);

// SAFETY: a hold gives only shared access to a function, which any thread may free.
unsafe impl<P: RuntimePlatform> Send for Hold<P> {}
// SAFETY: the same.
unsafe impl<P: RuntimePlatform> Sync for Hold<P> {}

impl<P: RuntimePlatform> Function<P> {
    /// A new hold on it, or `None` if it is about to be freed. Only a
    /// [`Lookup`](crate::runtime::Lookup) can still find such a function.
    ///
    /// The first hold on a function of a batch allocates, and is also `None` if that fails.
    pub fn hold(&self) -> Option<Hold<P>> {
        if let Form::Batch(batch) = self.form() {
            batch.record().ok()?;
        }
        self.add_holds(1).then(|| Hold(self.into()))
    }

    /// Adds `count` holds, which is not zero, unless its group is [`DEAD`].
    pub(crate) fn add_holds(&self, count: usize) -> bool {
        let more = |holds: usize| {
            assert!(holds == DEAD || holds < usize::MAX / 2, "too many holds were leaked");
            // This overflows for `DEAD`, which refuses the holds.
            holds.checked_add(count)
        };
        self.leader().lifecycle.holds.fetch_update(Acquire, Relaxed, more).is_ok()
    }

    /// The record that counts its holds. If it is in a batch, that has been given a record.
    #[inline]
    pub(super) fn leader(&self) -> &Record<P> {
        match self.form() {
            Form::Record(record) => record.leader(),
            Form::Batch(batch) => batch.record_if_made().expect("a hold makes the record"),
        }
    }
}

impl<P: RuntimePlatform> Hold<P> {
    /// The start of its code as a function pointer of type `F`.
    ///
    /// # Safety
    ///
    /// The code starts with a function of type `F`. The pointer is called only while the function
    /// has a hold, or under a [`Guard`](crate::runtime::Guard) that existed while it had one. Code
    /// that calls through an entry cell or reads an inline cache always needs a guard.
    pub unsafe fn entry<F: Copy>(&self) -> F {
        // SAFETY: the caller's promise.
        unsafe { self.code().start().as_entry() }
    }

    /// # Safety
    ///
    /// The caller has one of the holds that are counted for `function`, and gives it up.
    #[inline]
    pub(crate) unsafe fn from_raw(function: NonNull<Function<P>>) -> Self {
        Self(function)
    }

    #[inline]
    pub(crate) fn into_raw(self) -> NonNull<Function<P>> {
        ManuallyDrop::new(self).0
    }

    /// Drops `count` holds at once. It takes a pointer because another thread may free the function
    /// before it returns.
    ///
    /// # Safety
    ///
    /// The caller has that many holds on `function`, and gives them up.
    pub(crate) unsafe fn release(function: NonNull<Function<P>>, count: usize) {
        // The count may reach zero only under the lock, which queues the group in the same step.
        let fewer = |holds: usize| (holds > count).then(|| holds - count);
        // SAFETY: the holds keep the function until they are released.
        unsafe {
            let holds = &function.as_ref().leader().lifecycle.holds;
            if holds.fetch_update(Release, Relaxed, fewer).is_err() {
                Self::release_last(function, count);
            }
        }
    }

    /// # Safety
    ///
    /// As for [`release`](Self::release).
    #[cold]
    unsafe fn release_last(function: NonNull<Function<P>>, count: usize) {
        // SAFETY: the holds keep the function. Once the lock is released only the clone is used.
        let runtime = unsafe { function.as_ref() }.runtime().clone();
        let must_collect = runtime.locked(|state| {
            // SAFETY: the caller's promise.
            unsafe { state.queues.release_holds(function.as_ref().leader(), count) };
            state.queues.claim_collection()
        });
        if must_collect {
            reclaim::collect(&runtime);
        }
    }
}

impl<P: RuntimePlatform> Deref for Hold<P> {
    type Target = Function<P>;

    #[inline]
    fn deref(&self) -> &Function<P> {
        // SAFETY: a group with a hold is not freed.
        unsafe { self.0.as_ref() }
    }
}

impl<P: RuntimePlatform> Clone for Hold<P> {
    fn clone(&self) -> Self {
        self.hold().expect("a group with a hold is not dead")
    }
}

impl<P: RuntimePlatform> Drop for Hold<P> {
    fn drop(&mut self) {
        // SAFETY: this is one hold, and it ends here.
        unsafe { Self::release(self.0, 1) }
    }
}

impl<P: RuntimePlatform> fmt::Debug for Hold<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
