//! What a server does when it finds no work.
//!
//! A wave adds one to the signal's count when it opens a port, and interrupts the host only if the
//! count was zero. The server takes one off for each port that it has closed, but only when it is
//! about to rest, so a busy server causes no interrupts. It sleeps on the signal if that leaves zero.
//! Otherwise a wave has rung and not yet sent, no interrupt will come, and the server naps.
//!
//! The count can be wrong, since the second packet of an unhandled request looks like a request that
//! never rang. So it is never taken below zero, the server naps for a while after any sign of
//! trouble, and every sleep has a timeout.

use core::mem;
use core::time::Duration;

use super::served::Served;
use super::{Mailbox, Server};
use crate::platform::{Doorbell, Image, Platform, Signal};
use crate::ports::wait::LONGEST_SLEEP;

pub(super) const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(10);
/// A nap is this fraction of the time without work, which bounds the share that it can add.
const NAPS_PER_IDLE_TIME: u32 = 8;
/// How long the signal is not relied on after a sign of trouble.
const DOUBT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Rest {
    /// Since the last rest. The clock is not read while there is work.
    pub(super) has_worked: bool,
    idle_since: Duration,
    doubts_until: Duration,
}

impl<P: Platform, I: Image> Server<P, I> {
    /// Waits until there may be work.
    ///
    /// If one signal tells of every image's work, this calls `sleep` to wait on the signal of the
    /// given image for the given time. `sleep` returns whether the host rang it meanwhile, to end the
    /// wait. Otherwise this naps on `doorbell`.
    pub fn rest(&mut self, doorbell: &impl Doorbell, sleep: impl FnOnce(&I, Duration) -> bool) {
        self.settle();
        let now = doorbell.now();
        if mem::take(&mut self.rest.has_worked) {
            self.rest.idle_since = now;
        }
        if mem::take(&mut self.crew.has_doubts) {
            self.rest.doubts_until = now.saturating_add(DOUBT);
        }

        let Some(first) = self.images.first() else { return doorbell.wait(Duration::MAX) };
        let Some(signal) = self.reliable_signal().filter(|_| now >= self.rest.doubts_until) else {
            let nap = now.saturating_sub(self.rest.idle_since) / NAPS_PER_IDLE_TIME;
            return doorbell.wait(nap.clamp(SHORTEST_NAP, LONGEST_NAP));
        };
        let was_rung = sleep(first.mailbox.image(), LONGEST_SLEEP);
        let has_rings = signal.count() != 0;
        self.images[0].ports.owed += i64::from(was_rung);
        self.rest.has_worked = has_rings;
        // A ring that did not end the sleep has lost its interrupt, and so may the next.
        self.crew.has_doubts = has_rings && doorbell.now().saturating_sub(now) >= LONGEST_SLEEP;
    }

    /// The signal that will interrupt a sleep as soon as any image has work, if there is one.
    fn reliable_signal(&self) -> Option<&dyn Signal> {
        let signal = self.images.first()?.mailbox.signal()?;
        let is_quiet = |served: &Served<P, I>| served.ports.open == 0 && served.rings(signal);
        let is_reliable = signal.wiring().interrupt.is_some()
            && self.images.iter().all(is_quiet)
            && signal.count() == 0;
        is_reliable.then_some(signal)
    }

    /// Takes the rings that have been dealt with off their counts.
    pub(super) fn settle(&mut self) {
        for served in self.images.iter_mut() {
            let owed = mem::take(&mut served.ports.owed);
            if let Some(signal) = served.mailbox.signal() {
                self.crew.has_doubts |= take_off(signal, owed) != owed;
            }
        }
    }

    /// Takes a detached image's rings off the count. With the last image go those of waves that
    /// rang and never sent.
    pub(super) fn forget_rings(&self, detached: &Mailbox<P, I>, owed: i64) {
        if let Some(signal) = detached.signal() {
            let is_shared = self.images.iter().any(|served| served.rings(signal));
            take_off(signal, if is_shared { owed } else { i64::MAX });
        }
    }
}

impl<P: Platform, I: Image> Served<P, I> {
    fn rings(&self, signal: &dyn Signal) -> bool {
        self.mailbox.signal().is_some_and(|own| own.wiring() == signal.wiring())
    }
}

/// Lowers the count by `owed`, but leaves no less than zero. Returns by how much it changed.
fn take_off(signal: &dyn Signal, owed: i64) -> i64 {
    let amount = owed.min(signal.count());
    if amount != 0 {
        signal.subtract(amount);
    }
    amount
}
