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

use super::Mailbox;
use super::served::{Crew, Served};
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

impl Rest {
    /// See [`Server::rest`](super::Server::rest).
    pub(super) fn take<P: Platform, I: Image>(
        &mut self,
        images: &mut [Served<P, I>],
        crew: &mut Crew<P>,
        doorbell: &impl Doorbell,
        sleep: impl FnOnce(&I, Duration) -> bool,
    ) {
        settle(images, crew);
        let now = doorbell.now();
        if mem::take(&mut self.has_worked) {
            self.idle_since = now;
        }
        if mem::take(&mut crew.has_doubts) {
            self.doubts_until = now.saturating_add(DOUBT);
        }

        let Some(first) = images.first() else { return doorbell.wait(Duration::MAX) };
        let Some(signal) = reliable_signal(images).filter(|_| now >= self.doubts_until) else {
            let nap = now.saturating_sub(self.idle_since) / NAPS_PER_IDLE_TIME;
            return doorbell.wait(nap.clamp(SHORTEST_NAP, LONGEST_NAP));
        };
        let was_rung = sleep(first.mailbox.image(), LONGEST_SLEEP);
        let has_rings = signal.count() != 0;
        images[0].ports.owed += i64::from(was_rung);
        self.has_worked = has_rings;
        // A ring that did not end the sleep has lost its interrupt, and so may the next.
        crew.has_doubts = has_rings && doorbell.now().saturating_sub(now) >= LONGEST_SLEEP;
    }
}

/// The signal that will interrupt a sleep as soon as any image has work, if there is one.
fn reliable_signal<P: Platform, I: Image>(images: &[Served<P, I>]) -> Option<&dyn Signal> {
    let first = &images.first()?.mailbox;
    let signal = first.signal()?;
    let is_quiet =
        |served: &Served<P, I>| served.ports.open == 0 && share_signal(&served.mailbox, first);
    let is_reliable =
        signal.wiring().interrupt.is_some() && images.iter().all(is_quiet) && signal.count() == 0;
    is_reliable.then_some(signal)
}

/// Takes the rings that have been dealt with off their counts.
pub(super) fn settle<P: Platform, I: Image>(images: &mut [Served<P, I>], crew: &mut Crew<P>) {
    for served in images {
        let owed = mem::take(&mut served.ports.owed);
        if let Some(signal) = served.mailbox.signal() {
            crew.has_doubts |= take_off(signal, owed) != owed;
        }
    }
}

/// Takes a detached image's rings off the count. With the last image go those of waves that rang
/// and never sent.
pub(super) fn forget_rings<P: Platform, I: Image>(
    images: &[Served<P, I>],
    detached: &Mailbox<P, I>,
    owed: i64,
) {
    if let Some(signal) = detached.signal() {
        let is_shared = images.iter().any(|served| share_signal(&served.mailbox, detached));
        take_off(signal, if is_shared { owed } else { i64::MAX });
    }
}

fn share_signal<P: Platform, I: Image>(one: &Mailbox<P, I>, other: &Mailbox<P, I>) -> bool {
    let name =
        |it: &Mailbox<P, I>| (it.image().device().address_space(), it.signal().map(Signal::wiring));
    name(one) == name(other)
}

/// Lowers the count by `owed`, but leaves no less than zero. Returns by how much it changed.
fn take_off(signal: &dyn Signal, owed: i64) -> i64 {
    let amount = owed.min(signal.count());
    if amount != 0 {
        signal.subtract(amount);
    }
    amount
}
