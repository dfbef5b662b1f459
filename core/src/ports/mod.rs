//! Calls over shared memory, at the speed of a cache line, asleep when idle.
//!
//! [`ring`] is jitport's own protocol, and [`mailbox`] is that of LLVM's GPU libc. Both ask their
//! handlers in turn until one says [`Handled::Yes`], and sleep on a
//! [`Doorbell`](crate::platform::Doorbell).

// Larger functions of the quick paths are forced inline only under an operating system. A board's
// build may be for size.

mod chain;
mod copy;
pub mod mailbox;
pub mod ring;
mod wait;

// For the shell, which keeps the handlers of a device server that is stopped.
#[doc(hidden)]
pub use chain::Chain;
pub use chain::{ChainFullError, Handled};
pub use wait::Wait;
