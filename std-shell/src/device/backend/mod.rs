//! The implementations of `Device` and `Image`: one for each GPU vendor, and one on host threads.

pub mod cuda;
mod heap;
mod host;
pub mod hsa;
mod library;

pub use host::{HostDevice, HostImage, HostOptions};
pub use library::LoadError;
