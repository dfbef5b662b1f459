//! Adaptive spinning: what to do between finding no work and going to sleep.
//!
//! A waiter first polls with only a pause instruction in between, which is fastest if its peer runs
//! on another core. It then polls with a yield in between, since a peer on the same core cannot
//! answer otherwise. Each phase backs off when it stops paying: pausing exponentially while it
//! fails, and yielding after an unrelated thread has taken a whole time slice, during which a
//! sleeper would have been woken at once. A waiter whose peer can always wake it also backs off
//! from yielding while that fails, so that occasional messages cost it no more than a sleep.

use std::cell::Cell;
use std::time::{Duration, Instant};
use std::{hint, mem, thread};

/// How many polls have only a pause between them. They take a few microseconds.
const PAUSES: u32 = 128;
/// While pausing fails, it is still tried once in this many waits. On one core each try is wasted,
/// so they must be too rare to show in the 99th percentile.
const MOST_PAUSE_SKIPS: u32 = 512;
/// The same for yielding.
const MOST_YIELD_SKIPS: u32 = 128;

/// About what a sleep and its wake-up cost.
const YIELD_FOR: Duration = Duration::from_micros(50);
/// After a long message, yielding goes on for as long as a slow core takes over it, up to a limit.
/// A wake-up would otherwise add a tenth or more to each such message.
const BYTES_PER_MICROSECOND: usize = 2 << 10;
const LONGEST_ALLOWANCE: Duration = Duration::from_millis(1);
/// A yield that takes longer than this has given the core away.
const COSTLY_YIELD: Duration = Duration::from_micros(500);
/// After a costly yield there is none for this many times as long, up to a limit.
const YIELD_BACKOFF_FACTOR: u32 = 32;
const LONGEST_YIELD_BACKOFF: Duration = Duration::from_millis(250);

/// Skips a phase for twice as many waits each time that it fails.
#[derive(Debug, Default)]
struct Backoff<const MOST_SKIPS: u32> {
    /// Waits to go before the phase is tried again.
    skips: Cell<u32>,
    /// What `skips` is set to by the next failure.
    next_skips: Cell<u32>,
}

impl<const MOST_SKIPS: u32> Backoff<MOST_SKIPS> {
    /// Whether to leave the phase out of this wait.
    #[inline(always)]
    fn skip(&self) -> bool {
        self.skips.get().checked_sub(1).inspect(|&skips| self.skips.set(skips)).is_some()
    }

    /// Notes whether the phase has paid, and returns that.
    #[inline(always)]
    fn note(&self, has_paid: bool) -> bool {
        if has_paid {
            self.next_skips.set(0);
        } else {
            self.skips.set(self.next_skips.get());
            self.next_skips.update(|skips| (2 * skips).clamp(1, MOST_SKIPS));
        }
        has_paid
    }
}

/// One waiter's back-off state.
#[derive(Debug, Default)]
pub(crate) struct Spinner {
    pausing: Backoff<MOST_PAUSE_SKIPS>,
    yielding: Backoff<MOST_YIELD_SKIPS>,
    no_yield_before: Cell<Option<Instant>>,
    /// The length of a message that the next yielding allows for.
    message_len: Cell<usize>,
}

impl Spinner {
    /// Polls `ready` briefly. Returns whether it came true.
    #[inline(always)]
    pub(crate) fn spin(&self, mut ready: impl FnMut() -> bool) -> bool {
        self.pause_until(&mut ready) || self.yield_until(&mut ready)
    }

    /// Like [`spin`](Self::spin), and seldom polls more than once while spinning has been failing.
    #[inline(always)]
    pub(crate) fn spin_if_paying(&self, mut ready: impl FnMut() -> bool) -> bool {
        if self.pause_until(&mut ready) {
            return self.yielding.note(true);
        }
        !self.yielding.skip() && self.yielding.note(self.yield_until(&mut ready))
    }

    /// Lets the next yielding last while the peer works through `len` bytes.
    #[inline]
    pub(crate) fn allow_for(&self, len: usize) {
        self.message_len.set(len);
    }

    fn take_allowance(&self) -> Duration {
        let microseconds = self.message_len.take() / BYTES_PER_MICROSECOND;
        Duration::from_micros(microseconds as u64).min(LONGEST_ALLOWANCE)
    }

    #[inline(always)]
    fn pause_until(&self, ready: &mut impl FnMut() -> bool) -> bool {
        if self.pausing.skip() {
            return ready();
        }
        for _ in 0..PAUSES {
            if ready() {
                return self.pausing.note(true);
            }
            hint::spin_loop();
        }
        self.pausing.note(false)
    }

    #[inline(never)]
    fn yield_until(&self, ready: &mut impl FnMut() -> bool) -> bool {
        let start = Instant::now();
        let allowance = self.take_allowance();
        // Pausing gives no time slice away, so it can stand in for yields that have been costly.
        let may_yield = self.no_yield_before.get().is_none_or(|then| start >= then);
        if !may_yield && allowance.is_zero() {
            return false;
        }
        let end = start + allowance + if may_yield { YIELD_FOR } else { Duration::ZERO };
        let mut before = start;
        loop {
            if may_yield {
                thread::yield_now()
            } else {
                hint::spin_loop()
            }
            let now = Instant::now();
            let spent = now - mem::replace(&mut before, now);
            if may_yield && spent > COSTLY_YIELD {
                let backoff = (spent * YIELD_BACKOFF_FACTOR).min(LONGEST_YIELD_BACKOFF);
                self.no_yield_before.set(Some(now + backoff));
            }
            if ready() {
                return true;
            } else if now > end {
                return false;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spinning_stops_while_it_fails_and_comes_back_when_it_would_pay() {
        let spinner = Spinner::default();
        let polls_until = |needed: u32| {
            let mut polls = 0;
            spinner.spin_if_paying(|| {
                polls += 1;
                polls == needed
            });
            polls
        };
        let spun = (0..10_000).filter(|_| polls_until(u32::MAX) > 1).count();
        assert!(spun < 150, "{spun}");

        (0..=MOST_PAUSE_SKIPS).for_each(|_| _ = polls_until(PAUSES));
        assert!((0..1000).all(|_| polls_until(PAUSES) == PAUSES));
    }
}
