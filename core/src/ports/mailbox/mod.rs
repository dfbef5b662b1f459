//! The mailbox ports through which LLVM's GPU libc and sanitizers call the host.
//!
//! A *wave* of up to 64 *lanes* opens a *port* with an opcode. It and the server then take turns to
//! own the port's *packets*, one for each lane, until both close it. That is an [`Exchange`].
//!
//! A [`Mailbox`] is the buffer of ports that has been planted in one image. A [`Server`] serves any
//! number of them from one thread. Its [`Handler`]s are `async`, so that a wave that stalls holds up
//! only its own port. [`sanitizer`] makes sense of the sanitizers' reports.
//!
//! Nothing that a device writes is believed. Each word is copied out before it is looked at.

mod block;
mod claim;
mod client;
mod error;
mod event;
mod exchange;
// For the loom models and the fuzz targets.
#[cfg(any(test, feature = "fake"))]
#[doc(hidden)]
pub mod fake;
mod foreign;
mod handler;
mod layout;
mod limits;
mod mask;
mod plant;
// For the shell's C library.
#[doc(hidden)]
pub mod printf;
mod rest;
pub mod sanitizer;
mod scan;
mod served;
mod server;
mod stream;
mod task;
#[cfg(all(test, not(loom)))]
mod tests;

pub use claim::Claim;
pub use error::{DeviceError, StallError, TooLongError};
pub use event::{Event, EventKind};
pub use exchange::{Exchange, Packet};
pub use foreign::{Callback, CallbackFn};
pub use handler::Handler;
pub use layout::Layout;
pub use limits::Limits;
pub use mask::{Mask, MaskIter};
pub use plant::{ImageId, Mailbox};
pub use server::Server;

// For the shell: the waves of its `HostDevice`, and its callback for liboffload.
#[doc(hidden)]
pub use self::{
    client::{Call, Client},
    event::Log,
    foreign::{UNHANDLED, answer_callback},
    layout::{CLIENT_SYMBOL, Geometry},
};
