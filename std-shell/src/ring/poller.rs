//! The server's doorbell: one descriptor that stands for every client, listener and handle.

use std::cell::RefCell;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use jitport_core::platform::Doorbell;
use jitport_core::ports::ring::ClientId;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::clock::{now, timespec};
use super::doorbell::Futex;
use super::peer::Peer;
use crate::spin::Spinner;

/// Events taken at once. Any others are still there the next time.
const BATCH: usize = 256;

/// What a descriptor of the set belongs to.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Handle,
    Listener(usize),
    Client(ClientId),
}

impl Source {
    fn emit(self) -> EventData {
        EventData::new_u64(match self {
            Self::Handle => 0,
            Self::Listener(index) => 1 + index as u64,
            Self::Client(client) => client.to_bits(),
        })
    }

    fn parse(data: EventData) -> Self {
        match data.u64() {
            0 => Self::Handle,
            bits @ 1..=0xffff_ffff => Self::Listener(bits as usize - 1),
            bits => Self::Client(ClientId::from_bits(bits)),
        }
    }
}

/// An epoll set, and the events that it has reported and that have not been dealt with.
pub(super) struct Poller {
    epoll: Arc<OwnedFd>,
    events: RefCell<Vec<Source>>,
    spinner: Spinner,
}

impl Poller {
    pub(super) fn new() -> io::Result<Self> {
        let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
        let events = RefCell::new(Vec::new());
        Ok(Self { epoll, events, spinner: Spinner::default() })
    }

    pub(super) fn watch(&self, descriptor: impl AsFd, source: Source) -> io::Result<()> {
        Ok(epoll::add(self, descriptor, source.emit(), EventFlags::IN)?)
    }

    pub(super) fn unwatch(&self, descriptor: impl AsFd) {
        let _ = epoll::delete(self, descriptor);
    }

    /// The server's doorbell on one client's port.
    pub(super) fn doorbell(&self, peer: Peer, client: Futex) -> SeatDoorbell {
        SeatDoorbell { peer, client, epoll: Arc::clone(&self.epoll) }
    }

    #[inline]
    pub(super) fn next_event(&mut self) -> Option<Source> {
        self.events.get_mut().pop()
    }
}

impl Doorbell for Poller {
    /// Each client is rung through its own [`SeatDoorbell`].
    fn ring(&self) {}

    fn wait(&self, timeout: Duration) {
        let mut buffer = [MaybeUninit::uninit(); BATCH];
        // Only a signal makes this fail, and that is an early return.
        if let Ok((events, _)) = epoll::wait(self, &mut buffer, Some(&timespec(timeout))) {
            self.events.borrow_mut().extend(events.iter().map(|event| Source::parse(event.data)));
        }
    }

    fn now(&self) -> Duration {
        now()
    }

    #[inline(always)]
    fn spin(&self, ready: impl FnMut() -> bool) -> bool {
        self.spinner.spin(ready)
    }

    fn is_interrupted(&self) -> bool {
        !self.events.borrow().is_empty()
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// Rings one client, and holds the socket on which that client rings the [`Poller`].
pub(super) struct SeatDoorbell {
    pub(super) peer: Peer,
    client: Futex,
    epoll: Arc<OwnedFd>,
}

impl Doorbell for SeatDoorbell {
    fn ring(&self) {
        self.client.ring();
    }

    /// The server waits on its [`Poller`].
    fn wait(&self, _timeout: Duration) {}

    fn now(&self) -> Duration {
        now()
    }
}

impl Drop for SeatDoorbell {
    fn drop(&mut self) {
        // Closing would not end the watch while a forked child holds a copy of the descriptor.
        for descriptor in self.peer.process().into_iter().chain([self.peer.socket().as_fd()]) {
            let _ = epoll::delete(&self.epoll, descriptor);
        }
    }
}
