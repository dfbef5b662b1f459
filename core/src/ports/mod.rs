//! Calls over shared memory, at the speed of a cache line, asleep when idle.
//!
//! [`ring`] is jitport's own protocol, and [`mailbox`] is that of LLVM's GPU libc. Both ask their
//! handlers in turn until one says [`Handled::Yes`], and sleep on a
//! [`Doorbell`](crate::platform::Doorbell).

// Functions on the hot paths are `inline(always)` only where there is an operating system,
// because a build for a bare board may be optimized for size.

pub(crate) mod chain;
mod copy;
#[cfg(feature = "device")]
pub mod mailbox;
#[cfg(feature = "ring")]
pub mod ring;

use chain::Chain;
pub use chain::{ChainFullError, Handled};
#[cfg(feature = "ring")]
pub use ring::wait::Wait;
