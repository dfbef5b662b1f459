//! LLVM's out-of-process JIT protocol, `SimpleRemoteEPC`.
//!
//! The *controller* compiles and links. The *executor* holds and runs the code. Each calls
//! functions of the other with bytes, and gets bytes back. From the wire up:
//!
//! - [`sps`] encodes arguments and results.
//! - A [`Deframer`] cuts a byte stream into [`Frame`]s.
//! - A [`Connection`] is the protocol's state for either role. It does no I/O.
//! - [`Services`] are what an executor offers, and [`llvm`] has those that LLVM expects.
//! - A *dispatcher* joins these to a channel, and decides where each call runs.
//!   [`Services::serve`] needs no threads.

// `leader_follower` is the policy of the shell's dispatcher, which has threads, and `extension` is
// what jitport adds to the protocol.

mod deframer;
mod ending;
pub(crate) mod extension;
mod frame;
pub(crate) mod leader_follower;
mod limits;
pub mod llvm;
mod services;
mod setup;
mod single_threaded;
pub mod sps;
mod state;
#[cfg(test)]
mod tests;

pub use deframer::Deframer;
pub use ending::{CallError, Ending, Outcome, Violation};
pub use extension::Cause;
#[cfg(feature = "alloc")]
pub use extension::{Report, StackFrame};
pub use frame::Frame;
pub use limits::Limits;
pub use services::{
    Call, Peer, PublishError, Publisher, Reply, ReplyError, Service, Services, Shutdown,
};
pub use setup::Setup;
pub use single_threaded::Channel;
pub use state::{Connection, Event, IncomingCall, Ticket};
