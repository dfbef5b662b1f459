//! Doorbells between processes.
//!
//! A port has two kinds of bell. A futex in the shared memory is the cheaper. The socket that
//! carried the port can be polled beside other descriptors, and reports the peer's death at once.
//! It stands in for an eventfd, on which a peer that shared it could make a ring block.
//!
//! Clients and stream writers sleep on a futex; servers and stream readers on the socket.

use std::cell::Cell;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use jitport_core::platform::Doorbell;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use rustix::thread::futex;
use rustix::time::{ClockId, Timespec, clock_gettime};

use super::memory::Memory;
use super::spin::Spinner;

pub(super) fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

/// Follows the kernel's tick, 1 to 10 ms long, which takes only a few nanoseconds to read.
#[derive(Debug, Default)]
pub(super) struct Ticker(Cell<Timespec>);

impl Ticker {
    /// Whether there has been a tick since this was last asked.
    #[inline(always)]
    pub(super) fn has_ticked(&self) -> bool {
        let tick = clock_gettime(ClockId::MonotonicCoarse);
        let is_new = tick != self.0.get();
        if is_new {
            self.0.set(tick);
        }
        is_new
    }
}

pub(super) fn timespec(duration: Duration) -> Timespec {
    duration.try_into().unwrap_or(Timespec { tv_sec: i64::MAX, tv_nsec: 0 })
}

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

/// The socket to the peer, on which any byte is a ring.
#[derive(Clone, Debug)]
pub(super) struct Socket(Arc<UnixStream>);

impl Socket {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self(Arc::new(socket))
    }

    fn ring(&self) {
        // If the socket is full the peer has rings enough, and if it is broken there is no peer.
        let _ = send(self, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    /// Takes the rings that have come. Returns whether more can.
    pub(super) fn silence(&self) -> bool {
        let outcome = recv(self, &mut [0; 256], RecvFlags::DONTWAIT);
        matches!(outcome, Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR))
    }

    /// Makes every wait for a ring end at once, as if the peer had gone.
    pub(super) fn stop_listening(&self) {
        let _ = self.0.shutdown(Shutdown::Read);
    }

    /// Waits for `events`, or for the hang-up that is always reported.
    fn poll(&self, events: PollFlags, timeout: Duration) -> bool {
        poll(&mut [PollFd::new(self, events)], Some(&timespec(timeout))) == Ok(1)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sleeps on a futex, and rings a peer that polls the socket.
#[derive(Debug)]
pub(super) struct FutexDoorbell {
    own: Futex,
    peer: Socket,
    spinner: Spinner,
    ticker: Ticker,
    is_gone: Cell<bool>,
}

impl FutexDoorbell {
    pub(super) fn new(own: Futex, peer: Socket) -> Self {
        let (spinner, ticker, is_gone) = Default::default();
        Self { own, peer, spinner, ticker, is_gone }
    }

    #[cold]
    fn take_pulse(&self) {
        self.is_gone
            .update(|is_gone| is_gone || self.peer.poll(PollFlags::empty(), Duration::ZERO));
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
}

/// Sleeps by polling the socket, and rings a peer that sleeps on a futex.
#[derive(Debug)]
pub(super) struct SocketDoorbell {
    own: Socket,
    peer: Futex,
    spinner: Spinner,
    is_gone: Cell<bool>,
}

impl SocketDoorbell {
    pub(super) fn new(own: Socket, peer: Futex) -> Self {
        Self { own, peer, spinner: Spinner::default(), is_gone: Cell::new(false) }
    }
}

impl Doorbell for SocketDoorbell {
    fn ring(&self) {
        self.peer.ring();
    }

    fn wait(&self, timeout: Duration) {
        if self.own.poll(PollFlags::IN, timeout) && !self.own.silence() {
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
