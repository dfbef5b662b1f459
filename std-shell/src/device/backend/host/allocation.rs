//! Aligned memory from the global allocator.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use crate::{Addr, PlatformError};

const NO_MEMORY: PlatformError =
    PlatformError::new("allocate", PlatformError::OUT_OF_MEMORY, "out of memory");

/// Uninitialised bytes, which are freed on drop.
pub(super) struct Allocation {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: an allocation owns its bytes, and never touches them.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    pub(super) fn new(len: u64, align: usize) -> Result<Self, PlatformError> {
        let len = usize::try_from(len.max(1)).map_err(|_| NO_MEMORY)?;
        let layout = Layout::from_size_align(len, align).map_err(|_| NO_MEMORY)?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) }).ok_or(NO_MEMORY)?;
        Ok(Self { start, layout })
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub(super) fn address(&self) -> Addr {
        Addr::from_ptr(self.start.as_ptr())
    }

    pub(super) fn len(&self) -> usize {
        self.layout.size()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
    }
}
