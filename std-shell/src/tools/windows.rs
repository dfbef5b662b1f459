//! Registering a listing's function table with Windows.

use jitport_core::platform::PlatformError;
use windows_sys::Win32::Foundation::{ERROR_INVALID_PARAMETER, ERROR_NOT_ENOUGH_MEMORY};

use super::function_table::{self, Function};
use super::{Listing, Tools, bytes_of};

const WHAT: &str = "registering a function table";

/// A function table that Windows has until it is dropped.
pub(super) struct Known(Vec<Function>);

impl Known {
    /// # Safety
    ///
    /// As for [`Observer::register`](super::Observer::register).
    pub(super) unsafe fn add(
        tools: Tools,
        listing: &Listing<'_>,
    ) -> Result<Option<Self>, PlatformError> {
        if !tools.unwinder || listing.unwind_table.is_empty() {
            return Ok(None);
        }
        let invalid = |reason| PlatformError::new(WHAT, ERROR_INVALID_PARAMETER as i32, reason);
        if cfg!(not(target_arch = "x86_64")) {
            return Err(invalid("only x86-64 tables are known"));
        }
        // SAFETY: a listing's code is readable.
        let code = unsafe { bytes_of(listing.code) };
        let table = function_table::checked(listing.unwind_table, code).map_err(invalid)?;
        #[cfg(target_arch = "x86_64")]
        {
            use windows_sys::Win32::System::Diagnostics::Debug::RtlAddFunctionTable;
            let (count, base) = (table.len() as u32, listing.code.start().get());
            // SAFETY: the caller promises that the table is correct, and `drop` removes it.
            if !unsafe { RtlAddFunctionTable(table.as_ptr().cast(), count, base) } {
                let code = ERROR_NOT_ENOUGH_MEMORY as i32;
                return Err(PlatformError::out_of_memory(WHAT, code, "Windows refused it"));
            }
        }
        Ok(Some(Self(table)))
    }

    #[allow(clippy::unused_self, reason = "on Linux it depends on the value")]
    pub(super) fn tools(&self) -> Tools {
        Tools::new().unwinder(true)
    }
}

#[cfg(target_arch = "x86_64")]
impl Drop for Known {
    fn drop(&mut self) {
        use windows_sys::Win32::System::Diagnostics::Debug::RtlDeleteFunctionTable;
        // SAFETY: the table was added.
        unsafe { RtlDeleteFunctionTable(self.0.as_ptr().cast()) };
    }
}
