//! Keeping a value out of its neighbours' cache lines.

use core::ops::Deref;

/// A value in cache lines of its own.
#[repr(align(64))]
pub(crate) struct Apart<T>(pub(crate) T);

impl<T> Deref for Apart<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}
