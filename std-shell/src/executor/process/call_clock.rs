//! How much of the call timeout each running call has used.
//!
//! A call has used the time since it began, less its run-queue delay: the time for which its thread
//! was runnable and waited for a CPU. So calls that compete for CPUs do not time each other out.
//!
//! The kernel reports that delay in `/proc/self/task/ID/schedstat`. Reading it is slow, so only a
//! call that would otherwise be out of time is sampled. Without that file, all the time counts.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use rustix::process::RawPid;

use crate::os::Descriptor;

/// How soon a call is sampled again when one sample cannot tell how much time it has used.
const RESAMPLE_INTERVAL: Duration = Duration::from_millis(10);

/// A loop that yields on a busy host does little but wait for a CPU, and would never time out. So a
/// call also ends after this many timeouts, multiplied by the most calls that ran at once.
const MAX_SLOWDOWN: u32 = 4;

/// A thread that runs calls.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Worker {
    id: RawPid,
    pub(super) thread: libc::pthread_t,
}

impl Worker {
    pub(super) fn current() -> Self {
        thread_local! {
            static CURRENT: Worker = Worker {
                id: rustix::thread::gettid().as_raw_pid(),
                // SAFETY: `pthread_self` has no preconditions.
                thread: unsafe { libc::pthread_self() },
            };
        }
        CURRENT.with(|worker| *worker)
    }

    fn sample(self) -> Option<Sample> {
        let read = move |name| fs::read_to_string(format!("/proc/self/task/{}/{name}", self.id));
        // The clock is read first. If the thread is then asleep, `waited` has every wait before `at`.
        let at = Instant::now();
        let (stat, schedstat) =
            Descriptor::with_own_table(move || read("stat").ok().zip(read("schedstat").ok()))?;
        let is_runnable = stat.rsplit_once(") ")?.1.starts_with('R');
        let mut times = schedstat.split(' ').map(|nanos| nanos.parse().map(Duration::from_nanos));
        let (ran, waited) = (times.next()?.ok()?, times.next()?.ok()?);
        // A kernel without scheduler statistics shows zeros.
        (!(ran + waited).is_zero()).then_some(Sample { at, is_runnable, ran, waited })
    }
}

/// What the scheduler says of a thread. The times are for its whole life.
#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    is_runnable: bool,
    ran: Duration,
    /// The run-queue delay. The kernel adds each wait only when that wait ends.
    waited: Duration,
}

/// The timing of one worker's latest call that was older than the timeout.
struct CallUsage {
    start: Instant,
    /// The call is surely within the limit until it is this old.
    safe_age: Duration,
    /// The worker's waits that came before the call.
    waited_before: Duration,
    last_sample: Option<Sample>,
    /// The most calls that were seen running at once.
    most_calls: u32,
}

impl CallUsage {
    /// No sample is taken when a call begins. So the waits since the worker's last sample count as
    /// this call's, up to the call's age. That can only favour the call, by one timeout at most.
    fn new(start: Instant, earlier: Option<Sample>, sample: Sample) -> Self {
        let known = earlier.map_or(Duration::ZERO, |earlier| earlier.waited);
        let waited_before = known.max(sample.waited.saturating_sub(sample.at - start));
        Self { start, safe_age: Duration::ZERO, waited_before, last_sample: None, most_calls: 1 }
    }

    /// Returns whether the call has surely used all of `limit`.
    fn update(&mut self, sample: Sample, limit: Duration, calls: u32) -> bool {
        self.most_calls = self.most_calls.max(calls);
        let waited = sample.waited.saturating_sub(self.waited_before);
        let used_by = |moment: Instant| (moment - self.start).saturating_sub(waited);
        // A runnable thread may be in a wait that is not counted yet. If it has run since the last
        // sample, that wait began after it.
        let counted_until = match self.last_sample.replace(sample) {
            _ if !sample.is_runnable => sample.at,
            Some(last) if last.ran != sample.ran => last.at,
            _ => self.start,
        };
        let left = limit.checked_sub(used_by(sample.at)).unwrap_or(RESAMPLE_INTERVAL);
        self.safe_age = (sample.at - self.start).saturating_add(left);
        let oldest = limit.saturating_mul(MAX_SLOWDOWN.saturating_mul(self.most_calls));
        used_by(counted_until) >= limit || sample.at - self.start >= oldest
    }
}

