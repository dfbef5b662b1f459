//! Reaching a server from other threads: a queue of commands, and a waker for its epoll set.

use std::collections::VecDeque;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fmt, io, mem};

use jitport_core::ports::ring::Limits;

use super::poller::ServerWaker;
use super::status::{Permit, Status};
use crate::os::lock;
use crate::ring::wire::fork::OwnDescriptor;
use crate::ring::wire::handshake::{Endpoint, Rejection, socket_pair};
use crate::ring::{Client, Deferred, RingError, Room};

pub(super) enum Command {
    Attach(OwnDescriptor),
    /// Serve a port whose client exists already, and may have sent messages.
    AddPort(Box<Endpoint>, Permit),
    Answer(Deferred, Result<Vec<u8>, u32>),
    AnswerInPlace(Deferred, usize, Fill),
}

type Fill = Box<dyn FnOnce(&mut Room<'_>) + Send>;

#[derive(Default)]
struct Queue {
    commands: VecDeque<Command>,
    /// No more clients are taken.
    is_stopping: bool,
    /// No more answers are taken either.
    is_closed: bool,
}

/// Asks things of a [`Server`](crate::ring::Server) from any thread, or from a handler.
///
/// The server carries them out in order. Once it has stopped they do nothing, and nor do they in
/// the child of a `fork`.
#[derive(Clone)]
pub struct Handle {
    status: Arc<Status>,
    waker: Arc<ServerWaker>,
    queue: Arc<Mutex<Queue>>,
    limits: Limits,
}

impl Handle {
    pub(super) fn new(status: &Arc<Status>, waker: &Arc<ServerWaker>, limits: Limits) -> Self {
        Self { status: Arc::clone(status), waker: Arc::clone(waker), queue: Arc::default(), limits }
    }

    /// A new client. This does not wait for the server.
    ///
    /// # Errors
    ///
    /// As for [`Server::attach`](crate::ring::Server::attach).
    pub fn client(&self) -> io::Result<Client> {
        self.status.check().map_err(io::Error::other)?;
        let permit = self.status.take_permit().ok_or(Rejection::Full)?;
        let [near, far] = socket_pair()?;
        let end = Endpoint::offer(far, self.limits)?;
        let client = Client::of_local_server(near, &self.status)?;
        self.send(Command::AddPort(Box::new(end), permit)).map_err(|_| Rejection::Stopped)?;
        Ok(client)
    }

    /// Like [`Server::attach`](crate::ring::Server::attach). Only the client learns of a failure.
    pub fn attach(&self, socket: UnixStream) {
        if let Ok(socket) = OwnDescriptor::new(socket)
            && let Err(Command::Attach(socket)) = self.send(Command::Attach(socket))
        {
            Rejection::Stopped.send(&socket);
        }
    }

    /// Like [`Server::answer`](crate::ring::Server::answer). It does not wait, so an async task may
    /// call it.
    pub fn answer(&self, request: Deferred, outcome: Result<Vec<u8>, u32>) {
        let _ = self.send(Command::Answer(request, outcome));
    }

    /// Like [`Server::answer_in_place`](crate::ring::Server::answer_in_place). It does not wait, and
    /// `fill` runs later on the server's thread, as a handler does.
    pub fn answer_in_place(
        &self,
        request: Deferred,
        len: usize,
        fill: impl FnOnce(&mut Room<'_>) + Send + 'static,
    ) {
        let _ = self.send(Command::AnswerInPlace(request, len, Box::new(fill)));
    }

    /// Makes the server [`stop`](crate::ring::Server::stop), even if it has yet to start.
    pub fn stop(&self) {
        self.refuse_clients();
        self.waker.notify();
    }

    /// Like [`Server::failure`](crate::ring::Server::failure).
    pub fn failure(&self) -> Option<RingError> {
        self.status.check().err()
    }

    /// Gives `command` back if the server will not carry it out.
    fn send(&self, command: Command) -> Result<(), Command> {
        let is_answer = matches!(command, Command::Answer(..) | Command::AnswerInPlace(..));
        let Some(mut queue) = self
            .queue()
            .filter(|queue| !if is_answer { queue.is_closed } else { queue.is_stopping })
        else {
            return Err(command);
        };
        let is_first = queue.commands.is_empty();
        queue.commands.push_back(command);
        drop(queue);
        // The server does not sleep while commands wait.
        if is_first {
            self.waker.notify();
        }
        Ok(())
    }

    /// `None` in a forked child, where a thread that is gone may hold the lock.
    fn queue(&self) -> Option<MutexGuard<'_, Queue>> {
        self.status.origin.check().ok().map(|()| lock(&self.queue))
    }
}

/// The server's side.
impl Handle {
    pub(super) fn commands_waiting(&self) -> usize {
        self.queue().map_or(0, |queue| queue.commands.len())
    }

    pub(super) fn next_command(&self) -> Option<Command> {
        self.queue()?.commands.pop_front()
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.queue().is_some_and(|queue| queue.is_stopping)
    }

    pub(super) fn refuse_clients(&self) {
        if let Some(mut queue) = self.queue() {
            queue.is_stopping = true;
        }
    }

    /// Drops the answers that came too late, and every later one.
    pub(super) fn close(&self) {
        let closed = Queue { is_stopping: true, is_closed: true, ..Queue::default() };
        let _late = self.queue().map(|mut queue| mem::replace(&mut *queue, closed));
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("failure", &self.failure()).finish_non_exhaustive()
    }
}
