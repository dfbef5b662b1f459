//! Waiting for the peer: spin briefly, and then sleep on a doorbell without missing a wake-up.
//!
//! Ringing a doorbell takes a system call, so a side rings only if its peer has set a flag that says
//! it is asleep. The two sides follow the store-then-load handshake of Dekker's algorithm:
//!
//! ```text
//!     sleeper                 waker
//!     set the flag            publish work
//!     fence                   fence
//!     look for work           look at the flag
//!     wait                    ring
//! ```
//!
//! One of the two fences comes first, so at least one side sees what the other stored.

use core::mem;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::time::Duration;

use super::error::WaitError;
use crate::platform::Doorbell;
use crate::sync::{AtomicU32, fence};

/// The longest sleep. It bounds the delay if the peer dies, or fails to ring the doorbell.
pub(super) const LONGEST_SLEEP: Duration = Duration::from_millis(250);

/// How long an operation may wait for the other side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wait {
    /// Not at all.
    Never,
    /// Until this much time has passed since it first had to wait.
    For(Duration),
    /// For as long as the other side lives.
    Forever,
}

/// Something in shared memory to wait for.
pub(super) trait Waitable {
    /// A cheaper check, for spinning. It may miss what [`is_ready`](Self::is_ready) would find.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn quick_check(&mut self) -> bool {
        self.is_ready()
    }

    /// Whether there is something to act on, even if that is only an error.
    fn is_ready(&mut self) -> bool;

    /// Tells the other side whether to ring when this becomes ready.
    fn set_asleep(&mut self, asleep: bool);

    /// The flag is set, and there was nothing to act on.
    #[inline]
    fn note_asleep(&mut self) {}

    /// The sleeper's steps before it waits. If there is work, this clears the flag again and returns
    /// `false`.
    fn announce_sleep(&mut self) -> bool {
        self.set_asleep(true);
        fence(SeqCst);
        let may_sleep = !self.is_ready();
        if may_sleep {
            self.note_asleep();
        } else {
            self.set_asleep(false);
        }
        may_sleep
    }
}

/// A pair is ready when either of the two is.
impl<A: Waitable, B: Waitable> Waitable for (&mut A, &mut B) {
    fn is_ready(&mut self) -> bool {
        self.0.is_ready() || self.1.is_ready()
    }

    fn set_asleep(&mut self, asleep: bool) {
        self.0.set_asleep(asleep);
        self.1.set_asleep(asleep);
    }
}

/// The waker's steps after it has published. It clears `asleep`, so that it rings once per sleep.
#[inline]
pub(super) fn wake_sleeper(asleep: &AtomicU32, doorbell: &impl Doorbell) {
    fence(SeqCst);
    if asleep.load(Relaxed) != 0 {
        wake_once(asleep, doorbell);
    }
}

#[cold]
fn wake_once(asleep: &AtomicU32, doorbell: &impl Doorbell) {
    if asleep.swap(0, Relaxed) != 0 {
        doorbell.ring();
    }
}

/// The time limit of one operation, and the loop that waits until then. An operation that has to
/// wait several times has one deadline for them all.
pub(super) struct Deadline {
    wait: Wait,
    /// Set by the first wait, so that an operation which never waits never reads the clock.
    end: Option<Duration>,
    knows_peer_is_gone: bool,
}

impl Deadline {
    #[inline]
    pub(super) fn new(wait: Wait) -> Self {
        Self { wait, end: None, knows_peer_is_gone: false }
    }

    /// Whether the operation must succeed or fail without waiting.
    #[inline]
    pub(super) fn is_nonblocking(&self) -> bool {
        self.wait == Wait::Never
    }

    /// Spins and then sleeps, until `target` is ready.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn wait_for(
        &mut self,
        target: &mut impl Waitable,
        doorbell: &impl Doorbell,
    ) -> Result<(), WaitError> {
        let may_spin = self.wait == Wait::Forever || self.prepare_timed_spin(doorbell);
        if may_spin
            && doorbell.spin(
                #[cfg_attr(not(target_os = "none"), inline(always))]
                || target.quick_check(),
            )
        {
            return Ok(());
        }
        self.sleep(target, doorbell)
    }

    /// Whether there is time to spin. With little left, a long message does not prolong the spin.
    #[inline]
    fn prepare_timed_spin(&mut self, doorbell: &impl Doorbell) -> bool {
        let Ok(left) = self.time_left(doorbell) else { return false };
        if left < Duration::from_millis(10) {
            doorbell.note_long_message(0);
        }
        true
    }

    /// Sleeps until `target` is ready, the peer dies, the doorbell interrupts or time runs out.
    #[cold]
    fn sleep(
        &mut self,
        target: &mut impl Waitable,
        doorbell: &impl Doorbell,
    ) -> Result<(), WaitError> {
        loop {
            if doorbell.peer_is_gone() {
                // It may have written just before it died, so look once more, but only once.
                let is_first = !mem::replace(&mut self.knows_peer_is_gone, true);
                return if is_first && target.is_ready() {
                    Ok(())
                } else {
                    Err(WaitError::PeerGone)
                };
            }
            if doorbell.is_interrupted() {
                return Err(WaitError::Interrupted);
            }
            let timeout = self.time_left(doorbell)?.min(LONGEST_SLEEP);
            if !target.announce_sleep() {
                return Ok(());
            }
            doorbell.wait(timeout);
            target.set_asleep(false);
            if target.is_ready() {
                return Ok(());
            }
        }
    }

    #[inline]
    fn time_left(&mut self, doorbell: &impl Doorbell) -> Result<Duration, WaitError> {
        match self.wait {
            Wait::Never => Err(WaitError::WouldBlock),
            Wait::Forever => Ok(Duration::MAX),
            Wait::For(limit) => {
                let now = doorbell.now();
                let end = self.end.get_or_insert(now.saturating_add(limit));
                end.checked_sub(now).filter(|left| !left.is_zero()).ok_or(WaitError::TimedOut)
            }
        }
    }
}