/// The monitor's record of the calls that it has sampled.
#[derive(Default)]
pub(super) struct CallClock(BTreeMap<Worker, CallUsage>);

impl CallClock {
    /// How long the call that `worker` began at `start` surely stays within `limit`, or `None` if
    /// it has used that up. `calls` is how many are running. This one may have ended meanwhile.
    pub(super) fn time_left(
        &mut self,
        (start, worker): (Instant, Worker),
        limit: Duration,
        calls: u32,
    ) -> Option<Duration> {
        let usage = self.0.get(&worker);
        let safe_age = usage.filter(|it| it.start == start).map_or(limit, |it| it.safe_age);
        if let Some(left) = safe_age.checked_sub(start.elapsed()) {
            return Some(left);
        }
        let sample = worker.sample()?;
        let earlier = usage.and_then(|usage| usage.last_sample);
        let open = || CallUsage::new(start, earlier, sample);
        let usage = self.0.entry(worker).or_insert_with(open);
        if usage.start != start {
            *usage = open();
        }
        (!usage.update(sample, limit, calls))
            .then(|| usage.safe_age.saturating_sub(start.elapsed()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded::seeded;

    #[derive(Clone, Copy, Debug, PartialEq)]
    enum State {
        Running,
        Waiting,
        Asleep,
    }

    #[test]
    fn a_call_that_only_waits_is_ended_by_how_many_run_beside_it() {
        let (start, limit) = (Instant::now(), Duration::from_secs(1));
        let sample = |seconds: u32| Sample {
            at: start + limit * seconds,
            is_runnable: true,
            ran: Duration::from_micros(seconds.into()),
            waited: limit * seconds,
        };
        let ends = [1, 10].map(|calls| {
            let mut usage = CallUsage::new(start, None, sample(1));
            (1..100).find(|&seconds| usage.update(sample(seconds), limit, calls))
        });
        assert_eq!(ends, [Some(4), Some(40)]);
    }

    proptest! {
        #![proptest_config(seeded(256))]

        /// The thread goes through `phases` again and again, a millisecond at a time.
        #[test]
        fn a_call_is_ended_once_it_has_used_its_time_and_never_before(
            phases in prop::collection::vec((0..3usize, 1..300usize), 0..8),
            waited_earlier in 0..1000u64,
        ) {
            const TICK: Duration = Duration::from_millis(1);
            const LIMIT: Duration = Duration::from_millis(100);
            let states = phases.iter().chain(&[(0, 1)]).flat_map(|&(state, ticks)| {
                std::iter::repeat_n([State::Running, State::Waiting, State::Asleep][state], ticks)
            });
            let (start, waited) = (Instant::now(), Duration::from_millis(waited_earlier));
            let mut sample = Sample { at: start, is_runnable: true, ran: TICK, waited };
            let (mut used, mut uncounted) = (Duration::ZERO, Duration::ZERO);
            let mut usage: Option<CallUsage> = None;
            for state in states.cycle() {
                sample.at += TICK;
                sample.is_runnable = state != State::Asleep;
                sample.ran += TICK * u32::from(state == State::Running);
                if state == State::Waiting {
                    uncounted += TICK;
                } else {
                    sample.waited += std::mem::take(&mut uncounted);
                    used += TICK;
                }
                if sample.at - start >= usage.as_ref().map_or(LIMIT, |it| it.safe_age) {
                    let usage = usage.get_or_insert(CallUsage::new(start, None, sample));
                    if usage.update(sample, LIMIT, u32::MAX) {
                        break;
                    }
                }
                prop_assert!(used <= 2 * LIMIT + 4 * RESAMPLE_INTERVAL, "{used:?}");
            }
            prop_assert!(used >= LIMIT, "{used:?}");
        }
    }
}
