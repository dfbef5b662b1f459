//! One handler for all the tests, served on a thread or in a child process.

use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fs, io};

use jitport::ring::{
    Client, ClientId, Deferred, Handle, Handled, Handler, Options, Request, RingError, RingStream,
    Server, Wait,
};
use jitport_tests::process::{PATIENCE, Process, wait_until};
use rustix::process::{Pid, Signal, getpid, kill_process};

pub(crate) const ROLE: &str = "JITPORT_TEST_ROLE";

pub(crate) const ECHO: u32 = 1;
/// Is reported as [`Event::Noted`].
pub(crate) const NOTE: u32 = 2;
pub(crate) const DEFER: u32 = 3;
/// Replies with [`LONG`] bytes, or with as many KiB as the request's first byte says.
pub(crate) const FLOOD: u32 = 4;
/// Kills the server's process.
pub(crate) const DIE: u32 = 5;
/// Like [`ECHO`], and writes the reply in place.
pub(crate) const MIRROR: u32 = 6;

/// More than a ring holds.
pub(crate) const LONG: usize = 3 << 20;

pub(crate) const BRIEF: Wait = Wait::For(Duration::from_millis(5));

#[derive(Debug)]
pub(crate) enum Event {
    Attached,
    Noted(Vec<u8>),
    Deferred(Deferred),
    Detached(RingError),
}

/// Tells its events to whoever listens.
pub(crate) struct Reporter(Sender<Event>);

impl Reporter {
    fn report(&self, event: Event) {
        let _ = self.0.send(event);
    }
}

impl Handler for Reporter {
    fn handle(&mut self, request: &mut Request<'_>) -> Handled {
        match request.opcode() {
            ECHO => request.reply(request.bytes()),
            NOTE => self.report(Event::Noted(request.bytes().to_vec())),
            DEFER => self.report(Event::Deferred(request.defer().unwrap())),
            FLOOD => {
                let len = request.bytes().first().map_or(LONG, |&kib| usize::from(kib) << 10);
                request.reply(&vec![0xf1; len])
            }
            MIRROR => {
                let bytes = request.bytes();
                request.reply_in_place(bytes.len(), |room| room.write(0, bytes));
            }
            DIE => die(),
            _ => return Handled::No,
        }
        Handled::Yes
    }

    fn attached(&mut self, _client: ClientId) {
        self.report(Event::Attached);
    }

    fn detached(&mut self, _client: ClientId, why: RingError) {
        self.report(Event::Detached(why));
    }
}

pub(crate) fn new_server(options: Options) -> (Server<'static>, Receiver<Event>) {
    let (mut server, (reporter, events)) = (Server::new(options).unwrap(), mpsc::channel());
    server.register(Reporter(reporter)).unwrap();
    (server, events)
}

/// The notes that have been reported so far.
pub(crate) fn notes(events: &Receiver<Event>) -> Vec<Vec<u8>> {
    let note = |event| if let Event::Noted(note) = event { Some(note) } else { None };
    events.try_iter().filter_map(note).collect()
}

/// Posts a hundred notes, and returns them.
pub(crate) fn post_notes(client: &mut Client) -> Vec<Vec<u8>> {
    (0..100).map(numbered).inspect(|note| client.post(NOTE, note, Wait::Never).unwrap()).collect()
}

pub(crate) fn stream_pair() -> (RingStream, RingStream) {
    let (one, other) = UnixStream::pair().unwrap();
    (RingStream::offer(one).unwrap(), RingStream::accept(other).unwrap())
}

/// A server that listens, on a thread of this process.
pub(crate) struct Running {
    pub(crate) handle: Handle,
    pub(crate) name: String,
    events: Receiver<Event>,
    thread: Option<JoinHandle<()>>,
}

