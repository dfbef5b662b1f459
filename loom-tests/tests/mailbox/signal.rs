//! A signal as a driver's is: a count, and an interrupt that is a later step and is not kept.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use jitport_core::platform::{Addr, Doorbell, Signal, Wiring};
use loom::sync::atomic::AtomicI64;
use loom::sync::{Condvar, Mutex};

#[derive(Default)]
pub(crate) struct Interrupt {
    count: AtomicI64,
    gate: Mutex<()>,
    raised: Condvar,
}

impl Doorbell for Interrupt {
    fn ring(&self) {
        if self.count.fetch_add(1, Relaxed) == 0 {
            drop(self.gate.lock());
            self.raised.notify_one();
        }
    }

    fn wait(&self, _timeout: Duration) {
        let gate = self.gate.lock().unwrap();
        if self.count() == 0 {
            drop(self.raised.wait(gate));
        }
    }

    fn now(&self) -> Duration {
        Duration::ZERO
    }
}

impl Signal for Interrupt {
    fn count(&self) -> i64 {
        self.count.load(Relaxed)
    }

    fn subtract(&self, amount: i64) {
        assert!(self.count.fetch_sub(amount, Relaxed) >= amount);
    }

    fn wiring(&self) -> Wiring {
        Wiring::new(Addr::new(8)).interrupt(Addr::new(16), 1)
    }
}

/// What a wave waits on within an exchange.
pub(crate) struct Yield;

impl Doorbell for Yield {
    fn ring(&self) {}

    fn wait(&self, _timeout: Duration) {
        loom::thread::yield_now();
    }

    fn now(&self) -> Duration {
        Duration::ZERO
    }

    fn spin(&self, _ready: impl FnMut() -> bool) -> bool {
        false
    }
}
