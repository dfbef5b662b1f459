//! A signal between threads.

use std::sync::Condvar;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::device::{Doorbell, Signal, Wiring};
use crate::fork_locks::PerProcess;
use crate::{Addr, clock};

#[derive(Default)]
pub(super) struct HostSignal {
    count: AtomicI64,
    /// Held by a sleeper from its check of the count until it waits, so that no ring falls between.
    gate: PerProcess<()>,
    raised: Condvar,
}

impl Doorbell for HostSignal {
    fn ring(&self) {
        if self.count.fetch_add(1, Relaxed) == 0 {
            drop(self.gate.lock());
            self.raised.notify_all();
        }
    }

    fn wait(&self, timeout: Duration) {
        let gate = self.gate.lock();
        if self.count() == 0 {
            drop(self.raised.wait_timeout(gate, timeout));
        }
    }

    fn now(&self) -> Duration {
        clock::now()
    }
}

impl Signal for HostSignal {
    fn count(&self) -> i64 {
        self.count.load(Relaxed)
    }

    fn subtract(&self, amount: i64) {
        self.count.fetch_sub(amount, Relaxed);
    }

    /// Waves call `ring` and never store to these addresses, which only identify the signal.
    fn wiring(&self) -> Wiring {
        Wiring::new(Addr::from_ptr(&self.count)).interrupt(Addr::from_ptr(&self.raised), 0)
    }
}
