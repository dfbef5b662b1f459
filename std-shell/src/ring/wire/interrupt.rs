//! Ending another thread's wait for a ring. The loom models compile this file.

use std::sync::atomic::Ordering::SeqCst;

use crate::ring::threads::AtomicBool;
use crate::ring::wire::doorbell::Futex;

/// Lets other threads end the waits on a doorbell that sleeps on `futex`.
#[derive(Debug)]
pub(crate) struct Interrupt {
    is_raised: AtomicBool,
    futex: Futex,
}

impl Interrupt {
    pub(crate) fn new(futex: Futex) -> Self {
        Self { is_raised: AtomicBool::new(false), futex }
    }

    /// Ends the current wait, and every later one until [`clear`](Self::clear).
    pub(crate) fn raise(&self) {
        self.is_raised.store(true, SeqCst);
        self.futex.wake();
    }

    pub(crate) fn clear(&self) {
        self.is_raised.store(false, SeqCst);
    }

    pub(crate) fn is_raised(&self) -> bool {
        self.is_raised.load(SeqCst)
    }
}
