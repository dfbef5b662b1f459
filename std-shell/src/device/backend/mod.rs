//! The implementations of `Device` and `Image`: one for each GPU vendor, and one on host threads.

pub mod cuda;
mod host;
pub mod hsa;
mod library;

pub use host::{HostDevice, HostImage, HostOptions};
pub use library::LoadError;

use crate::PlatformError;

/// What a device's heap allocates in, and aligns to.
pub(super) const SLAB: u64 = 2 << 20;

const NOT_LIVE: PlatformError =
    PlatformError::new("free", libc::EINVAL, "not an address that this device has handed out");
