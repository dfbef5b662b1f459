//! The ports through which LLVM's GPU libc and sanitizers call the host.
//!
//! This is LLVM's GPU RPC protocol. A *wave* is a group of up to 64 GPU threads, its *lanes*, that
//! run in lockstep. A wave opens a *port* in shared memory with an opcode. It and the server then
//! take turns to own the port's *packets*, one for each lane, until both close it. That is an
//! [`Exchange`].
//!
//! A [`Mailbox`] is the buffer of ports of one loaded image. A [`Server`] serves any number of
//! mailboxes from one thread. Its [`Handler`]s are `async`, so that a wave that stalls holds up
//! only its own port.
//!
//! Without an operating system, give an image its ports with [`Mailbox::plant`], attach that to a
//! server, call [`Server::poll`] until it finds nothing, and then [`Server::rest`].
//!
//! The device is not trusted. Each word is copied out of shared memory before it is checked.

mod blocking;
mod claim;
mod error;
mod event;
#[cfg(any(test, feature = "fake"))]
mod fake;
mod handlers;
mod liboffload;
mod limits;
mod server;
#[cfg(all(test, not(loom)))]
mod tests;
mod wire;

pub use claim::Claim;
pub use error::{DeviceError, StallError, TooLongError};
pub use event::{Event, EventKind};
pub use handlers::Handler;
pub use liboffload::{Callback, CallbackFn};
pub use limits::Limits;
pub use server::{ImageId, Mailbox, Server};
pub use wire::{Exchange, Layout, Mask, MaskIter, Packet};

/// What [`crate::internal`] exports of the mailbox.
pub(crate) mod internal {
    pub use super::blocking::{block_on, block_on_handler};
    pub use super::claim::over_budget;
    pub use super::event::{Log, complainer};
    #[cfg(any(test, feature = "fake"))]
    pub use super::fake::{FakeImage, FakeSignal};
    pub use super::handlers::{opcode, printf, sanitizer};
    pub use super::liboffload::{UNHANDLED, answer_callback};
    pub use super::limits::stall_timeout;
    pub use super::server::{image_id, image_number};
    pub use super::wire::{CLIENT_SYMBOL, Call, Client, Geometry};

    /// A word of a buffer of ports.
    pub type Word = crate::sync::AtomicU32;
}
