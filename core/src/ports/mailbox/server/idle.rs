//! What a server does when it finds no work: it sleeps until an interrupt if it can rely on one,
//! and otherwise polls with a growing interval.
//!
//! A wave *rings* when it opens a port: it adds one to the signal's count, and interrupts the host
//! only if the count was zero. The server subtracts one for each port that it has closed, but only
//! when it runs out of work. So a busy server causes no interrupts, as with a network driver's
//! interrupt mitigation. If the subtraction leaves zero, the server sleeps on the signal. Otherwise
//! some wave has rung and not yet sent, no interrupt will come for it, and the server polls.
//!
//! The count can be wrong, since the second packet of an unhandled request looks like a request
//! that never rang. So the count is never taken below zero, the server polls for a while after any
//! sign that it is wrong, and every sleep has a timeout.

use core::mem;
use core::time::Duration;

use super::Mailbox;
use super::port_table::{AttachedImage, HandlerSet};
use crate::platform::{Doorbell, Image, Platform, Signal};

pub(crate) const MIN_POLL_INTERVAL: Duration = Duration::from_micros(50);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The longest sleep on a signal, and so the longest delay that a lost interrupt can cause.
const MAX_SLEEP: Duration = Duration::from_millis(250);
/// The polling interval is the idle time divided by this, so that polling lengthens a gap between
/// two requests by at most that fraction.
const IDLE_TIME_DIVISOR: u32 = 8;
/// How long the signal is not relied on after a sign of trouble.
const DISTRUST_PERIOD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct IdlePolicy {
    /// Whether there has been work since the last wait. It is a flag and not a time, so that a busy
    /// server need not read the clock.
    pub(super) has_worked: bool,
    idle_since: Duration,
    distrust_until: Duration,
}

impl IdlePolicy {
    /// See [`Server::rest`](super::Server::rest).
    pub(super) fn wait<P: Platform, I: Image>(
        &mut self,
        images: &mut [AttachedImage<P, I>],
        handlers: &mut HandlerSet<P>,
        doorbell: &impl Doorbell,
        sleep: impl FnOnce(&I, Duration) -> bool,
    ) {
        subtract_served_rings(images, handlers);
        let now = doorbell.now();
        if mem::take(&mut self.has_worked) {
            self.idle_since = now;
        }
        if mem::take(&mut handlers.count_is_suspect) {
            self.distrust_until = now.saturating_add(DISTRUST_PERIOD);
        }

        let Some(first) = images.first() else { return doorbell.wait(Duration::MAX) };
        let Some(signal) = reliable_signal(images).filter(|_| now >= self.distrust_until) else {
            let interval = now.saturating_sub(self.idle_since) / IDLE_TIME_DIVISOR;
            return doorbell.wait(interval.clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL));
        };
        let was_rung = sleep(first.mailbox.image(), MAX_SLEEP);
        let has_rings = signal.count() != 0;
        images[0].ports.served_rings += i64::from(was_rung);
        self.has_worked = has_rings;
        // If the sleep timed out although a wave had rung, its interrupt was lost, and the next may
        // be lost too.
        handlers.count_is_suspect = has_rings && doorbell.now().saturating_sub(now) >= MAX_SLEEP;
    }
}

/// The signal that will interrupt a sleep as soon as any image has work, if there is one.
fn reliable_signal<P: Platform, I: Image>(images: &[AttachedImage<P, I>]) -> Option<&dyn Signal> {
    let first = &images.first()?.mailbox;
    let signal = first.signal()?;
    let can_sleep = |attached: &AttachedImage<P, I>| {
        attached.ports.open == 0 && share_signal(&attached.mailbox, first)
    };
    let is_reliable =
        signal.wiring().interrupt.is_some() && images.iter().all(can_sleep) && signal.count() == 0;
    is_reliable.then_some(signal)
}

/// Subtracts the rings of the exchanges that have been closed from their signals' counts.
pub(super) fn subtract_served_rings<P: Platform, I: Image>(
    images: &mut [AttachedImage<P, I>],
    handlers: &mut HandlerSet<P>,
) {
    for attached in images {
        let served_rings = mem::take(&mut attached.ports.served_rings);
        if let Some(signal) = attached.mailbox.signal() {
            handlers.count_is_suspect |= subtract_at_most(signal, served_rings) != served_rings;
        }
    }
}

/// Subtracts a detached image's rings from the count. If it was the last image on its signal, the
/// count is cleared, which also removes the rings of waves that never sent.
pub(super) fn subtract_rings_of_detached<P: Platform, I: Image>(
    images: &[AttachedImage<P, I>],
    detached: &Mailbox<P, I>,
    served_rings: i64,
) {
    if let Some(signal) = detached.signal() {
        let is_shared = images.iter().any(|attached| share_signal(&attached.mailbox, detached));
        subtract_at_most(signal, if is_shared { served_rings } else { i64::MAX });
    }
}

fn share_signal<P: Platform, I: Image>(one: &Mailbox<P, I>, other: &Mailbox<P, I>) -> bool {
    let name =
        |it: &Mailbox<P, I>| (it.image().device().address_space(), it.signal().map(Signal::wiring));
    name(one) == name(other)
}

/// Lowers the count by `served_rings`, but not below zero. Returns by how much it changed.
fn subtract_at_most(signal: &dyn Signal, served_rings: i64) -> i64 {
    let amount = served_rings.min(signal.count());
    if amount != 0 {
        signal.subtract(amount);
    }
    amount
}
