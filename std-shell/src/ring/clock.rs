//! The time, as doorbells need it.

use std::cell::Cell;
use std::time::Duration;

use rustix::time::{ClockId, Timespec, clock_gettime};

/// Follows the kernel's tick, 1 to 10 ms long, which takes only a few nanoseconds to read.
#[derive(Debug, Default)]
pub(super) struct Ticker(Cell<Timespec>);

impl Ticker {
    /// Whether there has been a tick since this was last asked.
    #[inline(always)]
    pub(super) fn has_ticked(&self) -> bool {
        let tick = clock_gettime(ClockId::MonotonicCoarse);
        let is_new = tick != self.0.get();
        if is_new {
            self.0.set(tick);
        }
        is_new
    }
}

pub(super) fn timespec(duration: Duration) -> Timespec {
    duration.try_into().unwrap_or(Timespec { tv_sec: i64::MAX, tv_nsec: 0 })
}
