//! A thread's timer, as the kernel keeps it. The lock is the kernel's own.

use loom::sync::Mutex;
pub(super) use loom::sync::atomic::{AtomicU32, AtomicUsize};
pub(super) use loom::thread::yield_now as pause;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    Idle,
    Ticking,
    Deleted,
}

loom::lazy_static! {
    static ref STATE: Mutex<State> = Mutex::new(State::Idle);
}

#[derive(Clone, Copy)]
pub(super) struct Timer;

const ID: usize = 7;

impl Timer {
    pub(super) fn state(self) -> State {
        *STATE.lock().unwrap()
    }

    pub(super) fn start(self) {
        self.set(State::Ticking);
    }

    pub(super) fn cancel(self) {
        self.set(State::Idle);
    }

    /// Returns the state that it had.
    pub(super) fn set(self, state: State) -> State {
        let before = std::mem::replace(&mut *STATE.lock().unwrap(), state);
        assert_ne!(before, State::Deleted, "the id may be another timer's by now");
        before
    }

    pub(super) fn is_of_this_process(self) -> bool {
        true
    }

    pub(super) fn to_bits(self) -> usize {
        ID
    }

    pub(super) fn from_bits(bits: usize) -> Self {
        assert_eq!(bits, ID);
        Self
    }
}
