//! Starting an executor's process.

use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use jitport_core::internal::Escaped;
use rustix::event::{PollFd, PollFlags};
use rustix::io::retry_on_intr;
use rustix::net::{RecvAncillaryBuffer, RecvFlags, ReturnFlags, recvmsg};

use super::child::Child;
use super::own_executor::{self, THIS_PROGRAM};
use super::spawning::Settings;
use super::{Controller, ControllerError};
use crate::deadline::Deadline;
use crate::dispatch::{Descriptors, RING_ARGUMENT, Transport};
use crate::os::above_standard_streams;
use crate::ring::RingStream;

/// What a controller asks of its executor.
///
/// The limits can tighten those on the executor's command line, but cannot loosen them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    pub(super) call_timeout: Option<Duration>,
    pub(super) max_memory: Option<u64>,
    pub(super) start_timeout: Duration,
}

impl Options {
    /// No limits, and ten seconds for the executor to start.
    pub const fn new() -> Self {
        Self { call_timeout: None, max_memory: None, start_timeout: Duration::from_secs(10) }
    }

    /// Ends the executor when a call runs for longer. Only jitport's executor supports it.
    #[must_use]
    pub const fn call_timeout(self, limit: Duration) -> Self {
        Self { call_timeout: Some(limit), ..self }
    }

    /// Ends the executor when more bytes are resident. Only jitport's executor supports it.
    #[must_use]
    pub const fn max_memory(self, limit: u64) -> Self {
        Self { max_memory: Some(limit), ..self }
    }

