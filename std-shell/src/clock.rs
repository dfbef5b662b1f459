//! The clock that doorbells report.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The time since some fixed point. It never goes back.
pub(crate) fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}
