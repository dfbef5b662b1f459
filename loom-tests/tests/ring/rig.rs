//! The smallest port, and a doorbell without a timeout: loom reports a lost ring as a deadlock.

use std::sync::Arc;
use std::time::Duration;

use jitport_core::platform::Doorbell;
use jitport_core::ports::ring::{Limits, Port, Word};
use loom::sync::{Condvar, Mutex};
use loom::thread::{self, JoinHandle};

pub(crate) type Words = Arc<[Word]>;

/// Runs `story` under every schedule with at most three preemptions.
pub(crate) fn model(story: fn()) {
    model_with_preemptions(3, story);
}

pub(crate) fn model_with_preemptions(most: usize, story: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(most);
    builder.max_branches = 10_000;
    // The model's first thread has too little stack for a server.
    builder.check(move || spawn(story).join().unwrap());
}

pub(crate) fn spawn<T: Send + 'static>(run: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 15).spawn(run).unwrap()
}

/// Both ends of a port whose rings hold two lines. The second record wraps the position to zero.
pub(crate) fn port() -> (Port<Words>, Port<Words>) {
    port_with_loans(0)
}

pub(crate) fn port_with_loans(loan_len: usize) -> (Port<Words>, Port<Words>) {
    let limits = Limits::new().ring_len(128).loan_len(loan_len);
    let words: Words = (0..limits.region_len().unwrap() / 4).map(|_| Word::new(0)).collect();
    (Port::create(words.clone(), limits).unwrap(), Port::open(words).unwrap())
}

#[derive(Debug, Default)]
struct Latch {
    is_rung: Mutex<bool>,
    changed: Condvar,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Bell {
    own: Arc<Latch>,
    peer: Arc<Latch>,
    /// Whether a spin polls once, and not never.
    pub(crate) spins: bool,
}

impl Bell {
    pub(crate) fn pair() -> (Self, Self) {
        let one = Self::default();
        (Self { own: one.peer.clone(), peer: one.own.clone(), spins: false }, one)
    }
}

impl Doorbell for Bell {
    fn ring(&self) {
        *self.peer.is_rung.lock().unwrap() = true;
        self.peer.changed.notify_one();
    }

    fn wait(&self, _timeout: Duration) {
        let mut is_rung = self.own.is_rung.lock().unwrap();
        while !*is_rung {
            is_rung = self.own.changed.wait(is_rung).unwrap();
        }
        *is_rung = false;
    }

    fn now(&self) -> Duration {
        Duration::ZERO
    }

    fn spin(&self, mut ready: impl FnMut() -> bool) -> bool {
        self.spins && ready()
    }
}
