//! Items that only jitport's own crates use. They may change in any release.

pub use jitport_core::internal::{Escaped, will_draft_code};

#[cfg(all(target_os = "linux", feature = "executor"))]
pub use crate::executor::process::{ProcessLimits, executor_main, limits_from_environment};
pub use crate::os::tsan::{happens_after, happens_before, unchecked_for_races};
#[cfg(target_os = "linux")]
pub use crate::os::{Barrier, can_punch_holes};
#[cfg(target_os = "linux")]
pub use crate::signals::{Mask, without_sigpipe};
#[cfg(all(target_os = "linux", feature = "runtime", feature = "traps"))]
pub use crate::{
    runtime::registry::{runtime_at, with_runtime_at},
    traps::runtimes::AnyRuntime,
};

/// A number that changes in the child of a `fork`.
#[cfg(target_os = "linux")]
pub fn process_generation() -> u32 {
    crate::os::generation()
}

/// What Cranelift's isolated module asks of its executor.
#[cfg(all(target_os = "linux", feature = "controller"))]
pub mod isolation {
    pub use crate::controller::isolation::{
        BlockContents, BlockRequest, Call, CallFailure, Canceller, IsolatedExecutor, describe_panic,
    };
    pub use crate::executor::isolation::protocol::{HEAP_SIZE, Outcome, Request};
}
