//! Sleeping without missing a wake-up.
//!
//! ```text
//!     sleeper                 waker
//!     announce sleep          publish work
//!     fence                   fence
//!     look for work           look for a sleeper
//!     wait                    ring
//! ```
//!
//! One of the two fences comes first, so at least one side sees what the other stored.

use core::mem;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::time::Duration;

use crate::platform::Doorbell;
use crate::sync::{AtomicU32, fence};

/// The longest sleep, and so the longest delay that a lost ring can cause.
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

/// Why a wait ended without what it waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unready {
    WouldBlock,
    TimedOut,
    Interrupted,
    PeerGone,
}

/// Something in shared memory to wait for.
pub(super) trait Awaited {
    /// A quick look, for spinning. It may miss what [`is_ready`](Self::is_ready) would find.
    #[inline(always)]
    fn glance(&mut self) -> bool {
        self.is_ready()
    }

    /// Whether there is something to act on, be it only an error.
    fn is_ready(&mut self) -> bool;

    /// Tells the other side whether to ring when this becomes ready.
    fn set_asleep(&mut self, asleep: bool);

    /// The sleeper's half, up to the wait. Returns `false`, and is awake, if there is work.
    fn announce_sleep(&mut self) -> bool {
        self.set_asleep(true);
        fence(SeqCst);
        let may_sleep = !self.is_ready();
        if !may_sleep {
            self.set_asleep(false);
        }
        may_sleep
    }
}

/// Whichever of two comes first.
impl<A: Awaited, B: Awaited> Awaited for (&mut A, &mut B) {
    fn is_ready(&mut self) -> bool {
        self.0.is_ready() || self.1.is_ready()
    }

    fn set_asleep(&mut self, asleep: bool) {
        self.0.set_asleep(asleep);
        self.1.set_asleep(asleep);
    }
}

/// The waker's half, after it has published: rings if `asleep` is set, and only once per sleep.
#[inline]
pub(super) fn wake_sleeper(asleep: &AtomicU32, doorbell: &impl Doorbell) {
    fence(SeqCst);
    if asleep.load(Relaxed) != 0 {
        ring_once(asleep, doorbell);
    }
}

#[cold]
fn ring_once(asleep: &AtomicU32, doorbell: &impl Doorbell) {
    if asleep.swap(0, Relaxed) != 0 {
        doorbell.ring();
    }
}

/// What is left of a [`Wait`], over all the waits of one operation.
pub(super) struct Patience {
    wait: Wait,
    /// The clock is not read before there is something to wait for.
    deadline: Option<Duration>,
    knows_peer_is_gone: bool,
}

impl Patience {
    #[inline]
    pub(super) fn new(wait: Wait) -> Self {
        Self { wait, deadline: None, knows_peer_is_gone: false }
    }

    /// Whether the operation must succeed or fail without waiting.
    #[inline]
    pub(super) fn is_none(&self) -> bool {
        self.wait == Wait::Never
    }

    /// Spins and then sleeps, until `awaited` is ready.
    #[inline(always)]
    pub(super) fn wait_for(
        &mut self,
        awaited: &mut impl Awaited,
        doorbell: &impl Doorbell,
    ) -> Result<(), Unready> {
        let may_spin = self.wait == Wait::Forever || self.time_left(doorbell).is_ok();
        if may_spin
            && doorbell.spin(
                #[inline(always)]
                || awaited.glance(),
            )
        {
            return Ok(());
        }
        self.sleep(awaited, doorbell)
    }

    #[cold]
    fn sleep(
        &mut self,
        awaited: &mut impl Awaited,
        doorbell: &impl Doorbell,
    ) -> Result<(), Unready> {
        loop {
            if doorbell.peer_is_gone() {
                // It may have written since the last look, but it cannot do so twice.
                let is_news = !mem::replace(&mut self.knows_peer_is_gone, true);
                return if is_news && awaited.is_ready() { Ok(()) } else { Err(Unready::PeerGone) };
            }
            if doorbell.is_interrupted() {
                return Err(Unready::Interrupted);
            }
            let timeout = self.time_left(doorbell)?.min(LONGEST_SLEEP);
            if !awaited.announce_sleep() {
                return Ok(());
            }
            doorbell.wait(timeout);
            awaited.set_asleep(false);
            if awaited.is_ready() {
                return Ok(());
            }
        }
    }

    #[inline]
    fn time_left(&mut self, doorbell: &impl Doorbell) -> Result<Duration, Unready> {
        match self.wait {
            Wait::Never => Err(Unready::WouldBlock),
            Wait::Forever => Ok(Duration::MAX),
            Wait::For(limit) => {
                let now = doorbell.now();
                let deadline = self.deadline.get_or_insert(now.saturating_add(limit));
                deadline.checked_sub(now).filter(|left| !left.is_zero()).ok_or(Unready::TimedOut)
            }
        }
    }
}
