//! How much of the call timeout each running call has used.
//!
//! That is the time since it began, less the time for which its thread was runnable and waited for
//! a CPU. The kernel counts those waits, and is asked only about a call that would otherwise be out
//! of time. Where it does not count them, all the time is used.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use rustix::process::RawPid;

use crate::os::Descriptor;

/// How soon a call is looked at again when a look cannot tell how much it has used.
const SECOND_LOOK: Duration = Duration::from_millis(10);

/// A loop that yields on a busy host does little but wait for a CPU. So a call may take at most this
/// many times the limit, for each call that has run beside it and for itself.
const MOST_SLOWDOWN: u32 = 4;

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

    fn look(self) -> Option<Look> {
        let read = move |name| fs::read_to_string(format!("/proc/self/task/{}/{name}", self.id));
        // In this order, every wait before `at` is counted if the thread is found asleep.
        let at = Instant::now();
        let (stat, schedstat) =
            Descriptor::with_own_table(move || read("stat").ok().zip(read("schedstat").ok()))?;
        let is_runnable = stat.rsplit_once(") ")?.1.starts_with('R');
        let mut times = schedstat.split(' ').map(|nanos| nanos.parse().map(Duration::from_nanos));
        let (ran, waited) = (times.next()?.ok()?, times.next()?.ok()?);
        // A kernel that does not count shows zeros.
        (!(ran + waited).is_zero()).then_some(Look { at, is_runnable, ran, waited })
    }
}

/// What the scheduler says of a thread. The times are for its whole life.
#[derive(Clone, Copy)]
struct Look {
    at: Instant,
    is_runnable: bool,
    ran: Duration,
    /// A wait is added only when it ends.
    waited: Duration,
}

/// What is known of the last call of one worker that ran long.
struct Account {
    start: Instant,
    /// The call is surely within the limit until it is this old.
    safe_age: Duration,
    /// The worker's waits that came before the call.
    waited_before: Duration,
    last_look: Option<Look>,
    /// The most calls that were seen running at once.
    most_calls: u32,
}

impl Account {
    /// Nobody looks when a call begins. So the waits since the last look are taken to be this
    /// call's, as far as they fit into it. That can only favour the call, by one limit at most.
    fn open(start: Instant, earlier: Option<Look>, look: Look) -> Self {
        let known = earlier.map_or(Duration::ZERO, |earlier| earlier.waited);
        let waited_before = known.max(look.waited.saturating_sub(look.at - start));
        Self { start, safe_age: Duration::ZERO, waited_before, last_look: None, most_calls: 1 }
    }

    /// Returns whether the call has surely used all of `limit`.
    fn update(&mut self, look: Look, limit: Duration, calls: u32) -> bool {
        self.most_calls = self.most_calls.max(calls);
        let waited = look.waited.saturating_sub(self.waited_before);
        let used_by = |moment: Instant| (moment - self.start).saturating_sub(waited);
        // A runnable thread may be in a wait that is not counted yet. If it has run since the last
        // look, that wait began after it.
        let counted_until = match self.last_look.replace(look) {
            _ if !look.is_runnable => look.at,
            Some(last) if last.ran != look.ran => last.at,
            _ => self.start,
        };
        let left = limit.checked_sub(used_by(look.at)).unwrap_or(SECOND_LOOK);
        self.safe_age = (look.at - self.start).saturating_add(left);
        let oldest = limit.saturating_mul(MOST_SLOWDOWN.saturating_mul(self.most_calls));
        used_by(counted_until) >= limit || look.at - self.start >= oldest
    }
}

/// The monitor's record of calls that ran long.
#[derive(Default)]
pub(super) struct CallClock(BTreeMap<Worker, Account>);

impl CallClock {
    /// How long the call that `worker` began at `start` surely stays within `limit`, or `None` if
    /// it has used that up. `calls` are running, though this one may have ended meanwhile.
    pub(super) fn time_left(
        &mut self,
        (start, worker): (Instant, Worker),
        limit: Duration,
        calls: u32,
    ) -> Option<Duration> {
        let account = self.0.get(&worker);
        let safe_age = account.filter(|it| it.start == start).map_or(limit, |it| it.safe_age);
        if let Some(left) = safe_age.checked_sub(start.elapsed()) {
            return Some(left);
        }
        let look = worker.look()?;
        let earlier = account.and_then(|account| account.last_look);
        let open = || Account::open(start, earlier, look);
        let account = self.0.entry(worker).or_insert_with(open);
        if account.start != start {
            *account = open();
        }
        (!account.update(look, limit, calls))
            .then(|| account.safe_age.saturating_sub(start.elapsed()))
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
        let look = |seconds: u32| Look {
            at: start + limit * seconds,
            is_runnable: true,
            ran: Duration::from_micros(seconds.into()),
            waited: limit * seconds,
        };
        let ends = [1, 10].map(|calls| {
            let mut account = Account::open(start, None, look(1));
            (1..100).find(|&seconds| account.update(look(seconds), limit, calls))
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
            let mut look = Look { at: start, is_runnable: true, ran: TICK, waited };
            let (mut used, mut uncounted) = (Duration::ZERO, Duration::ZERO);
            let mut account: Option<Account> = None;
            for state in states.cycle() {
                look.at += TICK;
                look.is_runnable = state != State::Asleep;
                look.ran += TICK * u32::from(state == State::Running);
                if state == State::Waiting {
                    uncounted += TICK;
                } else {
                    look.waited += std::mem::take(&mut uncounted);
                    used += TICK;
                }
                if look.at - start >= account.as_ref().map_or(LIMIT, |it| it.safe_age) {
                    let account = account.get_or_insert(Account::open(start, None, look));
                    if account.update(look, LIMIT, u32::MAX) {
                        break;
                    }
                }
                prop_assert!(used <= 2 * LIMIT + 4 * SECOND_LOOK, "{used:?}");
            }
            prop_assert!(used >= LIMIT, "{used:?}");
        }
    }
}
