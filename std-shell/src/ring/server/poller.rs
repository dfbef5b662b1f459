//! How the server sleeps, and how it wakes clients.
//!
//! It sleeps once for all its clients but wakes each separately, so two types each implement half
//! of [`Doorbell`]. The [`Poller`] only waits, on an epoll set of every client's socket, every
//! listener and a waker. A [`PortDoorbell`] only rings, on one client's futex.

use std::cell::{Cell, RefCell};
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Release};
use std::task::Wake;
use std::time::Duration;

use jitport_core::platform::Doorbell;
use jitport_core::ports::ring::ClientId;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::status::{Permit, Status};
use crate::clock::now;
use crate::os::Waker;
use crate::ring::wire::doorbell::{Futex, timespec};
use crate::ring::wire::fork::OwnDescriptor;
use crate::ring::wire::peer::Peer;
use crate::spin::Spinner;

/// Events taken at once. Any others are still there the next time.
const BATCH: usize = 256;

/// A descriptor that the program closes leaves the set without an event. So at this interval the
/// poller checks the waker and the listeners. A client notices for itself that its socket is closed.
const CHECK_EVERY: Duration = Duration::from_millis(200);

/// At this interval the server looks at every port, in case a client has failed to ring.
const SCAN_EVERY: Duration = Duration::from_millis(250);

/// Wakes the server from any thread of its process. In a forked child it does nothing.
pub(super) struct ServerWaker {
    sockets: Waker,
    has_dropped_request: AtomicBool,
    status: Arc<Status>,
}

impl ServerWaker {
    pub(super) fn notify(&self) {
        if self.status.origin.check().is_ok() {
            self.sockets.wake();
        }
    }

    /// Whether a `Deferred` has been dropped since this was last asked.
    pub(super) fn take_dropped_request(&self) -> bool {
        self.has_dropped_request.swap(false, AcqRel)
    }

    pub(super) fn clear(&self) {
        if self.status.origin.check().is_ok() {
            self.status.note_if_lost(self.sockets.clear());
        }
    }
}

/// A `Deferred` does this when it is dropped.
impl Wake for ServerWaker {
    fn wake(self: Arc<Self>) {
        self.has_dropped_request.store(true, Release);
        self.notify();
    }
}

/// What a descriptor of the set belongs to.
#[derive(Clone, Copy)]
pub(super) enum Source {
    /// The [`ServerWaker`]: a `Handle` was used, or a `Deferred` was dropped.
    Waker,
    /// No descriptor: it is time to look at every port.
    Scan,
    Listener(usize),
    /// Any of the connections that have yet to say who they are.
    Unidentified,
    Client(ClientId),
}

impl Source {
    fn emit(self) -> EventData {
        EventData::new_u64(match self {
            Self::Waker | Self::Scan => 0,
            Self::Unidentified => 1,
            Self::Listener(index) => 2 + index as u64,
            Self::Client(client) => client.to_bits(),
        })
    }

    fn parse(data: EventData) -> Self {
        match data.u64() {
            0 => Self::Waker,
            1 => Self::Unidentified,
            bits @ 2..=0xffff_ffff => Self::Listener(bits as usize - 2),
            bits => Self::Client(ClientId::from_bits(bits)),
        }
    }
}

/// An epoll set, and the events that it has reported and that have not been dealt with.
pub(super) struct Poller {
    set: Arc<Set>,
    raw_fd: RawFd,
    pub(super) waker: Arc<ServerWaker>,
    pub(super) listeners: Vec<OwnDescriptor>,
    events: RefCell<Vec<Source>>,
    next_check: Cell<Duration>,
    next_scan: Cell<Duration>,
    spinner: Spinner,
}

struct Set {
    epoll: OwnDescriptor,
    status: Arc<Status>,
}

impl Set {
    fn unwatch(&self, descriptor: &OwnDescriptor) {
        if let Some(epoll) = self.status.note_if_lost(self.epoll.get())
            && let Some(descriptor) = self.status.note_if_lost(descriptor.get())
        {
            let _ = epoll::delete(epoll, descriptor);
        }
    }
}

impl Poller {
    pub(super) fn new(status: &Arc<Status>) -> io::Result<Self> {
        let epoll = OwnDescriptor::new(epoll::create(CreateFlags::CLOEXEC)?)?;
        let waker = Arc::new(ServerWaker {
            sockets: Waker::new()?,
            has_dropped_request: AtomicBool::new(false),
            status: Arc::clone(status),
        });
        let raw_fd = epoll.for_io()?.as_raw_fd();
        let set = Arc::new(Set { epoll, status: Arc::clone(status) });
        let (listeners, events, next_check, spinner) = Default::default();
        let next_scan = Cell::new(now() + SCAN_EVERY);
        let poller = Self { set, raw_fd, waker, listeners, events, next_check, next_scan, spinner };
        poller.add(poller.waker.sockets.receiver()?, Source::Waker)?;
        Ok(poller)
    }

