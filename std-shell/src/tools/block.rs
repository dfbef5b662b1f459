//! A block of a heap that tools know of for as long as it lives.

use std::ops::Deref;

use jitport_core::platform::PlatformError;

use super::{Listing, Observer, Registration, Tools};
use crate::heap::Block;

/// A [`Block`] with a name and an unwind table. Dropping it takes them from the tools, and then
/// frees the block.
#[derive(Debug)]
#[must_use]
pub struct RegisteredBlock<'heap> {
    // Fields are dropped in this order.
    _registration: Registration,
    block: Block<'heap>,
}

impl Tools {
    /// Makes `block` known to the tools until it is freed. `unwind_table` is as in a [`Listing`].
    ///
    /// # Errors
    ///
    /// If the table is malformed, or a file for perf cannot be written. The block is then freed.
    ///
    /// # Safety
    ///
    /// `unwind_table` is empty, or truly describes the block, all of which is readable.
    pub unsafe fn register_block<'heap>(
        &self,
        block: Block<'heap>,
        name: &str,
        unwind_table: &[u8],
    ) -> Result<RegisteredBlock<'heap>, PlatformError> {
        // SAFETY: the caller's promise, and the block outlives the registration.
        let _registration =
            unsafe { self.register(&Listing::new(name, block.span(), unwind_table)) }?;
        Ok(RegisteredBlock { _registration, block })
    }
}

impl<'heap> Deref for RegisteredBlock<'heap> {
    type Target = Block<'heap>;

    fn deref(&self) -> &Block<'heap> {
        &self.block
    }
}
