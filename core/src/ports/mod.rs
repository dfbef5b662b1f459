//! Calls over shared memory, at the speed of a cache line, asleep when idle.
//!
//! [`ring`] is jitport's own protocol, and [`mailbox`] is that of LLVM's GPU libc. Both pick their
//! handler from a [`Chain`], and sleep on a [`Doorbell`](crate::platform::Doorbell).

mod chain;
mod copy;
pub mod mailbox;
pub mod ring;
mod wait;

pub use chain::{Chain, ChainFull, Handled};
pub use wait::Wait;
