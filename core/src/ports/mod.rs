//! Calls over shared memory, at the speed of a cache line, asleep when idle.
//!
//! [`ring`] is jitport's own protocol. Every kind of port picks its handler from a [`Chain`], and
//! sleeps on a [`Doorbell`](crate::platform::Doorbell) for as long as a [`Wait`] allows.

mod chain;
pub mod printf;
pub mod ring;
pub mod sanitizer;
mod sync;
mod wait;

pub use chain::{Chain, ChainFull, Handled};
pub use wait::Wait;
