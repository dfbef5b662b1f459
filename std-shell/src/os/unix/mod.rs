//! What Linux and macOS share: `fork`, and anonymous mappings.

mod fork;
mod generation;
pub(super) mod mapping;
mod threads;

pub(super) use fork::install_handlers;
#[cfg(target_os = "linux")]
pub(crate) use generation::generation;
pub(crate) use mapping::protection;
pub(super) use threads::tid_of;
