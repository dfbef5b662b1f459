//! The threaded dispatcher, which executor and controller share, and the transports under it.

mod descriptors;
mod endpoint;
mod locks;
mod logged;
mod signals;
mod threads;
mod transport;
mod writer;

pub use descriptors::Descriptors;
pub(crate) use endpoint::{Endpoint, Handler};
pub(crate) use logged::Logged;
pub(crate) use signals::{Mask, with_signals_blocked, without_sigpipe};
pub(crate) use threads::{BETWEEN_JOBS, spawn};
pub use transport::Transport;
