//! Giving the freestanding library its host.

use crate::arguments::{Growing, required};
use crate::host::table::{jitport_platform, set_table};
use crate::status::*;

// SAFETY: it is `repr(C)`, and starts with its size.
unsafe impl Growing for jitport_platform {}

/// Gives the freestanding library its host, once and for good. Until then every call fails.
///
/// That library knows nothing of `fork`. Its heaps cannot steer `reserve` towards `near_to`, its
/// executor runs on the calling thread, and its rings lie in memory that the caller provides.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_platform_set(platform: *const jitport_platform) -> jitport_status {
    status_of((|| {
        // SAFETY: C1.
        let table = unsafe { jitport_platform::read_required(platform, "platform") }?;
        required(table.reserve, "platform->reserve")?;
        required(table.commit, "platform->commit")?;
        required(table.protect, "platform->protect")?;
        required(table.discard, "platform->discard")?;
        required(table.release, "platform->release")?;
        if cfg!(not(any(target_arch = "x86", target_arch = "x86_64"))) {
            required(table.sync_instruction_cache, "platform->sync_instruction_cache")?;
        }
        if !table.page_size.is_power_of_two() || table.page_size < 256 {
            return Err(Failure::invalid("a page size is a power of two, at least 256"));
        }
        // SAFETY: C3.
        if !unsafe { set_table(table) } {
            return Err(Failure::new(JITPORT_ERROR_BUSY, "the platform is set already"));
        }
        Ok(())
    })())
}
