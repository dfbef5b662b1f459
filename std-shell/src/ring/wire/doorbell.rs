//! Doorbells: how one side of a port sleeps, and wakes the other.
//!
//! Clients and stream writers sleep on a futex in the shared memory, which is cheapest. Servers and
//! stream readers must wait for other descriptors too, so they sleep by polling the port's socket,
//! on which any byte is a wake-up. An eventfd would not do: a peer that shared it could fill its
//! counter, and so make our writes block. The server's doorbells are in `server::poller`.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use jitport_core::platform::Doorbell;
use rustix::event::PollFlags;
use rustix::thread::futex;
use rustix::time::{ClockId, Timespec, clock_gettime};

use super::interrupt::Interrupt;
use super::memory::Memory;
use super::peer::{Peer, SocketState};
use crate::clock::now;
use crate::ring::server::Status;
use crate::spin::Spinner;

/// A shared word that `wake` sets to 1, and that the sleeper sets back to 0 when it has woken.
#[derive(Clone, Debug)]
pub(crate) struct Futex {
    pub(crate) memory: Memory,
    index: usize,
}

impl Futex {
    pub(crate) fn new(memory: &Memory, index: usize) -> Self {
        Self { memory: memory.clone(), index }
    }

    fn word(&self) -> &AtomicU32 {
        self.memory.futex(self.index)
    }

    pub(crate) fn wake(&self) {
        self.word().store(1, SeqCst);
        let _ = futex::wake(self.word(), futex::Flags::empty(), 1);
    }

    fn wait(&self, timeout: Duration) {
        // A wake-up, a timeout and a signal all mean the same to the caller: look again.
        let _ = futex::wait(self.word(), futex::Flags::empty(), 0, Some(&timespec(timeout)));
        self.word().swap(0, SeqCst);
    }
}

/// Sleeps on a futex, and wakes a peer that polls the socket. The peer's death does not wake a
/// futex, so it is noticed when a sleep times out.
#[derive(Debug)]
pub(crate) struct FutexDoorbell {
    own_futex: Futex,
    peer: Peer,
    spinner: Spinner,
    ticker: Ticker,
    is_gone: Cell<bool>,
    /// The server, if it is known to be in this process.
    server: Option<Arc<Status>>,
    interrupt: Option<Arc<Interrupt>>,
}

impl FutexDoorbell {
    pub(crate) fn new(own_futex: Futex, peer: Peer, server: Option<Arc<Status>>) -> Self {
        let (spinner, ticker, is_gone) = Default::default();
        Self { own_futex, peer, spinner, ticker, is_gone, server, interrupt: None }
    }

    pub(crate) fn make_interruptible(&mut self) -> Arc<Interrupt> {
        let interrupt = Interrupt::new(self.own_futex.clone());
        Arc::clone(self.interrupt.insert(Arc::new(interrupt)))
    }

    #[inline(never)]
    fn spin_unless(&self, interrupt: &Interrupt, mut ready: impl FnMut() -> bool) -> bool {
        self.spinner.spin_if_paying(|| interrupt.is_raised() || ready()) && !interrupt.is_raised()
    }

    #[cold]
    fn check_peer(&self) {
        self.is_gone.update(|is_gone| is_gone || self.peer.is_gone());
    }
}

impl Doorbell for FutexDoorbell {
    fn ring(&self) {
        self.peer.wake();
    }

    fn wait(&self, timeout: Duration) {
        self.own_futex.wait(timeout);
    }

    fn now(&self) -> Duration {
        now()
    }

    #[inline(always)]
    fn spin(&self, ready: impl FnMut() -> bool) -> bool {
        match &self.interrupt {
            None => self.spinner.spin_if_paying(ready),
            Some(interrupt) => self.spin_unless(interrupt, ready),
        }
    }

    #[inline(always)]
    fn peer_is_gone(&self) -> bool {
        if self.ticker.has_ticked() {
            self.check_peer();
        }
        self.is_gone.get()
    }

    fn note_long_message(&self, len: usize) {
        self.spinner.allow_for(len);
    }

    fn note_in_place(&self, is_writing: bool, words: Range<usize>) {
        self.own_futex.memory.note_in_place(is_writing, words);
    }

    /// Also ends the wait if it is on the server's own thread, where it would be a deadlock.
    fn is_interrupted(&self) -> bool {
        self.interrupt.as_deref().is_some_and(Interrupt::is_raised)
            || self.server.as_ref().is_some_and(|server| server.is_served_here())
    }
}

/// Sleeps by polling the socket, and wakes a peer that sleeps on a futex.
#[derive(Debug)]
pub(crate) struct SocketDoorbell {
    peer: Peer,
    peer_futex: Futex,
    spinner: Spinner,
    is_gone: Cell<bool>,
}

impl SocketDoorbell {
    pub(crate) fn new(peer: Peer, peer_futex: Futex) -> Self {
        Self { peer, peer_futex, spinner: Spinner::default(), is_gone: Cell::new(false) }
    }
}

impl Doorbell for SocketDoorbell {
    fn ring(&self) {
        self.peer_futex.wake();
    }

    fn wait(&self, timeout: Duration) {
        if self.peer.poll(PollFlags::IN, timeout) && self.peer.drain() == SocketState::Closed {
            self.is_gone.set(true);
        }
    }

    fn now(&self) -> Duration {
        now()
    }

    #[inline(always)]
    fn spin(&self, ready: impl FnMut() -> bool) -> bool {
        self.spinner.spin_if_paying(ready)
    }

    fn peer_is_gone(&self) -> bool {
        self.is_gone.get()
    }
}

/// Limits how often a hot path makes a system call. It reads the coarse clock, which takes a few
/// nanoseconds, and which advances with the kernel's tick, every 1 to 10 ms.
#[derive(Debug, Default)]
pub(crate) struct Ticker(Cell<Timespec>);

impl Ticker {
    /// Whether there has been a tick since this was last asked.
    #[inline(always)]
    pub(crate) fn has_ticked(&self) -> bool {
        let tick = clock_gettime(ClockId::MonotonicCoarse);
        let is_new = tick != self.0.get();
        if is_new {
            self.0.set(tick);
        }
        is_new
    }
}

pub(crate) fn timespec(duration: Duration) -> Timespec {
    duration.try_into().unwrap_or(Timespec { tv_sec: i64::MAX, tv_nsec: 0 })
}