impl Running {
    pub(crate) fn start(options: Options) -> Self {
        let ((mut server, events), (listener, name)) = (new_server(options), listener());
        server.listen(listener).unwrap();
        let handle = server.handle();
        Self { handle, name, events, thread: Some(thread::spawn(move || server.run())) }
    }

    /// Starts this program in `role`, with a socket that is attached to the server.
    pub(crate) fn spawn_client(&self, role: &str) -> Process {
        let (near, far) = UnixStream::pair().unwrap();
        self.handle.attach(near);
        spawn(role, far)
    }

    pub(crate) fn next_event(&self) -> Event {
        self.events.recv_timeout(PATIENCE).expect("the server has more to report")
    }

    /// The notes up to the next departure of a client, and why it went.
    pub(crate) fn until_detached(&self) -> (Vec<Vec<u8>>, RingError) {
        let mut notes = Vec::new();
        loop {
            match self.next_event() {
                Event::Noted(note) => notes.push(note),
                Event::Detached(why) => return (notes, why),
                Event::Attached | Event::Deferred(_) => {}
            }
        }
    }

    pub(crate) fn until_deferred(&self) -> Deferred {
        loop {
            match self.next_event() {
                Event::Deferred(request) => return request,
                Event::Attached => {}
                other => panic!("expected a request, not {other:?}"),
            }
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.handle.stop();
        let outcome = self.thread.take().map(JoinHandle::join);
        assert!(thread::panicking() || matches!(outcome, Some(Ok(()))), "the server panicked");
    }
}

/// A listener with a fresh name in the abstract namespace.
pub(crate) fn listener() -> (UnixListener, String) {
    static MADE: AtomicU32 = AtomicU32::new(0);
    let name = format!("jitport-test-{}-{}", process::id(), MADE.fetch_add(1, Ordering::Relaxed));
    (UnixListener::bind_addr(&address(&name)).unwrap(), name)
}

pub(crate) fn address(name: &str) -> SocketAddr {
    SocketAddr::from_abstract_name(name).unwrap()
}

/// Starts this program in `role`, with `input` as its standard input.
pub(crate) fn spawn(role: &str, input: impl Into<OwnedFd>) -> Process {
    Process::spawn(jitport_tests::emulator::this_program().env(ROLE, role).stdin(input.into()))
}

/// Starts a process that serves a listener.
pub(crate) fn spawn_server(role: &str) -> (Process, SocketAddr) {
    let (listener, name) = listener();
    (spawn(role, listener), address(&name))
}

pub(crate) fn input<T: From<OwnedFd>>() -> T {
    io::stdin().as_fd().try_clone_to_owned().unwrap().into()
}

pub(crate) fn serve_input() {
    // The events hold the deferred requests, which would fail if they were dropped.
    let (mut server, _events) = new_server(Options::new());
    server.listen(input()).unwrap();
    server.run();
}

pub(crate) fn die() -> ! {
    kill_process(getpid(), Signal::KILL).unwrap();
    unreachable!("the process was killed");
}

pub(crate) fn signal(process: &Process, signal: Signal) {
    kill_process(Pid::from_raw(process.id().cast_signed()).unwrap(), signal).unwrap();
}

/// Waits until `ps` would show the process in `state`.
pub(crate) fn await_state(process: &Process, state: char) {
    wait_until(&format!("the process is in state {state}"), || {
        let stat = fs::read_to_string(format!("/proc/{}/stat", process.id())).unwrap();
        stat.rsplit_once(") ").unwrap().1.starts_with(state)
    });
}

#[track_caller]
pub(crate) fn assert_served(client: &mut Client) {
    assert_eq!(client.call(ECHO, b"ping", Wait::Forever), Ok(&b"ping"[..]));
}

/// Message `number` of a sequence: its number, and then up to 255 bytes that depend on it.
pub(crate) fn numbered(number: u64) -> Vec<u8> {
    let mut message = vec![number as u8; 8 + (number % 251) as usize];
    message[..8].copy_from_slice(&number.to_le_bytes());
    message
}
