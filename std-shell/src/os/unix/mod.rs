//! What Linux and macOS share: `fork`, and anonymous mappings.

mod fork;
pub(super) mod mapping;
mod threads;

#[cfg(target_os = "linux")]
pub(crate) use fork::generation;
pub(super) use fork::install_handlers;
pub(crate) use mapping::protection;
