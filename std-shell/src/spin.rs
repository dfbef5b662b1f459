//! Adaptive spinning: what to do between finding no work and going to sleep.
//!
//! A waiter first polls with only a pause instruction in between, which is fastest if its peer runs
//! on another core. It then polls with a yield in between, since a peer on the same core cannot
//! answer otherwise. Each phase backs off when it stops paying: pausing exponentially while it
//! fails, and yielding after an unrelated thread has taken a whole time slice, during which a
//! sleeper would have been woken at once.

use std::cell::Cell;
use std::time::{Duration, Instant};
use std::{hint, thread};

/// How many polls have only a pause between them. They take a few microseconds.
const PAUSES: u32 = 128;
/// While pausing fails, it is still tried once in this many waits.
const MOST_SKIPS: u32 = 64;

/// About what a sleep and its wake-up cost.
const YIELD_FOR: Duration = Duration::from_micros(50);
/// A yield that takes longer than this has given the core away.
const COSTLY_YIELD: Duration = Duration::from_micros(500);
/// After a costly yield there is none for this many times as long, up to a limit.
const YIELD_BACKOFF_FACTOR: u32 = 32;
const LONGEST_YIELD_BACKOFF: Duration = Duration::from_millis(250);

/// One waiter's back-off state.
#[derive(Debug, Default)]
pub(crate) struct Spinner {
    /// Waits to go before pausing is tried again.
    skips: Cell<u32>,
    /// What `skips` was last set to. It doubles with each failure.
    backoff: Cell<u32>,
    no_yield_before: Cell<Option<Instant>>,
}

impl Spinner {
    /// Polls `ready` briefly. Returns whether it came true.
    #[inline(always)]
    pub(crate) fn spin(&self, mut ready: impl FnMut() -> bool) -> bool {
        self.pause_until(&mut ready) || self.yield_until(&mut ready)
    }

    #[inline(always)]
    fn pause_until(&self, ready: &mut impl FnMut() -> bool) -> bool {
        if let Some(skips) = self.skips.get().checked_sub(1) {
            self.skips.set(skips);
            return ready();
        }
        for _ in 0..PAUSES {
            if ready() {
                self.backoff.set(0);
                return true;
            }
            hint::spin_loop();
        }
        self.skips.set(self.backoff.get());
        self.backoff.update(|backoff| (2 * backoff).clamp(1, MOST_SKIPS));
        false
    }

    #[inline(never)]
    fn yield_until(&self, ready: &mut impl FnMut() -> bool) -> bool {
        let start = Instant::now();
        if self.no_yield_before.get().is_some_and(|then| start < then) {
            return false;
        }
        loop {
            thread::yield_now();
            let spent = start.elapsed();
            if spent > COSTLY_YIELD {
                let backoff = (spent * YIELD_BACKOFF_FACTOR).min(LONGEST_YIELD_BACKOFF);
                self.no_yield_before.set(Some(start + spent + backoff));
            }
            if ready() {
                return true;
            } else if spent > YIELD_FOR {
                return false;
            }
        }
    }
}
