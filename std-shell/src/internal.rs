//! Items that only jitport's own crates use. They may change in any release.

pub use crate::os::tsan::{happens_after, happens_before, unchecked_for_races};

/// A number that changes in the child of a `fork`.
#[cfg(target_os = "linux")]
pub fn process_generation() -> u32 {
    crate::os::generation()
}
