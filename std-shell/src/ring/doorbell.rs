//! Doorbells between processes.
//!
//! A port has two kinds of bell. A futex in the shared memory is the cheaper. The socket that
//! carried the port can be polled beside other descriptors. It stands in for an eventfd, on which a
//! peer that shared it could make a ring block.
//!
//! Clients and stream writers sleep on a futex; servers and stream readers on the socket.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use jitport_core::platform::Doorbell;
use rustix::event::PollFlags;
use rustix::thread::futex;

use super::clock::{Ticker, timespec};
use super::memory::Memory;
use super::peer::{Heard, Peer};
use super::status::Status;
use crate::clock::now;
use crate::spin::Spinner;

/// A shared word that is not zero while a ring is unheard.
#[derive(Debug)]
pub(super) struct Futex {
    memory: Memory,
    index: usize,
}

impl Futex {
    pub(super) fn new(memory: &Memory, index: usize) -> Self {
        Self { memory: memory.clone(), index }
    }

    fn word(&self) -> &AtomicU32 {
        self.memory.futex(self.index)
    }

    pub(super) fn ring(&self) {
        self.word().store(1, SeqCst);
        let _ = futex::wake(self.word(), futex::Flags::empty(), 1);
    }

    fn wait(&self, timeout: Duration) {
        // A ring, a timeout and a signal all mean the same to the caller: look again.
        let _ = futex::wait(self.word(), futex::Flags::empty(), 0, Some(&timespec(timeout)));
        self.word().swap(0, SeqCst);
    }
}

/// Sleeps on a futex, and rings a peer that polls the socket.
#[derive(Debug)]
pub(super) struct FutexDoorbell {
    own: Futex,
    peer: Peer,
    spinner: Spinner,
    ticker: Ticker,
    is_gone: Cell<bool>,
    /// The server, if it is known to be in this process.
    server: Option<Arc<Status>>,
}

impl FutexDoorbell {
    pub(super) fn new(own: Futex, peer: Peer, server: Option<Arc<Status>>) -> Self {
        let (spinner, ticker, is_gone) = Default::default();
        Self { own, peer, spinner, ticker, is_gone, server }
    }

    #[cold]
    fn take_pulse(&self) {
        self.is_gone.update(|is_gone| is_gone || self.peer.is_gone());
    }
}

impl Doorbell for FutexDoorbell {
    fn ring(&self) {
        self.peer.ring();
    }

    fn wait(&self, timeout: Duration) {
        self.own.wait(timeout);
    }

    fn now(&self) -> Duration {
        now()
    }

    #[inline(always)]
    fn spin(&self, ready: impl FnMut() -> bool) -> bool {
        self.spinner.spin(ready)
    }

    #[inline(always)]
    fn peer_is_gone(&self) -> bool {
        if self.ticker.has_ticked() {
            self.take_pulse();
        }
        self.is_gone.get()
    }

    /// A server cannot answer while one of its handlers sleeps here.
    fn is_interrupted(&self) -> bool {
        self.server.as_ref().is_some_and(|server| server.is_served_here())
    }
}

/// Sleeps by polling the socket, and rings a peer that sleeps on a futex.
#[derive(Debug)]
pub(super) struct SocketDoorbell {
    own: Peer,
    peer: Futex,
    spinner: Spinner,
    is_gone: Cell<bool>,
}

impl SocketDoorbell {
    pub(super) fn new(own: Peer, peer: Futex) -> Self {
        Self { own, peer, spinner: Spinner::default(), is_gone: Cell::new(false) }
    }
}

impl Doorbell for SocketDoorbell {
    fn ring(&self) {
        self.peer.ring();
    }

    fn wait(&self, timeout: Duration) {
        if self.own.poll(PollFlags::IN, timeout) && self.own.silence() == Heard::End {
            self.is_gone.set(true);
        }
    }

    fn now(&self) -> Duration {
        now()
    }

    #[inline(always)]
    fn spin(&self, ready: impl FnMut() -> bool) -> bool {
        self.spinner.spin(ready)
    }

    fn peer_is_gone(&self) -> bool {
        self.is_gone.get()
    }
}
