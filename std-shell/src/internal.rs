//! Items that only jitport's own crates use. They may change in any release.

/// A number that changes in the child of a `fork`.
pub fn process_generation() -> u32 {
    crate::os::generation()
}
