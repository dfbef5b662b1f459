//! One value that never moves.

#![allow(unsafe_code, reason = "owns raw memory")]

use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use core::ptr::{self, NonNull};

#[cfg(feature = "runtime")]
use intrusive_collections::UnsafeRef;

use crate::platform::{Platform, PlatformError, records};

/// `Box`, on the core's allocator.
pub(crate) struct Boxed<T: ?Sized, P: Platform> {
    value: NonNull<T>,
    platform: P,
    owns: PhantomData<T>,
}

// SAFETY: the box is the only owner of its value.
unsafe impl<T: ?Sized + Send, P: Platform> Send for Boxed<T, P> {}
// SAFETY: a shared box gives only shared access to its value.
unsafe impl<T: ?Sized + Sync, P: Platform> Sync for Boxed<T, P> {}

impl<T, P: Platform> Boxed<T, P> {
    pub(crate) fn new(platform: &P, value: T) -> Result<Self, PlatformError> {
        const { assert!(align_of::<T>() <= records::MAX_ALIGN) };
        let block = records::allocate(platform, size_of::<T>().max(align_of::<T>()))?.cast::<T>();
        // SAFETY: the block is new, and fits a `T`.
        unsafe { block.write(value) };
        Ok(Self { value: block, platform: platform.clone(), owns: PhantomData })
    }

    pub(crate) fn platform(&self) -> &P {
        &self.platform
    }

    /// Gives up the box, and leaves the value in place.
    pub(crate) fn into_raw(self) -> NonNull<T> {
        let this = ManuallyDrop::new(self);
        // SAFETY: `this` is not dropped, so the platform is moved out once.
        drop(unsafe { ptr::read(&this.platform) });
        this.value
    }

    /// # Safety
    ///
    /// `value` came from [`into_raw`](Self::into_raw) of a box on `platform`, and has no other
    /// user.
    pub(crate) unsafe fn from_raw(value: NonNull<T>, platform: P) -> Self {
        Self { value, platform, owns: PhantomData }
    }

    /// Gives up the box, for an intrusive list to link the value.
    #[cfg(feature = "runtime")]
    pub(crate) fn into_unsafe_ref(self) -> UnsafeRef<T> {
        // SAFETY: the value stays in place until `from_unsafe_ref`, whose caller has the only
        // pointer.
        unsafe { UnsafeRef::from_raw(self.into_raw().as_ptr()) }
    }

    /// # Safety
    ///
    /// `value` came from [`into_unsafe_ref`](Self::into_unsafe_ref) of a box on `platform`, and has
    /// no other user.
    #[cfg(feature = "runtime")]
    pub(crate) unsafe fn from_unsafe_ref(value: UnsafeRef<T>, platform: &P) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            Self::from_raw(NonNull::new_unchecked(UnsafeRef::into_raw(value)), platform.clone())
        }
    }

    /// Turns the box into one of a trait object.
    ///
    /// # Safety
    ///
    /// `coerce` is `|value| value`.
    pub(crate) unsafe fn unsize<U: ?Sized>(
        self,
        coerce: fn(NonNull<T>) -> NonNull<U>,
    ) -> Boxed<U, P> {
        let this = ManuallyDrop::new(self);
        // SAFETY: `this` is not dropped, so the platform is moved out once.
        let platform = unsafe { ptr::read(&this.platform) };
        Boxed { value: coerce(this.value), platform, owns: PhantomData }
    }
}

impl<T: ?Sized, P: Platform> Deref for Boxed<T, P> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the box owns a live value.
        unsafe { self.value.as_ref() }
    }
}

impl<T: ?Sized, P: Platform> DerefMut for Boxed<T, P> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the box owns a live value, and is borrowed exclusively.
        unsafe { self.value.as_mut() }
    }
}

impl<T: ?Sized, P: Platform> Drop for Boxed<T, P> {
    fn drop(&mut self) {
        let len = size_of_val::<T>(self).max(align_of_val::<T>(self));
        let _block = Block { start: self.value.cast(), len, platform: &self.platform };
        // SAFETY: the value is live.
        unsafe { self.value.drop_in_place() };
    }
}

/// Frees a box's memory, even if dropping its value panics.
struct Block<'a, P: Platform> {
    start: NonNull<u8>,
    len: usize,
    platform: &'a P,
}

impl<P: Platform> Drop for Block<'_, P> {
    fn drop(&mut self) {
        // SAFETY: `Boxed::new` allocated it with this length, and the value is gone.
        unsafe { records::free(self.platform, self.start, self.len) }
    }
}
