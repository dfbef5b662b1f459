//! Both ends of ports on one thread, under a pretend clock.

mod calls;
mod endings;
mod hostile;
mod loans;
mod model;
mod streams;

use core::cell::{Cell, RefCell};
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;
use std::rc::Rc;
use std::vec::Vec;

use super::*;
use crate::platform::Doorbell;
use crate::platform::fake::Fake;
use crate::ports::{Handled, Wait};
use crate::sync::AtomicU32;

const ECHO: u32 = 1;
const DEFER: u32 = 2;
const FAIL: u32 = 3;
/// Replies with 100 bytes for each that it is sent.
const INFLATE: u32 = 4;
/// Like `ECHO`, in place in both directions.
const MIRROR: u32 = 5;
const UNKNOWN: u32 = 99;

/// Sixteen lines, so that a ring fills and wraps within a few messages.
const SMALL: Limits = Limits::new().ring_len(1024).max_message(20_000);

type Words = Rc<[AtomicU32]>;
type TestClient = Client<Fake, Words, Bell>;

/// Memory that is not zero, as on a board.
fn words_for(limits: Limits) -> Words {
    (0..limits.region_len().unwrap() / 4).map(|_| AtomicU32::new(u32::MAX)).collect()
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

fn read_all(message: InPlace<'_>) -> Vec<u8> {
    let mut bytes = std::vec![0; message.len()];
    message.read(0, &mut bytes);
    bytes
}

/// A doorbell that nobody hears, so every wait lasts its whole timeout.
#[derive(Clone, Default)]
struct Bell(Rc<BellState>);

#[derive(Default)]
struct BellState {
    rings: Cell<u32>,
    now: Cell<Duration>,
    peer_is_gone: Cell<bool>,
    /// What the other side does while this one sleeps.
    meanwhile: RefCell<Option<Rc<dyn Fn()>>>,
}

impl Bell {
    fn while_waiting(&self, act: impl Fn() + 'static) {
        self.0.meanwhile.replace(Some(Rc::new(act)));
    }
}

impl Doorbell for Bell {
    fn ring(&self) {
        self.0.rings.update(|rings| rings + 1);
    }

    fn wait(&self, timeout: Duration) {
        self.0.now.update(|now| now + timeout);
        assert!(self.now() < Duration::from_secs(3600), "the wait would never end");
        self.0.meanwhile.borrow().iter().for_each(|act| act());
    }

    fn now(&self) -> Duration {
        self.0.now.get()
    }

    fn spin(&self, mut ready: impl FnMut() -> bool) -> bool {
        ready()
    }

    fn peer_is_gone(&self) -> bool {
        self.0.peer_is_gone.get()
    }
}

/// What the handler has been told.
#[derive(Default)]
struct Log {
    handled: Vec<(ClientId, Vec<u8>)>,
    deferred: Vec<Deferred>,
    detached: Vec<(ClientId, RingError)>,
}

struct Logger(Rc<RefCell<Log>>);

impl Handler for Logger {
    fn handle(&mut self, request: &mut Request<'_>) -> Handled {
        let mut log = self.0.borrow_mut();
        match request.opcode() {
            ECHO => request.reply(request.bytes()),
            MIRROR => {
                let bytes = read_all(request.in_place());
                request.reply_in_place(bytes.len(), |room| room.write(0, &bytes));
            }
            DEFER => log.deferred.extend(request.defer()),
            FAIL => request.fail(7),
            INFLATE => request.reply(&pattern(100 * request.bytes().len())),
            _ => return Handled::No,
        }
        log.handled.push((request.client(), request.bytes().to_vec()));
        Handled::Yes
    }

    fn detached(&mut self, client: ClientId, why: RingError) {
        self.0.borrow_mut().detached.push((client, why));
    }
}

/// A server, which runs when it is told to.
#[derive(Clone)]
struct Rig {
    platform: Fake,
    server: Rc<RefCell<Server<Fake, Words, Bell, Logger>>>,
    log: Rc<RefCell<Log>>,
}

/// A client, and what a test may want to know about it.
struct Guest {
    client: TestClient,
    id: ClientId,
    bell: Bell,
    words: Words,
}

impl Rig {
    fn new() -> Self {
        let (platform, log) = (Fake::with_page_size(4096), Rc::default());
        let mut server = Server::new(&platform);
        server.register(Logger(Rc::clone(&log))).unwrap();
        Self { platform, server: Rc::new(RefCell::new(server)), log }
    }

    /// A client during whose waits the server does nothing.
    fn ignored_guest(&self, limits: Limits) -> Guest {
        let (words, bell) = (words_for(limits), Bell::default());
        let port = Port::create(words.clone(), limits).unwrap();
        let id = self.server.borrow_mut().attach(port, Bell::default()).unwrap();
        let client = Client::new(&self.platform, Port::open(words.clone()).unwrap(), bell.clone());
        Guest { client, id, bell, words }
    }

    /// A client during whose waits the server runs.
    fn guest(&self, limits: Limits) -> Guest {
        let (guest, rig) = (self.ignored_guest(limits), self.clone());
        guest.bell.while_waiting(move || rig.spin_and_settle());
        guest
    }

    /// A server that spins has its own path for short calls.
    fn spin_and_settle(&self) {
        _ = self.server.borrow_mut().serve(&Bell::default(), Wait::For(Duration::from_nanos(1)));
        self.settle();
    }

    fn settle(&self) {
        assert!((0..100_000).any(|_| !self.server.borrow_mut().poll()), "the server never rests");
    }

    fn take_handled(&self) -> Vec<Vec<u8>> {
        self.log.borrow_mut().handled.drain(..).map(|(_, bytes)| bytes).collect()
    }

    fn detached(&self) -> Vec<(ClientId, RingError)> {
        self.log.borrow().detached.clone()
    }
}

/// After this the server expects more posts, and has its own path for them.
fn begin_burst(rig: &Rig, client: &mut TestClient) {
    for _ in 0..64 {
        client.post(ECHO, b"", Wait::Never).unwrap();
        rig.settle();
    }
    rig.take_handled();
}

/// Posts numbered messages until the ring is full, and returns them.
fn fill(client: &mut TestClient) -> Vec<Vec<u8>> {
    let numbered = (0u32..).map(|number| number.to_le_bytes().to_vec());
    numbered.take_while(|bytes| client.post(ECHO, bytes, Wait::Never).is_ok()).collect()
}
