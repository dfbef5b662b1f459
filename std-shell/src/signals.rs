//! The signal masks of threads.

#![allow(unsafe_code, reason = "only libc has signal masks")]

use std::cell::Cell;
use std::{mem, ptr};

use libc::{c_int, sigset_t};

/// A thread that blocks one of these and then causes it is killed, and no handler runs.
const FAULTS: [c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS];

thread_local! {
    /// What [`Mask::keep_on_worker`] has given this thread.
    static KEPT: Cell<Option<Mask>> = const { Cell::new(None) };
}

/// A set of signals that a thread blocks.
#[derive(Clone, Copy)]
pub struct Mask(sigset_t);

impl Mask {
    /// This thread's mask.
    pub fn current() -> Self {
        Self::of(&[]).apply(libc::SIG_BLOCK)
    }

    /// Blocks all signals but faults on this thread, and returns the mask that it had.
    pub(crate) fn block_all() -> Self {
        let mut all = Self::of(&[]);
        // SAFETY: the calls only change the set.
        unsafe {
            libc::sigfillset(&raw mut all.0);
            for fault in FAULTS {
                libc::sigdelset(&raw mut all.0, fault);
            }
        }
        all.apply(libc::SIG_BLOCK)
    }

    /// Runs `body` with this mask.
    pub(crate) fn around<R>(&self, body: impl FnOnce() -> R) -> R {
        let _restore = Restore(self.install());
        body()
    }

    /// Gives this worker the mask until [`end_keeping`](Self::end_keeping). A run of calls with
    /// the same mask then takes no system call for each.
    pub(crate) fn keep_on_worker(&self) {
        if KEPT.replace(Some(*self)).is_none_or(|kept| kept.bytes() != self.bytes()) {
            self.install();
        }
    }

    /// Blocks this worker's signals again, if it has kept a mask.
    pub(crate) fn end_keeping() {
        if KEPT.take().is_some() {
            Self::block_all();
        }
    }

    fn bytes(self) -> [u8; size_of::<sigset_t>()] {
        // SAFETY: a set is an array of integers.
        unsafe { mem::transmute(self.0) }
    }

    /// The set of these signals.
    pub fn of(signals: &[c_int]) -> Self {
        // SAFETY: zeros are a value of a set, and the calls only change that set.
        unsafe {
            let mut set = mem::zeroed();
            libc::sigemptyset(&raw mut set);
            for &signal in signals {
                libc::sigaddset(&raw mut set, signal);
            }
            Self(set)
        }
    }

    /// This set and `signal`.
    pub(crate) fn and(mut self, signal: c_int) -> Self {
        // SAFETY: this only changes the set.
        unsafe { libc::sigaddset(&raw mut self.0, signal) };
        self
    }

    /// This set and those of `other` that the kernel knows. A signal's context has no more.
    pub(crate) fn with(self, other: &sigset_t) -> Self {
        // SAFETY: this only reads the set.
        let is_member = |&signal: &c_int| unsafe { libc::sigismember(other, signal) == 1 };
        (1..=libc::SIGRTMAX()).filter(is_member).fold(self, Self::and)
    }

    /// Blocks these signals on this thread.
    pub fn block(&self) {
        self.apply(libc::SIG_BLOCK);
    }

    /// Unblocks these signals on this thread, and returns the mask that it had.
    pub(crate) fn unblock(&self) -> Self {
        self.apply(libc::SIG_UNBLOCK)
    }

    pub(crate) fn contains(&self, signal: c_int) -> bool {
        // SAFETY: this only reads the set.
        unsafe { libc::sigismember(&raw const self.0, signal) == 1 }
    }

    /// Changes this thread's mask as `how` says, and returns the one that it had.
    fn apply(&self, how: c_int) -> Self {
        let mut before = Self::of(&[]);
        // SAFETY: both sets live, and any mask is sound.
        unsafe { libc::pthread_sigmask(how, &raw const self.0, &raw mut before.0) };
        before
    }

    /// Gives this thread the mask, and returns the one that it had.
    pub fn install(&self) -> Self {
        self.apply(libc::SIG_SETMASK)
    }
}

/// Puts a thread's mask back, also after a panic.
struct Restore(Mask);

impl Drop for Restore {
    fn drop(&mut self) {
        self.0.install();
    }
}

/// Runs `spawn` so that the threads which it starts take none of the program's signals. They
/// inherit this thread's mask, and could not change their own soon enough.
pub(crate) fn with_signals_blocked<R>(spawn: impl FnOnce() -> R) -> R {
    let _restore = Restore(Mask::block_all());
    spawn()
}

/// Runs `write`, and if that fails, discards the `SIGPIPE` that it may have raised.
///
/// A blocking write to a pipe can raise the signal and still return a short count, so `write` must
/// then go on until it has written everything or has failed.
///
/// # Errors
///
/// That of `write`.
pub fn without_sigpipe<T, E>(write: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    let (sigpipe, mut pending) = (Mask::of(&[libc::SIGPIPE]), Mask::of(&[]));
    let before = sigpipe.apply(libc::SIG_BLOCK);
    let was_blocked = before.contains(libc::SIGPIPE);
    if was_blocked {
        // SAFETY: this only fills the set.
        unsafe { libc::sigpending(&raw mut pending.0) };
    }
    let outcome = write();
    // One that was pending already is the program's own, and ours has merged with it.
    if outcome.is_err() && !pending.contains(libc::SIGPIPE) {
        // SAFETY: the set lives, and zeros are a time.
        unsafe { libc::sigtimedwait(&raw const sigpipe.0, ptr::null_mut(), &mem::zeroed()) };
    }
    if !was_blocked {
        before.install();
    }
    outcome
}
