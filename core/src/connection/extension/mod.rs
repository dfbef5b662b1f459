//! What jitport adds to LLVM's protocol: limits, errors with their text, and crash reports.
//!
//! An executor advertises the extension with [`offer`]. Nothing changes on the wire until a
//! controller calls [`HELLO`], which LLVM's never do. From then on both sides send out-of-band
//! errors and end with a Hangup, and a dying executor calls the controller's [`REPORT`].
//!
//! An out-of-band error is a Result of kind 1, and the executor no longer prints failed calls. The
//! executor's other `jitport_` functions serve shared buffers and isolated modules, and may change
//! in any release.

mod cause;
#[cfg(feature = "alloc")]
mod report;

use core::time::Duration;

pub use cause::{Cause, FATAL_SIGNALS};
#[cfg(feature = "alloc")]
pub use report::{Report, StackFrame};

use super::{PublishError, Services};
use crate::platform::{Addr, Platform};

/// The key in the bootstrap map. Its value is the version, a `u32`. Later versions only add.
pub const KEY: &str = "jitport.extension";
const VERSION: u32 = 1;

/// The name of the executor's function that takes a [`Hello`], and returns whether the executor
/// enforces those limits.
pub const HELLO: &str = "jitport_hello";

/// A call timeout in nanoseconds, and a limit on resident memory in bytes.
pub type Hello = (Option<u64>, Option<u64>);

/// The controller's function that takes a `Report` and returns nothing. If an isolated call is to
/// blame, its id follows the report, as a `u64`.
pub const REPORT: Addr = Addr::new(1);

/// Advertises the extension. `on_hello` gets a controller's call timeout and memory limit, and
/// returns whether this executor enforces them.
///
/// # Errors
///
/// If it was offered before, or there is no memory for it.
pub fn offer<P: Platform>(
    services: &mut Services<P>,
    on_hello: impl Fn(Option<Duration>, Option<u64>) -> bool + Send + Sync + 'static,
) -> Result<(), PublishError<P>> {
    services.add_value(KEY, &VERSION.to_le_bytes())?;
    services.add_function(HELLO, move |call| {
        let (call_timeout, max_memory): Hello = call.args()?;
        call.controller().expect_explicit();
        call.reply(on_hello(call_timeout.map(Duration::from_nanos), max_memory))
    })
}
