//! The threaded dispatcher, which executor and controller share, and the transports under it.

mod descriptors;
mod endpoint;
mod locks;
mod logged;
mod nonblocking;
mod threads;

pub(crate) use crate::transport::Transport;
pub use descriptors::Descriptors;
pub(crate) use endpoint::{Endpoint, Handler};
pub(crate) use logged::Logged;
pub(crate) use threads::{BETWEEN_JOBS, spawn};