    pub(super) fn watch(&self, descriptor: &OwnDescriptor, source: Source) -> io::Result<()> {
        self.add(descriptor.for_io()?, source)
    }

    fn add(&self, descriptor: BorrowedFd<'_>, source: Source) -> io::Result<()> {
        Ok(epoll::add(self.set.epoll.for_io()?, descriptor, source.emit(), EventFlags::IN)?)
    }

    pub(super) fn unwatch(&self, descriptor: &OwnDescriptor) {
        self.set.unwatch(descriptor);
    }

    /// The doorbell with which the server wakes one client.
    pub(super) fn doorbell(&self, peer: Peer, client_futex: Futex, permit: Permit) -> PortDoorbell {
        PortDoorbell { peer, client_futex, set: Arc::clone(&self.set), _permit: permit }
    }

    /// The epoll set, unless the server has failed.
    fn checked_epoll(&self) -> Option<BorrowedFd<'_>> {
        let (Set { epoll, status }, now) = (&*self.set, now());
        status.check().ok()?;
        if now >= self.next_check.get() {
            self.next_check.set(now + CHECK_EVERY);
            status.note_if_lost(self.waker.sockets.receiver())?;
            status.note_if_lost(self.listeners.iter().try_for_each(|it| it.get().map(drop)))?;
        }
        status.note_if_lost(epoll.get())
    }

    pub(super) fn ask_for_scan(&self) {
        self.events.borrow_mut().push(Source::Scan);
    }

    pub(super) fn until_scan(&self) -> Duration {
        self.next_scan.get().saturating_sub(now())
    }

    #[inline]
    pub(super) fn next_event(&mut self) -> Option<Source> {
        self.events.get_mut().pop()
    }
}

impl Doorbell for Poller {
    /// Each client is rung through its own [`PortDoorbell`].
    fn ring(&self) {}

    fn wait(&self, timeout: Duration) {
        let Some(epoll) = self.checked_epoll() else {
            // Any event makes the server look at its status.
            return self.events.borrow_mut().push(Source::Waker);
        };
        let timeout = match self.until_scan() {
            Duration::ZERO => {
                self.next_scan.set(now() + SCAN_EVERY);
                self.ask_for_scan();
                Duration::ZERO
            }
            left => timeout.min(left),
        };
        let mut buffer = [MaybeUninit::uninit(); BATCH];
        // Only a signal makes this fail, and that is an early return.
        if let Ok((events, _)) = epoll::wait(epoll, &mut buffer, Some(&timespec(timeout))) {
            self.events.borrow_mut().extend(events.iter().map(|event| Source::parse(event.data)));
        }
    }

    fn now(&self) -> Duration {
        now()
    }

    #[inline(always)]
    fn spin(&self, ready: impl FnMut() -> bool) -> bool {
        self.spinner.spin_if_paying(ready)
    }

    #[inline]
    fn note_long_message(&self, len: usize) {
        self.spinner.allow_for(len);
    }

    fn is_interrupted(&self) -> bool {
        !self.events.borrow().is_empty()
    }
}

impl AsFd for Poller {
    #[allow(unsafe_code, reason = "`AsFd` has no way to report a lost descriptor")]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the poller keeps the descriptor open, unless the program itself closes it.
        unsafe { BorrowedFd::borrow_raw(self.raw_fd) }
    }
}

/// Wakes one client, and holds the socket through which that client wakes the [`Poller`].
pub(super) struct PortDoorbell {
    pub(super) peer: Peer,
    client_futex: Futex,
    set: Arc<Set>,
    _permit: Permit,
}

impl Doorbell for PortDoorbell {
    fn ring(&self) {
        self.client_futex.wake();
    }

    /// The server waits on its [`Poller`].
    fn wait(&self, _timeout: Duration) {}

    fn note_in_place(&self, is_writing: bool, words: Range<usize>) {
        self.client_futex.memory.note_in_place(is_writing, words);
    }

    fn says_who_rang() -> bool {
        true
    }

    fn now(&self) -> Duration {
        now()
    }
}

impl Drop for PortDoorbell {
    fn drop(&mut self) {
        // Closing would not end the watch while a forked child holds a copy of the descriptor.
        for descriptor in self.peer.pidfd().into_iter().chain([self.peer.socket()]) {
            self.set.unwatch(descriptor);
        }
    }
}
