//! The descriptors that rings keep.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use jitport_core::ports::ring::RingError;

use super::fork::Origin;
use crate::os::Descriptor;

/// A [`Descriptor`] that a forked child can close but not use.
#[derive(Debug)]
pub(super) struct OwnDescriptor {
    descriptor: Descriptor,
    origin: Origin,
}

impl OwnDescriptor {
    pub(super) fn new(file: impl Into<OwnedFd>) -> io::Result<Self> {
        Ok(Self { descriptor: Descriptor::new(file)?, origin: Origin::here() })
    }

    /// This costs a system call. Ask again after anything that waits.
    pub(super) fn get(&self) -> Result<BorrowedFd<'_>, RingError> {
        self.origin.check()?;
        self.descriptor.get().map_err(|_| RingError::LostDescriptor)
    }

    /// [`get`](Self::get), for callers that return an [`io::Error`].
    pub(super) fn for_io(&self) -> io::Result<BorrowedFd<'_>> {
        self.get().map_err(io::Error::other)
    }
}
