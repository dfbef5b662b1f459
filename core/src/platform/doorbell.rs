//! How one side of a port sleeps, and how the other wakes it.

use core::ops::Range;
use core::time::Duration;

/// How often [`Doorbell::spin`] polls by default: some microseconds' worth.
const POLLS: u32 = 256;

/// One side's means to wake the other side, and to sleep until it is woken in turn.
///
/// A doorbell carries no data. A port spins, announces in shared memory that it will sleep, polls
/// once more, and only then waits; its peer rings only if it sees the announcement. A port also
/// polls again after every timeout, so a ring that is lost delays a message and never loses it.
///
/// On a board, `ring` and `wait` can be AArch64's `sev` and `wfe`, or can do nothing at all.
pub trait Doorbell {
    /// Ends the other side's [`wait`](Self::wait), or its next one if it is not waiting yet.
    ///
    /// This must not block, whatever the other side does.
    fn ring(&self);

    /// Sleeps until the other side rings, or for `timeout`, which can be [`Duration::MAX`]. It may
    /// return early for no reason.
    fn wait(&self, timeout: Duration);

    /// The time since any fixed moment. Timeouts are measured with it.
    fn now(&self) -> Duration;

    /// Polls `ready` for as long as that is cheaper than a sleep. Returns whether it came true.
    fn spin(&self, mut ready: impl FnMut() -> bool) -> bool
    where
        Self: Sized,
    {
        (0..POLLS).any(|_| {
            core::hint::spin_loop();
            ready()
        })
    }

    /// Whether the other side has died, with everything that it wrote now visible.
    ///
    /// A sender asks before each message, so the answer must be cheap. It may be a little late.
    fn peer_is_gone(&self) -> bool {
        false
    }

    /// Whether a ring server with such doorbells is told which client rang, through
    /// `internal::ring::rang`. Its owner then also polls it every 250 ms, and after a `Deferred` is
    /// dropped.
    #[doc(hidden)]
    fn says_who_rang() -> bool
    where
        Self: Sized,
    {
        false
    }

    /// Until the next call with the same `is_writing`, the program uses these words of a ring's
    /// region in place. The child of a `fork` then needs a copy of them.
    #[doc(hidden)]
    fn note_in_place(&self, _is_writing: bool, _words: Range<usize>) {}

    /// A message of `len` bytes has just passed. The other side takes a while to read it or to
    /// write the next, so the next [`spin`](Self::spin) pays for that much longer.
    #[doc(hidden)]
    fn note_long_message(&self, _len: usize) {}

    /// Whether this side has something else to attend to, and must not go back to sleep.
    fn is_interrupted(&self) -> bool {
        false
    }
}
