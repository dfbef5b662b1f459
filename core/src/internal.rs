//! Items that only jitport's own crates, tests and fuzz targets use. They may change in any release.

pub use crate::ports::Chain;
