//! The server on Linux: the core's server, and an event loop around it.
//!
//! The core's server polls the rings, and sleeps on the [`Poller`], an epoll set. An event there
//! ends the sleep. Once the core has returned, `handle_event` deals with the event: a wake-up or a
//! hang-up on a client's socket, a connection on a listener, or a command that another thread has
//! queued through a [`Handle`]. The core finds requests in the rings. A wake-up only tells it which
//! port to look at, so that it need not look at them all.

mod handle;
mod handler;
mod options;
mod poller;
mod status;

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem, thread};

use jitport_core::internal;
use jitport_core::platform::Doorbell;
use jitport_core::ports::ring;
use rustix::io::Errno;
use rustix::net::sockopt::{set_socket_passcred, socket_acceptconn};
use rustix::net::{SocketFlags, accept_with};

use self::handle::Command;
pub use self::handle::Handle;
use self::handler::AnyHandler;
pub use self::options::Options;
use self::poller::{Poller, PortDoorbell, Source};
use self::status::Permit;
pub(super) use self::status::Status;
use crate::Os;
use crate::clock::now;
use crate::ring::wire::doorbell::Ticker;
use crate::ring::wire::fork::OwnDescriptor;
use crate::ring::wire::handshake::{Endpoint, Rejection, socket_pair};
use crate::ring::wire::memory::Memory;
use crate::ring::wire::peer::SocketState;
use crate::ring::{
    ChainFullError, Client, ClientId, Credentials, Deferred, Handler, RingError, Room, Wait,
};

/// How long a server that stops waits for clients to read replies that do not fit their rings.
const GRACE: Duration = Duration::from_secs(1);

/// How long a listener is left alone after `accept` has failed, as it does without descriptors.
const LISTENER_PAUSE: Duration = Duration::from_millis(250);

/// The most connections that wait for their first byte. More would let another user take all of the
/// process's descriptors.
const MAX_UNIDENTIFIED: usize = 128;

/// Serves many [`Client`]s on one thread. Each has a sealed memory file of its own.
///
/// Give it a thread with [`run`](Self::run), or a place in an event loop with
/// [`poll`](Self::poll). Handlers may borrow for `'h`. Dropping a server [stops](Self::stop) it.
///
/// It serves only in the process that made it. See [`failure`](Self::failure).
///
/// A client's turn is at most 32 records, and after 256 records every client gets a turn.
///
/// A handler may use a [`Handle`], but cannot wait for its own server. With a client from
/// [`client`](Self::client) or [`Handle::client`], such a wait fails at once with
/// [`RingError::OwnServer`]. A client that came through a socket waits for its whole `Wait`.
pub struct Server<'h> {
    inner: ring::Server<Os, Memory, PortDoorbell, AnyHandler<'h>>,
    poller: Poller,
    handle: Handle,
    status: Arc<Status>,
    /// Listeners that are out of the epoll set after a failed `accept`, and until when.
    paused: Vec<(usize, Duration)>,
    /// Connections whose [`Credentials`] will come with their first byte, oldest first.
    unidentified: Vec<OwnDescriptor>,
    options: Options,
    is_stopped: bool,
    /// Whether an event loop has been told that it may sleep.
    may_be_asleep: bool,
}

impl<'h> Server<'h> {
    /// A server without handlers or clients.
    ///
    /// # Errors
    ///
    /// If the [length of a ring](Options::ring_len) is impossible, or there are no descriptors.
    pub fn new(options: Options) -> io::Result<Self> {
        let invalid = |error| io::Error::new(ErrorKind::InvalidInput, error);
        options.limits.region_len().map_err(invalid)?;
        let status = Status::new(options.max_clients);
        let poller = Poller::new(&status)?;
        Ok(Self {
            inner: ring::Server::with_waker(&Os, Arc::clone(&poller.waker).into()),
            handle: Handle::new(&status, &poller.waker, options.limits),
            poller,
            status,
            paused: Vec::new(),
            unidentified: Vec::new(),
            options,
            is_stopped: false,
            may_be_asleep: false,
        })
    }

    /// Adds `handler` after the others. The first that knows a message's opcode takes it.
    ///
    /// # Errors
    ///
    /// If there are 32 handlers already.
    pub fn register(&mut self, handler: impl Handler + Send + 'h) -> Result<(), ChainFullError> {
        let status = Arc::clone(&self.status);
        self.inner.register(AnyHandler { handler: Box::new(handler), status })
    }

