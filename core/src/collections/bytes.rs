//! Owned bytes.

use core::fmt;
use core::ops::{Deref, DerefMut};

use super::List;
use crate::platform::{Platform, PlatformError};

/// Growable bytes on the core's allocator.
pub struct Bytes<P: Platform>(pub(crate) List<u8, P>);

impl<P: Platform> Bytes<P> {
    /// No bytes. This allocates nothing.
    pub fn new(platform: &P) -> Self {
        Self(List::new(platform))
    }

    /// A copy of `bytes`.
    pub fn copy_of(platform: &P, bytes: &[u8]) -> Result<Self, PlatformError> {
        let mut copy = Self::new(platform);
        copy.extend_from_slice(bytes)?;
        Ok(copy)
    }

    /// Appends all of `more`, or nothing.
    pub fn extend_from_slice(&mut self, more: &[u8]) -> Result<(), PlatformError> {
        self.0.extend_from_slice(more)
    }
}

impl<P: Platform> Deref for Bytes<P> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl<P: Platform> DerefMut for Bytes<P> {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl<P: Platform> fmt::Debug for Bytes<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "b\"{}\"", self.escape_ascii())
    }
}
