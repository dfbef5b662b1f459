//! The shell's `AsyncClient` as it ships, with loom's threads and a client that has no sockets.

#[allow(unreachable_pub, reason = "as it ships")]
#[path = "../../../std-shell/src/ring/awaiting/mod.rs"]
mod awaiting;
#[path = "../../../std-shell/src/ring/wire/interrupt.rs"]
pub(crate) mod interrupt;

use std::sync::Arc;
use std::time::Duration;

use jitport_core::internal::fake::Fake;
use jitport_core::platform::Doorbell;
use jitport_core::ports::Wait;
use jitport_core::ports::ring::{self, Port, Reply, RingError, Ticket};

pub(crate) use self::awaiting::AsyncClient;
use self::interrupt::Interrupt;
use self::wire::doorbell::Futex;
use crate::rig::{Bell, Words};

mod threads {
    pub(super) use loom::sync::atomic::AtomicBool;
    pub(super) use loom::sync::{Condvar, Mutex};

    pub(super) fn lock<T>(mutex: &Mutex<T>) -> loom::sync::MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }

    pub(super) fn spawn(run: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
        crate::rig::spawn(run);
        Ok(())
    }
}

mod wire {
    pub(super) use super::interrupt;

    pub(super) mod doorbell {
        use jitport_core::platform::Doorbell;

        /// The bell whose ring wakes the client.
        #[derive(Debug)]
        pub(crate) struct Futex(pub(crate) crate::rig::Bell);

        impl Futex {
            pub(crate) fn wake(&self) {
                self.0.ring();
            }
        }
    }

    pub(super) mod fork {
        pub(crate) struct Origin;

        impl Origin {
            pub(crate) fn here() -> Self {
                Self
            }

            pub(crate) fn check(&self) -> Result<(), crate::ring::RingError> {
                Ok(())
            }
        }
    }
}

struct InterruptibleBell(Bell, Arc<Interrupt>);

impl Doorbell for InterruptibleBell {
    fn ring(&self) {
        self.0.ring();
    }

    fn wait(&self, timeout: Duration) {
        self.0.wait(timeout);
    }

    fn now(&self) -> Duration {
        self.0.now()
    }

    fn spin(&self, _ready: impl FnMut() -> bool) -> bool {
        false
    }

    fn is_interrupted(&self) -> bool {
        self.1.is_raised()
    }
}

pub(crate) struct Client(ring::Client<Fake, Words, InterruptibleBell>, Arc<Interrupt>);

impl Client {
    pub(crate) fn new(platform: &Fake, port: Port<Words>, bell: Bell, servers_bell: Bell) -> Self {
        let interrupt = Arc::new(Interrupt::new(Futex(servers_bell)));
        Self(
            ring::Client::new(platform, port, InterruptibleBell(bell, Arc::clone(&interrupt))),
            interrupt,
        )
    }

    fn make_interruptible(&mut self) -> Result<Arc<Interrupt>, RingError> {
        Ok(Arc::clone(&self.1))
    }

    fn post(&mut self, opcode: u32, bytes: &[u8], wait: Wait) -> Result<(), RingError> {
        self.0.post(opcode, bytes, wait).map_err(explain)
    }

    fn request(&mut self, opcode: u32, bytes: &[u8], wait: Wait) -> Result<Ticket, RingError> {
        self.0.request(opcode, bytes, wait).map_err(explain)
    }

    fn receive(&mut self, wait: Wait) -> Result<Reply<'_>, RingError> {
        self.0.receive(wait).map_err(explain)
    }
}

/// The shell's client has this name for an interrupted wait.
fn explain(error: RingError) -> RingError {
    if error == RingError::Interrupted { RingError::OwnServer } else { error }
}
