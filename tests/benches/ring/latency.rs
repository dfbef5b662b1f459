//! Timing round trips one by one. The iceoryx2 program shares this file.

use std::time::{Duration, Instant};

pub(crate) const TIMED: u64 = 30_000;

/// The times of a round's calls.
pub(crate) struct Latencies {
    /// In seconds, indexed by percent.
    pub(crate) percentiles: Vec<f64>,
}

impl Latencies {
    /// Times `call`, which must return one more than it is given. The clock's own cost is left out.
    pub(crate) fn of(mut call: impl FnMut(u64) -> u64) -> Self {
        let checked = |number| assert_eq!(call(number), number + 1);
        let clock = time_each(|_| ())[TIMED as usize / 2];
        let times = time_each(checked);
        let percentile = |percent: usize| times[times.len() * percent / 100].saturating_sub(clock);
        Self { percentiles: (0..100).map(|percent| percentile(percent).as_secs_f64()).collect() }
    }
}

/// The sorted times of `work`.
fn time_each(mut work: impl FnMut(u64)) -> Vec<Duration> {
    let mut times = vec![Duration::MAX; TIMED as usize];
    for (time, number) in times.iter_mut().zip(0..) {
        let start = Instant::now();
        work(number);
        *time = start.elapsed();
    }
    times.sort();
    times
}