    /// Sets how long the executor may take to introduce itself.
    #[must_use]
    pub const fn start_timeout(self, start_timeout: Duration) -> Self {
        Self { start_timeout, ..self }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

/// How to start an executor. Keep it, to start a fresh one after a crash.
///
/// The executor gets a socket. jitport's answers with a shared-memory ring; any other, such as
/// `llvm-jitlink-executor`, is spoken to over the socket itself, as jitport's is on a host that
/// allows no ring.
///
/// A ring needs `memfd_create`, and a `ulimit -f` that is not too low.
#[derive(Clone)]
pub struct Launcher {
    /// Absent for this program.
    program: Option<OsString>,
    options: Options,
    over_pipes: bool,
    settings: Settings,
}

impl Launcher {
    /// Starts `program`, such as `jitport-executor`.
    pub fn new(program: impl Into<OsString>) -> Self {
        Self { program: Some(program.into()), ..Self::this_program() }
    }

    /// Starts this very program again, which must call [`serve_if_spawned`](super::serve_if_spawned).
    pub fn this_program() -> Self {
        Self {
            program: None,
            options: Options::new(),
            over_pipes: false,
            settings: Settings::default(),
        }
    }

    /// Sets the limits.
    #[must_use]
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Speaks over two pipes, as LLVM's tools do. It is slower, and needs no shared memory.
    #[must_use]
    pub fn over_pipes(self) -> Self {
        Self { over_pipes: true, ..self }
    }

    /// Adds an argument, after those that name the channel.
    #[must_use]
    pub fn arg(mut self, arg: impl Into<OsString>) -> Self {
        self.settings.args.push(arg.into());
        self
    }

    /// Sets a variable of each executor's environment.
    #[must_use]
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.settings.variables.push((name.into(), value.into()));
        self
    }

    /// Gives each executor `file` as its standard input.
    #[must_use]
    pub fn stdin(self, file: impl Into<OwnedFd>) -> Self {
        self.stream(0, file.into())
    }

    /// Gives each executor `file` as its standard output.
    #[must_use]
    pub fn stdout(self, file: impl Into<OwnedFd>) -> Self {
        self.stream(1, file.into())
    }

    /// Gives each executor `file` as its standard error.
    #[must_use]
    pub fn stderr(self, file: impl Into<OwnedFd>) -> Self {
        self.stream(2, file.into())
    }

    fn stream(mut self, number: usize, file: OwnedFd) -> Self {
        self.settings.streams[number] = Some(Arc::new(file));
        self
    }

    /// Lets `configure` set anything else about each process, such as its folder or its user.
    ///
    /// Spawning then forks this process, since a [`Command`] has no other way to pass a descriptor
    /// on. That takes longer the more memory is in use, and leaves it all copy-on-write.
    #[must_use]
    pub fn configure(mut self, configure: impl Fn(&mut Command) + Send + Sync + 'static) -> Self {
        self.settings.configure = Some(Arc::new(configure));
        self
    }

    /// Starts an executor, and waits until it is ready.
    ///
    /// # Errors
    ///
    /// If it cannot start, does not introduce itself in time, or cannot enforce the limits.
    pub fn spawn(&self) -> Result<Controller, ControllerError> {
        let deadline = Deadline::after(self.options.start_timeout);
        let (our_files, their_files) = both_above_standard_streams(UnixStream::pair()?)?;
        let files = their_files.as_fd();
        let (transport, child): (Box<dyn Transport>, _) = if self.over_pipes {
            let (their_input, output) = both_above_standard_streams(io::pipe()?)?;
            let (input, their_output) = both_above_standard_streams(io::pipe()?)?;
            let child = self.start([their_input.as_fd(), their_output.as_fd()], files, None)?;
            (Box::new(Descriptors::new(input, output)?), child)
        } else {
            let (ours, theirs) = both_above_standard_streams(UnixStream::pair()?)?;
            let child = self.start([theirs.as_fd(); 2], files, Some(RING_ARGUMENT))?;
            drop(theirs);
            (self.ring_or_socket(ours.into(), deadline)?, child)
        };
        let executor = Controller::start(transport, Some(Arc::new(child)), self.options, deadline)?;
        executor.offer_file_socket(our_files, their_files).map(|()| executor)
    }

    fn start(
        &self,
        channel: [BorrowedFd<'_>; 2],
        files: BorrowedFd<'_>,
        extra_argument: Option<&str>,
    ) -> io::Result<Child> {
        let [input, output] = channel.map(|fd| fd.as_raw_fd());
        let (mut command, others) = match &self.program {
            Some(program) => (Command::new(program), Vec::new()),
            None => own_executor::command()?,
        };
        let inherited =
            Vec::from_iter(others.iter().map(AsFd::as_fd).chain(channel).chain([files]));
        command.arg(format!("filedescs={input},{output}")).args(extra_argument);
        let name = self.program.clone().unwrap_or_else(own_executor::own_name);
        let program = self.program.as_deref().unwrap_or(THIS_PROGRAM.as_ref());
        let program = Escaped(program.as_encoded_bytes()).to_string();
        match self.settings.spawn(command, &name, &inherited) {
            Ok(process) => Ok(Child::new(program, process)),
            Err(error) => {
                Err(io::Error::new(error.kind(), format!("cannot start {program}: {error}")))
            }
        }
    }

    /// Peeks at the executor's first message: the offer of a ring carries a descriptor, and a Setup
    /// does not.
    fn ring_or_socket(
        &self,
        socket: UnixStream,
        deadline: Deadline,
    ) -> Result<Box<dyn Transport>, ControllerError> {
        if !deadline.poll(&mut [PollFd::new(&socket, PollFlags::IN)])? {
            return Err(ControllerError::Silent(self.options.start_timeout));
        }
        let peek = || {
            let no_room = &mut RecvAncillaryBuffer::default();
            recvmsg(&socket, &mut [io::IoSliceMut::new(&mut [0])], no_room, RecvFlags::PEEK)
        };
        let first = retry_on_intr(peek).map_err(io::Error::from)?;
        Ok(if first.flags.contains(ReturnFlags::CTRUNC) {
            Box::new(RingStream::accept(socket)?)
        } else {
            Box::new(Descriptors::socket(socket)?)
        })
    }
}

/// Moves both off the numbers 0 to 2, or what either process prints would go into the channel.
fn both_above_standard_streams(
    (one, other): (impl Into<OwnedFd>, impl Into<OwnedFd>),
) -> io::Result<(OwnedFd, OwnedFd)> {
    Ok((above_standard_streams(one.into())?, above_standard_streams(other.into())?))
}

impl fmt::Debug for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { program, options, over_pipes, .. } = self;
        f.debug_struct("Launcher")
            .field("program", program)
            .field("options", options)
            .field("over_pipes", over_pipes)
            .finish_non_exhaustive()
    }
}
