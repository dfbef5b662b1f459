//! Who starts and cancels a thread's timer, when another thread may stop its call at any moment.
//!
//! A stopper starts the timer only if the call is running, and the call does not end until the
//! stopper has done so. So the timer is never left ticking, and is never used after its thread has
//! deleted it.
//!
//! A loom model compiles this file, so it takes its atomics from the `timer` module.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::timer::{AtomicU32, AtomicUsize, Timer, pause};

const STOPPED: u32 = 0b001;
const RUNNING: u32 = 0b010;
/// A stopper has seen the call running, and has yet to start the timer.
const STARTING_TIMER: u32 = 0b100;

/// What one call shares with its stoppers.
#[derive(Debug, Default)]
pub(super) struct Request {
    state: AtomicU32,
    /// The timer of the call's thread, while it is `RUNNING`.
    timer: AtomicUsize,
}

impl Request {
    pub(super) fn stop(&self) {
        let stopped = |state| match state {
            RUNNING => Some(RUNNING | STOPPED | STARTING_TIMER),
            0 => Some(STOPPED),
            _ => None,
        };
        if self.state.fetch_update(AcqRel, Relaxed, stopped) == Ok(RUNNING) {
            Timer::from_bits(self.timer.load(Relaxed)).start();
            self.state.fetch_and(!STARTING_TIMER, Release);
        }
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.state.load(Acquire) & STOPPED != 0
    }

    /// Returns whether it was stopped, in which case the timer may be ticking.
    fn end(&self, timer: Timer) -> bool {
        let mut state = self.state.fetch_and(!RUNNING, Acquire);
        // The child of a fork does not have the stopper's thread.
        while state & STARTING_TIMER != 0 && timer.is_of_this_process() {
            pause();
            state = self.state.load(Acquire);
        }
        state & STOPPED != 0
    }
}

/// An earlier stop has not started the timer, so the caller then asks whether there was one.
pub(super) fn begin_call(timer: Timer, request: Option<&Request>, has_deadline: bool) {
    if let Some(request) = request {
        request.timer.store(timer.to_bits(), Relaxed);
        request.state.fetch_or(RUNNING, Release);
    }
    if has_deadline {
        timer.start();
    }
}

pub(super) fn end_call(
    timer: Timer,
    request: Option<&Request>,
    has_deadline: bool,
    outer_calls_need_ticks: impl FnOnce() -> bool,
) {
    if request.is_some_and(|request| request.end(timer)) || has_deadline {
        // Asking first would lose an outer call's stop that came between the two.
        timer.cancel();
        if outer_calls_need_ticks() {
            timer.start();
        }
    }
}