    /// A way to reach the server while it runs.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// A new client, for another thread.
    ///
    /// # Errors
    ///
    /// As for [`attach`](Self::attach).
    pub fn client(&mut self) -> io::Result<Client> {
        let [near, far] = socket_pair()?;
        self.offer(far)?;
        Client::of_local_server(near, &self.status)
    }

    /// Offers a port to whoever holds the other end of `socket`, such as a child process, and calls
    /// [`Client::over`] with it. This does not wait, and does not check who that is.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::ConnectionAborted`] if the server has stopped, and
    /// [`ErrorKind::QuotaExceeded`] if it is at its [limit](Options::max_clients). Otherwise its
    /// [`failure`](Self::failure), or the system's error: the peer has closed the socket, or there
    /// is no memory or descriptor.
    pub fn attach(&mut self, socket: UnixStream) -> io::Result<ClientId> {
        self.offer(OwnDescriptor::new(socket)?)
    }

    /// Attaches those who connect to `listener` and whom [`Options::admit`] lets in.
    ///
    /// A name in the abstract namespace leaves nothing behind when the server dies.
    ///
    /// # Errors
    ///
    /// If the socket is not listening, the kernel will not watch it, or the server has stopped or
    /// [failed](Self::failure).
    pub fn listen(&mut self, listener: UnixListener) -> io::Result<()> {
        self.status.check().map_err(io::Error::other)?;
        if self.is_stopped {
            return Err(Rejection::Stopped.into());
        }
        listener.set_nonblocking(true)?;
        // gVisor says of every Unix socket that it is not listening, so only `accept` is believed.
        if !socket_acceptconn(&listener)? {
            match accept_with(&listener, SocketFlags::CLOEXEC) {
                Ok(socket) => self.admit(OwnDescriptor::new(socket)?),
                Err(Errno::AGAIN) => {}
                Err(_) => {
                    return Err(io::Error::new(
                        ErrorKind::InvalidInput,
                        "the socket is not listening",
                    ));
                }
            }
        }
        let listener = OwnDescriptor::new(listener)?;
        self.poller.watch(&listener, Source::Listener(self.poller.listeners.len()))?;
        self.poller.listeners.push(listener);
        Ok(())
    }

    /// Answers a deferred request with bytes, or fails it with a code. If its client has gone,
    /// this does nothing.
    pub fn answer(&mut self, request: Deferred, outcome: Result<&[u8], u32>) {
        if self.status.origin.check().is_ok() {
            self.inner.answer(request, outcome);
            self.ask_for_poll();
        }
    }

