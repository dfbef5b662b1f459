//! A reference-counted value. `alloc`'s `Arc` needs a global allocator, and cannot report a
//! failure.

#![allow(unsafe_code, reason = "owns raw memory")]

use core::marker::PhantomData;
use core::ops::Deref;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{AcqRel, Relaxed};

use super::Boxed;
use crate::platform::{Platform, PlatformError};
use crate::sync::AtomicUsize;

/// `Arc`, on the core's allocator.
pub(crate) struct Shared<T, P: Platform>(NonNull<Counted<T, P>>, PhantomData<Counted<T, P>>);

struct Counted<T, P> {
    value: T,
    owners: AtomicUsize,
    platform: P,
}

// SAFETY: owners on any thread share the value, and the last of them drops it.
unsafe impl<T: Send + Sync, P: Platform> Send for Shared<T, P> {}
// SAFETY: the same, as a shared owner can be cloned.
unsafe impl<T: Send + Sync, P: Platform> Sync for Shared<T, P> {}

impl<T, P: Platform> Shared<T, P> {
    pub(crate) fn new(platform: &P, value: T) -> Result<Self, PlatformError> {
        let counted = Counted { value, owners: AtomicUsize::new(1), platform: platform.clone() };
        Ok(Self(Boxed::new(platform, counted)?.into_raw(), PhantomData))
    }

    fn counted(&self) -> &Counted<T, P> {
        // SAFETY: this owner is counted.
        unsafe { self.0.as_ref() }
    }
}

impl<T, P: Platform> Clone for Shared<T, P> {
    fn clone(&self) -> Self {
        let owners = self.counted().owners.fetch_add(1, Relaxed);
        // The clone is made before the check, so that a panic takes it off the count again.
        let clone = Self(self.0, PhantomData);
        assert!(owners < usize::MAX / 2, "too many handles were leaked");
        clone
    }
}

impl<T, P: Platform> Deref for Shared<T, P> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.counted().value
    }
}

impl<T, P: Platform> Drop for Shared<T, P> {
    fn drop(&mut self) {
        if self.counted().owners.fetch_sub(1, AcqRel) == 1 {
            // SAFETY: this was the last owner of what `new` boxed.
            drop(unsafe { Boxed::from_raw(self.0, self.counted().platform.clone()) });
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;
    use crate::platform::fake::Fake;

    #[test]
    fn a_clone_that_is_refused_brings_the_count_no_nearer_to_wrapping() {
        let shared = Shared::new(&Fake::with_page_size(4096), ()).unwrap();
        shared.counted().owners.store(usize::MAX / 2, Relaxed);
        assert!(catch_unwind(AssertUnwindSafe(|| shared.clone())).is_err());
        assert_eq!(shared.counted().owners.swap(1, Relaxed), usize::MAX / 2);
    }
}
