//! A server for threads, child processes and strangers.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;
use std::{fmt, mem};

use jitport_core::platform::Doorbell;
use jitport_core::ports::ring;
use rustix::net::sockopt::socket_acceptconn;

use super::clock::{Ticker, now};
use super::handle::{Command, Commands};
use super::handshake::{End, Rebuff};
use super::memory::Memory;
use super::poller::{Poller, SeatDoorbell, Source};
use super::{
    ChainFullError, Client, ClientId, Credentials, Deferred, Handle, Handled, Handler, Options,
    Request, RingError, Wait,
};
use crate::Os;

/// How long a server that stops waits for clients to read replies that do not fit their rings.
const GRACE: Duration = Duration::from_secs(1);

/// How long a listener is left alone after `accept` has failed, as it does without descriptors.
const LISTENER_REST: Duration = Duration::from_millis(250);

/// Serves many [`Client`]s on one thread. Each has a sealed memory file of its own.
///
/// Give it a thread with [`run`](Self::run), or a place in an event loop with
/// [`poll`](Self::poll). Handlers may borrow for `'h`. Dropping a server closes its ports without
/// handling what they hold; [`stop`](Self::stop) handles it.
///
/// After a `fork` only one of the two processes may use or drop it.
pub struct Server<'h> {
    ports: ring::Server<Os, Memory, SeatDoorbell, AnyHandler<'h>>,
    poller: Poller,
    commands: Commands,
    listeners: Vec<UnixListener>,
    /// Listeners that are not watched, and until when.
    resting: Vec<(usize, Duration)>,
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
        let (poller, commands) = (Poller::new()?, Commands::new()?);
        poller.watch(&commands, Source::Handle)?;
        let (ports, listeners, resting) = (ring::Server::new(&Os), Vec::new(), Vec::new());
        Ok(Self {
            ports,
            poller,
            commands,
            listeners,
            resting,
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
        self.ports.register(AnyHandler(Box::new(handler)))
    }

    /// A way to reach the server while it runs.
    pub fn handle(&self) -> Handle {
        self.commands.handle.clone()
    }

    /// A new client, for another thread.
    ///
    /// # Errors
    ///
    /// As for [`attach`](Self::attach).
    pub fn client(&mut self) -> io::Result<Client> {
        let (near, far) = UnixStream::pair()?;
        self.attach(far)?;
        Client::over(near)
    }

    /// Offers a port to whoever holds the other end of `socket`, such as a child process, and calls
    /// [`Client::over`] with it. This does not wait, and does not check who that is.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::ConnectionAborted`] if the server has stopped, and
    /// [`ErrorKind::QuotaExceeded`] if it is at its [limit](Options::max_clients). Otherwise the
    /// system's error: the peer has closed the socket, or there is no memory or descriptor.
    pub fn attach(&mut self, socket: UnixStream) -> io::Result<ClientId> {
        if self.is_stopped {
            return Err(Rebuff::Stopped.send(&socket));
        } else if self.ports.clients() >= self.options.max_clients {
            return Err(Rebuff::Full.send(&socket));
        }
        let End { port, peer, peer_futex, .. } = End::offer(socket, self.options.limits)?;
        let doorbell = self.poller.doorbell(peer.clone(), peer_futex);
        let client = self.ports.attach(port, doorbell).map_err(io::Error::other)?;
        self.ask_for_poll();
        let watched = self.poller.watch(peer.socket(), Source::Client(client));
        watched.map(|()| client).inspect_err(|_| self.ports.hang_up(client))
    }

    /// Attaches those who connect to `listener` and whom [`Options::admit`] lets in.
    ///
    /// A name in the abstract namespace leaves nothing behind when the server dies.
    ///
    /// # Errors
    ///
    /// If the socket is not listening, or the kernel will not watch it.
    pub fn listen(&mut self, listener: UnixListener) -> io::Result<()> {
        if !socket_acceptconn(&listener)? {
            return Err(io::Error::new(ErrorKind::InvalidInput, "the socket is not listening"));
        }
        listener.set_nonblocking(true)?;
        self.poller.watch(&listener, Source::Listener(self.listeners.len()))?;
        self.listeners.push(listener);
        Ok(())
    }

    /// Answers a deferred request with bytes, or fails it with a code. If its client has gone,
    /// this does nothing.
    pub fn answer(&mut self, request: Deferred, outcome: Result<&[u8], u32>) {
        self.ports.answer(request, outcome);
        self.ask_for_poll();
    }

    /// How many clients are attached.
    pub fn clients(&self) -> usize {
        self.ports.clients()
    }

    /// How many messages no handler has known. For a one-way message there is no other sign.
    pub fn unhandled(&self) -> u64 {
        self.ports.unhandled()
    }

    /// Serves until [`Handle::stop`]. It spins for 50 µs after each message, and then sleeps.
    pub fn run(&mut self) {
        let ticker = Ticker::default();
        while !self.is_stopped {
            let wait =
                if self.resting.is_empty() { Wait::Forever } else { Wait::For(LISTENER_REST) };
            // If the wait ends early, the poller holds the reason.
            let _ = self.ports.serve(&self.poller, wait);
            // A server that is too busy to sleep hears from its descriptors once in a clock tick.
            if ticker.has_ticked() && !self.poller.is_interrupted() {
                self.look_around();
            }
            self.attend_to_events();
        }
    }

    /// Does what can be done without waiting or spinning.
    ///
    /// Call it again when the server's [descriptor](AsFd) is readable, or after the time that it
    /// returns, which is zero if there is more to do. `None` means that the server has stopped.
    pub fn poll(&mut self) -> Option<Duration> {
        self.may_be_asleep = false;
        self.look_around();
        self.attend_to_events();
        self.ports.poll();
        self.may_be_asleep = true;
        (!self.is_stopped).then(|| self.ports.announce_sleep())
    }

    /// Turns all clients away for good, and handles each message that was sent with success.
    ///
    /// It waits up to a second for clients to read long replies. Requests that are still deferred
    /// fail with [`RingError::Closed`].
    pub fn stop(&mut self) {
        self.is_stopped = true;
        self.resting.clear();
        self.listeners.drain(..).for_each(|listener| self.poller.unwatch(listener));
        let deadline = now() + GRACE;
        // A client that has died need not be waited for, so events interrupt the wait.
        while let Some(left) = deadline.checked_sub(now())
            && self.ports.wind_down(&self.poller, Wait::For(left)) == Err(RingError::Interrupted)
        {
            self.attend_to_events();
        }
        self.ports.stop();
    }

    /// What the last poll announced to the clients is out of date.
    fn ask_for_poll(&mut self) {
        if mem::take(&mut self.may_be_asleep) {
            self.commands.handle.ring();
        }
    }

    #[cold]
    fn look_around(&mut self) {
        self.resting.retain(|&(index, until)| {
            now() < until
                || self.poller.watch(&self.listeners[index], Source::Listener(index)).is_err()
        });
        self.poller.wait(Duration::ZERO);
    }

    #[inline]
    fn attend_to_events(&mut self) {
        while let Some(source) = self.poller.next_event() {
            self.attend_to(source);
        }
    }

    #[inline(never)]
    fn attend_to(&mut self, source: Source) {
        match source {
            Source::Handle => {
                self.commands.take().into_iter().for_each(|command| self.obey(command))
            }
            Source::Listener(index) => self.accept(index),
            Source::Client(client) => self.hear(client),
        }
    }

    fn hear(&mut self, client: ClientId) {
        let Some(SeatDoorbell { peer, .. }) = self.ports.doorbell(client) else { return };
        let was_watched = peer.process().is_some();
        if !peer.silence() {
            self.ports.hang_up(client);
        } else if !was_watched && let Some(process) = peer.process() {
            // If this fails, the socket still tells of most deaths.
            let _ = self.poller.watch(process, Source::Client(client));
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Attach(socket) => drop(self.attach(socket)),
            Command::Answer(request, outcome) => {
                self.answer(request, outcome.as_deref().map_err(|&code| code));
            }
            Command::Stop if self.is_stopped => {}
            Command::Stop => self.stop(),
        }
    }

    /// Takes one connection. Whatever goes wrong with it is that client's affair alone.
    fn accept(&mut self, index: usize) {
        let Some(listener) = self.listeners.get(index) else { return };
        match listener.accept() {
            Ok((socket, _)) if Credentials::of(&socket).is_ok_and(&self.options.admit) => {
                drop(self.attach(socket));
            }
            Ok((socket, _)) => drop(Rebuff::NotAdmitted.send(&socket)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => {
                self.poller.unwatch(listener);
                self.resting.push((index, now() + LISTENER_REST));
            }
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

struct AnyHandler<'h>(Box<dyn Handler + Send + 'h>);

impl Handler for AnyHandler<'_> {
    #[inline]
    fn handle(&mut self, request: &mut Request<'_>) -> Handled {
        self.0.handle(request)
    }

    fn attached(&mut self, client: ClientId) {
        self.0.attached(client);
    }

    fn detached(&mut self, client: ClientId, why: RingError) {
        self.0.detached(client, why);
    }
}
