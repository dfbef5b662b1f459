//! Reaching a server from other threads.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use rustix::event::{EventfdFlags, eventfd};

use super::handshake::Rebuff;
use super::{Client, Deferred};

pub(super) enum Command {
    Attach(UnixStream),
    Answer(Deferred, Result<Vec<u8>, u32>),
    Stop,
}

/// Asks things of a [`Server`](super::Server) from any thread, or from a handler.
///
/// The server carries them out in order. Once it is dropped, they do nothing.
#[derive(Clone, Debug)]
pub struct Handle {
    commands: Sender<Command>,
    bell: Arc<OwnedFd>,
}

impl Handle {
    /// A new client. This waits for the server, so another thread must be running it: in one of
    /// the server's own handlers it never returns.
    ///
    /// # Errors
    ///
    /// As for [`Client::over`]. A server that has been dropped counts as stopped.
    pub fn client(&self) -> io::Result<Client> {
        let (near, far) = UnixStream::pair()?;
        self.attach(far);
        // The other end is closed unanswered only when it is dropped with the server's queue.
        Client::over(near).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => Rebuff::Stopped.into(),
            _ => error,
        })
    }

    /// Like [`Server::attach`](super::Server::attach). Only the client learns of a failure.
    pub fn attach(&self, socket: UnixStream) {
        self.send(Command::Attach(socket));
    }

    /// Like [`Server::answer`](super::Server::answer).
    pub fn answer(&self, request: Deferred, outcome: Result<Vec<u8>, u32>) {
        self.send(Command::Answer(request, outcome));
    }

    /// Makes the server [`stop`](super::Server::stop), even if it has yet to start.
    pub fn stop(&self) {
        self.send(Command::Stop);
    }

    fn send(&self, command: Command) {
        if self.commands.send(command).is_ok() {
            self.ring();
        }
    }

    pub(super) fn ring(&self) {
        // This fails only if 2⁶⁴ rings are unheard.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

/// The server's end of its handles.
pub(super) struct Commands {
    pub(super) handle: Handle,
    queue: Receiver<Command>,
}

impl Commands {
    pub(super) fn new() -> io::Result<Self> {
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (commands, queue) = mpsc::channel();
        Ok(Self { handle: Handle { commands, bell }, queue })
    }

    /// Takes the commands that have come. Any that come later ring anew.
    pub(super) fn take(&self) -> Vec<Command> {
        let _ = rustix::io::read(self, &mut [0; 8]);
        self.queue.try_iter().collect()
    }
}

impl AsFd for Commands {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.bell.as_fd()
    }
}
