//! What jitport's controller and executor add to LLVM's protocol.
//!
//! The executor advertises it in the bootstrap map. Nothing changes on the wire until a controller
//! calls [`HELLO`], so LLVM's never see it in use.

use jitport_core::platform::Addr;

/// The key in the bootstrap map. Its value is [`VERSION`], as a `u32`. Later versions only add.
pub(crate) const KEY: &str = "jitport.extension";
pub(crate) const VERSION: u32 = 1;

/// From an optional call timeout in nanoseconds and an optional memory limit in bytes, to a bool
/// that says whether the executor enforces them. From then on both sides send out-of-band errors
/// and a Hangup, and a dying executor calls [`REPORT`].
pub(crate) const HELLO: &str = "jitport_hello";
pub(crate) type Hello = (Option<u64>, Option<u64>);

/// The controller's handler that takes a [`Report`](crate::Report) and returns nothing.
pub(crate) const REPORT: Addr = Addr::new(1);

/// After a channel that is one Unix socket, this argument asks for a ring in its place. LLVM's
/// executor ignores it.
pub(crate) const RING_WORD: &str = "ring";
