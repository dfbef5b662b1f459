//! A signal between threads.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::Addr;
use crate::device::threads::{self, lock};
use crate::device::{Doorbell, Signal, Wiring};

#[derive(Default)]
pub(super) struct HostSignal {
    count: AtomicI64,
    /// Held by a sleeper from its look at the count until it waits.
    gate: Mutex<()>,
    raised: Condvar,
}

impl Doorbell for HostSignal {
    fn ring(&self) {
        if self.count.fetch_add(1, Relaxed) == 0 {
            drop(lock(&self.gate));
            self.raised.notify_all();
        }
    }

    fn wait(&self, timeout: Duration) {
        let gate = lock(&self.gate);
        if self.count() == 0 {
            threads::wait(&self.raised, gate, timeout);
        }
    }

    fn now(&self) -> Duration {
        threads::now()
    }
}

impl Signal for HostSignal {
    fn count(&self) -> i64 {
        self.count.load(Relaxed)
    }

    fn subtract(&self, amount: i64) {
        self.count.fetch_sub(amount, Relaxed);
    }

    /// Waves call `ring`, so these addresses serve only as a name.
    fn wiring(&self) -> Wiring {
        Wiring::new(Addr::from_ptr(&self.count)).interrupt(Addr::from_ptr(&self.raised), 0)
    }
}