    /// Answers a deferred request as [`Request::reply_in_place`](super::Request::reply_in_place)
    /// does. If its client has gone, `fill` is not called.
    pub fn answer_in_place(
        &mut self,
        request: Deferred,
        len: usize,
        fill: impl FnOnce(&mut Room<'_>),
    ) {
        if self.status.origin.check().is_ok() {
            let _serving = self.status.serve_here();
            self.inner.answer_in_place(request, len, fill);
            self.ask_for_poll();
        }
    }

    /// How many clients are attached.
    pub fn clients(&self) -> usize {
        self.inner.clients()
    }

    /// How many messages no handler has known. For a one-way message there is no other sign.
    pub fn unhandled(&self) -> u64 {
        self.inner.unhandled()
    }

    /// Why the server has stopped by itself, or will as soon as it is run or polled.
    ///
    /// After [`RingError::LostDescriptor`] it handles what had been sent, as in any stop.
    /// [`RingError::Inherited`] means that this is a forked child, where the server handles
    /// nothing, and nothing that is done with it reaches the parent's.
    ///
    /// A server notices within half a second that one of its descriptors was closed.
    pub fn failure(&self) -> Option<RingError> {
        self.status.check().err()
    }

    /// Serves until [`Handle::stop`] or a [`failure`](Self::failure). After a message it spins for
    /// up to 50 µs, if that has been paying, and then sleeps. A loan adds 1 µs for every 2 KiB of
    /// it, up to 1 ms.
    pub fn run(&mut self) {
        let (ticker, _serving) = (Ticker::default(), self.status.serve_here());
        if self.failure().is_some() {
            self.stop();
        }
        while !self.is_stopped {
            let wait =
                if self.paused.is_empty() { Wait::Forever } else { Wait::For(LISTENER_PAUSE) };
            // An error only means that time ran out, or that the poller has events, which are
            // handled below.
            let _ = self.inner.serve(&self.poller, wait);
            // A busy server never reaches `epoll_wait`, so check the descriptors once per clock tick.
            if ticker.has_ticked() && !self.poller.is_interrupted() {
                self.poll_descriptors();
            }
            self.handle_events();
        }
    }

    /// Does what can be done without waiting or spinning.
    ///
    /// Call it again when the server's [descriptor](AsFd) is readable, or after the time that it
    /// returns, which is zero if there is more to do. `None` means that the server has stopped.
    pub fn poll(&mut self) -> Option<Duration> {
        let _serving = self.status.serve_here();
        self.may_be_asleep = false;
        self.poll_descriptors();
        self.handle_events();
        internal::ring::poll_awake(&mut self.inner);
        self.may_be_asleep = true;
        let until_scan = self.poller.until_scan().max(Duration::from_millis(1));
        (!self.is_stopped).then(|| self.inner.announce_sleep().min(until_scan))
    }

    /// Refuses all further clients and messages, and handles each message that was sent with
    /// success.
    ///
    /// It waits up to a second for clients to read long replies. Answers that a [`Handle`] was
    /// given by then are sent. Requests that are still deferred fail with [`RingError::Closed`].
    pub fn stop(&mut self) {
        let _serving = self.status.serve_here();
        self.handle.refuse_clients();
        self.run_commands();
        self.is_stopped = true;
        self.paused.clear();
        mem::take(&mut self.poller.listeners).iter().for_each(|it| self.poller.unwatch(it));
        for socket in self.take_unidentified() {
            Rejection::Stopped.send(&socket);
        }
        internal::ring::handle_remaining(&mut self.inner);
        self.run_commands();
        let deadline = now() + GRACE;
        // A client that has died need not be waited for, so events interrupt the wait.
        while self.failure().is_none()
            && let Some(left) = deadline.checked_sub(now())
            && self.inner.wind_down(&self.poller, Wait::For(left)) == Err(RingError::Interrupted)
        {
            self.handle_events();
        }
        self.inner.stop();
        self.handle.close();
    }

    fn offer(&mut self, socket: OwnDescriptor) -> io::Result<ClientId> {
        if self.is_stopped || self.failure().is_some() {
            let stopped = Rejection::Stopped.send(&socket);
            return Err(self.failure().map_or(stopped, io::Error::other));
        }
        let permit = self.status.take_permit().ok_or_else(|| Rejection::Full.send(&socket))?;
        self.add_port(Endpoint::offer(socket, self.options.limits)?, permit)
    }

    fn add_port(
        &mut self,
        Endpoint { port, peer, peer_futex, .. }: Endpoint,
        permit: Permit,
    ) -> io::Result<ClientId> {
        let doorbell = self.poller.doorbell(peer.clone(), peer_futex, permit);
        let client = self.inner.attach(port, doorbell).map_err(io::Error::other)?;
        self.ask_for_poll();
        let watched = self.poller.watch(peer.socket(), Source::Client(client));
        watched.map(|()| client).inspect_err(|_| self.inner.hang_up(client))
    }

    /// Wakes an event loop that `poll` has let sleep. Call it after adding a port or queuing a
    /// reply: the flag that asks that client for a wake-up is not set until the next `poll`.
    fn ask_for_poll(&mut self) {
        if mem::take(&mut self.may_be_asleep) {
            self.poller.waker.notify();
        }
    }

    /// Resumes listeners whose pause is over, and collects events without waiting.
    #[cold]
    fn poll_descriptors(&mut self) {
        self.paused.retain(|&(index, until)| {
            now() < until
                || self
                    .poller
                    .watch(&self.poller.listeners[index], Source::Listener(index))
                    .is_err()
        });
        self.poller.wait(Duration::ZERO);
    }

    #[inline]
    fn handle_events(&mut self) {
        while let Some(source) = self.poller.next_event() {
            self.handle_event(source);
        }
    }

    #[inline(never)]
    fn handle_event(&mut self, source: Source) {
        match source {
            _ if self.status.check().is_err() && self.is_stopped => {}
            _ if self.status.check().is_err() => self.stop(),
            Source::Waker => {
                self.run_commands();
                if self.handle.is_stopping() && !self.is_stopped {
                    self.stop();
                }
            }
            Source::Scan => _ = self.inner.poll(),
            Source::Listener(index) => self.accept(index),
            Source::Unidentified => {
                self.take_unidentified().into_iter().for_each(|socket| self.admit(socket));
            }
            Source::Client(client) => self.handle_client_event(client),
        }
    }

    /// Gives a client a turn, discards its wake-ups, and detaches it if it has died. Its first byte
    /// also gives a pidfd, which is then watched.
    fn handle_client_event(&mut self, client: ClientId) {
        internal::ring::rang(&mut self.inner, client);
        let Some(PortDoorbell { peer, .. }) = internal::ring::doorbell(&mut self.inner, client)
        else {
            return;
        };
        let had_pidfd = peer.pidfd().is_some();
        let state = peer.drain();
        if state == SocketState::Empty
            && let Some(pidfd) = peer.pidfd()
        {
            // If the program has closed the pidfd while a forked child holds a copy, it stays in the
            // epoll set and would be reported for ever.
            self.status.note_if_lost(pidfd.get());
        }
        if state == SocketState::Closed {
            self.inner.hang_up(client);
        } else if !had_pidfd && let Some(pidfd) = peer.pidfd() {
            // If this fails, the socket still tells of most deaths.
            let _ = self.poller.watch(pidfd, Source::Client(client));
        }
    }

    /// Carries out the commands that have come. They are taken one at a time and the waker is
    /// cleared last, so that a handler's panic loses none.
    fn run_commands(&mut self) {
        for _ in 0..self.handle.commands_waiting() {
            match self.handle.next_command() {
                Some(Command::Attach(socket)) => drop(self.offer(socket)),
                Some(Command::AddPort(end, permit)) => drop(self.add_port(*end, permit)),
                Some(Command::Answer(request, outcome)) => {
                    self.answer(request, outcome.as_deref().map_err(|&code| code));
                }
                Some(Command::AnswerInPlace(request, len, fill)) => {
                    self.answer_in_place(request, len, fill);
                }
                None => break,
            }
        }
        self.poller.waker.clear();
        if self.handle.commands_waiting() > 0 {
            self.poller.waker.notify();
        }
        if self.poller.waker.take_dropped_request() {
            self.poller.ask_for_scan();
        }
    }

    /// Takes one connection. A failure affects only that client.
    fn accept(&mut self, index: usize) {
        let Some(listener) = self.poller.listeners.get(index) else { return };
        let Some(listening) = self.status.note_if_lost(listener.get()) else { return };
        match accept_with(listening, SocketFlags::CLOEXEC).map(OwnDescriptor::new) {
            Ok(Ok(socket)) => self.admit(socket),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(Err(_)) | Err(_) => {
                self.poller.unwatch(listener);
                self.paused.push((index, now() + LISTENER_PAUSE));
            }
        }
    }

    /// Offers a port to a new connection or turns it away, once it is known whose it is.
    fn admit(&mut self, socket: OwnDescriptor) {
        let identify =
            |socket| set_socket_passcred(socket, true).and_then(|()| Credentials::of(socket));
        match socket.get().map(identify) {
            Ok(Ok(peer)) if (self.options.admit)(peer) => drop(self.offer(socket)),
            Ok(Ok(_)) => drop(Rejection::NotAdmitted.send(&socket)),
            Ok(Err(Errno::AGAIN)) if self.poller.watch(&socket, Source::Unidentified).is_ok() => {
                if self.unidentified.len() == MAX_UNIDENTIFIED {
                    let oldest = self.unidentified.remove(0);
                    self.poller.unwatch(&oldest);
                    Rejection::NoResources.send(&oldest);
                }
                self.unidentified.push(socket);
            }
            _ => drop(Rejection::NoResources.send(&socket)),
        }
    }

    fn take_unidentified(&mut self) -> Vec<OwnDescriptor> {
        self.unidentified.iter().for_each(|socket| self.poller.unwatch(socket));
        mem::take(&mut self.unidentified)
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        // A handler's panic must not lose the other messages, nor abort a thread that is unwinding
        // already. Each panic uses up a message or a client, so this ends.
        let mut first_panic = None;
        while let Err(cause) = panic::catch_unwind(AssertUnwindSafe(|| self.stop())) {
            first_panic.get_or_insert(cause);
        }
        if let Some(cause) = first_panic.filter(|_| !thread::panicking()) {
            panic::resume_unwind(cause);
        }
    }
}

/// Readable when [`Server::poll`] should be called.
impl AsFd for Server<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl fmt::Debug for Server<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("clients", &self.clients()).finish_non_exhaustive()
    }
}
