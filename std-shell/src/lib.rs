//! The run-time half of a JIT compiler, on an operating system.

mod os;

pub use jitport_core::platform::{Access, Addr, PlatformError, Span};
pub use os::{Os, OsLock};
