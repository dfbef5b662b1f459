//! The leader/follower dispatcher that executor and controller share, and the transports under it.

mod descriptors;
mod endpoint;
mod locks;
mod logged;
mod nonblocking;
#[cfg(feature = "controller")]
mod tasks;
mod threads;

pub(crate) use crate::transport::Transport;
pub use descriptors::Descriptors;
pub(crate) use endpoint::{Endpoint, Handler};
pub(crate) use logged::Logged;
#[cfg(feature = "controller")]
pub(crate) use tasks::{Task, WakeQueue};
#[allow(unused_imports, reason = "only some hosts recover cells")]
pub(crate) use threads::{BETWEEN_JOBS, spawn, stack_len};

/// The argument after a channel of one Unix socket that asks the executor for a ring in its place.
/// LLVM's executor ignores it.
pub(crate) const RING_ARGUMENT: &str = "ring";
