//! The monotonic clock, which doorbells report and `perf record -k 1` uses.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The time since some fixed point. It never goes back.
pub(crate) fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

pub(crate) fn now_nanos() -> u64 {
    now().as_nanos() as u64
}
