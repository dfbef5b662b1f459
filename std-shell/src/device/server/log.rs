//! The default log. It is rate-limited with a fixed window, so that a million waves that make the
//! same mistake cannot flood it.

use std::mem;
use std::time::Duration;

use jitport_core::ports::mailbox::Event;

use crate::clock::now;
use crate::diagnostics::log_error;
use crate::fork_locks::PerProcess;

const LINES_PER_PERIOD: u32 = 10;
const PERIOD: Duration = Duration::from_secs(1);

pub(super) fn rate_limited() -> impl Fn(Event<'_>) + Send + Sync {
    let throttle = PerProcess::<Throttle>::default();
    move |event| {
        let skipped = throttle.lock().admit(now());
        match skipped {
            None => {}
            Some(0) => log_error(event),
            Some(skipped) => {
                log_error(format_args!("{event} ({skipped} earlier events were not shown)"))
            }
        }
    }
}

#[derive(Default)]
struct Throttle {
    period_end: Duration,
    lines_left: u32,
    skipped: u64,
}

impl Throttle {
    /// If a line may be written, how many were skipped since the last.
    fn admit(&mut self, now: Duration) -> Option<u64> {
        if now >= self.period_end {
            (self.period_end, self.lines_left) = (now + PERIOD, LINES_PER_PERIOD);
        }
        let Some(lines_left) = self.lines_left.checked_sub(1) else {
            self.skipped += 1;
            return None;
        };
        self.lines_left = lines_left;
        Some(mem::take(&mut self.skipped))
    }
}

impl Drop for Throttle {
    fn drop(&mut self) {
        if self.skipped > 0 {
            log_error(format_args!("{} more events of a device were not shown", self.skipped));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_to_ten_lines_and_the_next_line_counts_the_rest() {
        let mut throttle = Throttle::default();
        let admitted = (0..1000).filter_map(|millis| throttle.admit(Duration::from_millis(millis)));
        assert_eq!(admitted.collect::<Vec<_>>(), [0; 10]);
        assert_eq!([throttle.admit(PERIOD), throttle.admit(PERIOD)], [Some(990), Some(0)]);
    }
}
