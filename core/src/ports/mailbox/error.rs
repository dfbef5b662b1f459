//! The errors of a device's server and of its exchanges.

use crate::platform::PlatformError;
use crate::ports::ChainFullError;

/// Why a device's server could not do as it was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// The image was built with an LLVM whose layout is not known.
    #[error(
        "__llvm_rpc_client is {0} bytes long; only 552 (LLVM 20 to 22) and 2096 (LLVM 23) are known"
    )]
    ClientSize(usize),
    /// The device's waves have a width that LLVM does not build for.
    #[error("a wave has 1, 32 or 64 lanes, not {0}")]
    Width(u32),
    /// There would be no ports, or more than the layout allows.
    #[error("a buffer has 1 to {most} ports, not {ports}")]
    #[non_exhaustive]
    Ports {
        /// How many there would be.
        ports: u32,
        /// The layout's limit.
        most: u32,
    },
    /// The memory for the ports cannot hold them.
    #[error("the memory for the ports is too small, or not aligned to 64 bytes")]
    Memory,
    /// The image is being served already, by this server or another.
    #[error("the image is attached already")]
    AlreadyAttached,
    /// The image has been detached, or belongs to another server.
    #[error("the image is not attached to this server")]
    NotAttached,
    /// A handler, a log or an image called the server that was calling it.
    #[error("a handler, a log or an image cannot call its own server")]
    InsideHandler,
    /// An exchange timed out while the server was finishing the open requests. The rest of the
    /// operation was carried out.
    #[error(transparent)]
    Stalled(#[from] StallError),
    /// There is no room for another handler.
    #[error(transparent)]
    ChainFull(#[from] ChainFullError),
    /// The host or the device's driver refused.
    #[error(transparent)]
    Platform(#[from] PlatformError),
}

/// The other side of a port did not take its turn within the [timeout](super::Limits::patience).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, thiserror::Error)]
#[error("gave up waiting for the other side of a port")]
#[non_exhaustive]
pub struct StallError;

/// A lane's bytes would have passed a limit, and were not kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{} more than the limit of {limit} bytes",
    if *.is_shared { "the open exchanges would hold" } else { "a lane sent" }
)]
#[non_exhaustive]
pub struct TooLongError {
    /// The limit, in bytes.
    pub limit: usize,
    /// Whether it is that of [all open exchanges](super::Limits::max_buffered), and not that of
    /// [one lane](super::Limits::max_stream).
    pub is_shared: bool,
}
