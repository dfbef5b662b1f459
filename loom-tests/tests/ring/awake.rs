//! The list of ports that are awake. As with the shell's epoll set, the server learns who rang, and
//! looks at no other port that it has left asleep.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use jitport_core::internal::fake::Fake;
use jitport_core::internal::ring::{poll_awake, rang};
use jitport_core::platform::Doorbell;
use jitport_core::ports::ring::{Client, ClientId, Handler, Request, Server};
use jitport_core::ports::{Handled, Wait};

use crate::Echo;
use crate::rig::{Bell, Words, model_with_preemptions, port, spawn};

/// A bell that also leaves the ringer's number in a list. The lock is not loom's.
#[derive(Clone)]
struct NamedBell {
    bell: Bell,
    number: usize,
    rung_by: Arc<Mutex<Vec<usize>>>,
}

impl Doorbell for NamedBell {
    fn ring(&self) {
        self.rung_by.lock().unwrap().push(self.number);
        self.bell.ring();
    }

    fn wait(&self, timeout: Duration) {
        self.bell.wait(timeout);
    }

    fn now(&self) -> Duration {
        Duration::ZERO
    }

    fn spin(&self, _ready: impl FnMut() -> bool) -> bool {
        false
    }

    fn says_who_rang() -> bool {
        true
    }

    fn is_interrupted(&self) -> bool {
        self.number == SERVER && !self.rung_by.lock().unwrap().is_empty()
    }
}

const SERVER: usize = usize::MAX;

type TestClient = Client<Fake, Words, NamedBell>;

struct Rig<H: Handler> {
    server: Server<Fake, Words, NamedBell, H>,
    bell: NamedBell,
    ids: Vec<ClientId>,
}

impl<H: Handler> Rig<H> {
    /// A server that has gone to sleep on its clients, which never wait.
    fn asleep<const N: usize>(handler: H) -> (Self, [TestClient; N]) {
        let (platform, (bell, clients_bell)) = (Fake::with_page_size(256), Bell::pair());
        let bell = NamedBell { bell, number: SERVER, rung_by: Arc::default() };
        let mut rig = Self { server: Server::new(&platform), bell, ids: Vec::new() };
        rig.server.register(handler).unwrap();
        let clients = std::array::from_fn(|number| {
            let (near, far) = port();
            let unheard = NamedBell { bell: Bell::default(), number, rung_by: Arc::default() };
            rig.ids.push(rig.server.attach(near, unheard).unwrap());
            Client::new(
                &platform,
                far,
                NamedBell { bell: clients_bell.clone(), number, ..rig.bell.clone() },
            )
        });
        assert!(!rig.server.announce_sleep().is_zero());
        (rig, clients)
    }

    /// One round of the shell's `Server::run`.
    fn run_once(&mut self) {
        let _interrupted = self.server.serve(&self.bell, Wait::Forever);
        self.handle_events();
    }

    /// The shell's `Server::poll`, and the event loop's sleep before it.
    fn sleep_and_poll(&mut self) {
        if !self.server.announce_sleep().is_zero() {
            self.bell.wait(Duration::MAX);
        }
        self.handle_events();
        poll_awake(&mut self.server);
    }

    fn handle_events(&mut self) {
        let rung_by = std::mem::take(&mut *self.bell.rung_by.lock().unwrap());
        rung_by.into_iter().for_each(|number| rang(&mut self.server, self.ids[number]));
    }
}

fn serve_three_posts(step: fn(&mut Rig<Echo>)) {
    let handled = Arc::default();
    let (mut rig, mut clients) = Rig::asleep::<2>(Echo(Arc::clone(&handled)));
    let poster = spawn(move || {
        for (number, byte) in [(0, 1), (1, 2), (0, 3)] {
            clients[number].post(0, &[byte], Wait::Never).unwrap();
        }
        clients
    });
    while handled.lock().unwrap().len() < 3 {
        step(&mut rig);
    }
    let _clients = poster.join().unwrap();
    handled.lock().unwrap().sort_unstable();
    assert_eq!(*handled.lock().unwrap(), [1, 2, 3]);
}

/// A port's return to the list when it is served, and the look at the list after the fence.
#[test]
fn a_server_that_runs_misses_no_post_of_a_port_that_was_asleep() {
    model_with_preemptions(2, || serve_three_posts(Rig::run_once));
}

/// The same.
#[test]
fn an_event_loop_misses_no_post_of_a_port_that_was_asleep() {
    model_with_preemptions(2, || serve_three_posts(Rig::sleep_and_poll));
}

/// A port's return to the list when an answer does not fit its ring.
#[test]
fn a_long_answer_to_a_port_that_is_asleep_is_sent_when_there_is_room() {
    model_with_preemptions(2, || {
        let (defer, deferred) = std::sync::mpsc::channel();
        let (mut rig, [mut client]) = Rig::asleep(move |request: &mut Request<'_>| {
            defer.send(request.defer().unwrap()).unwrap();
            Handled::Yes
        });
        client.request(0, &[], Wait::Never).unwrap();
        rig.sleep_and_poll();
        assert!(!rig.server.announce_sleep().is_zero());
        // Two lines hold 104 bytes of it.
        rig.server.answer(deferred.recv().unwrap(), Ok(&[7; 110]));
        let reader = spawn(move || {
            let is_whole = client.receive(Wait::Never).is_ok();
            (client, is_whole)
        });
        rig.sleep_and_poll();
        let (mut client, is_whole) = reader.join().unwrap();
        assert!(is_whole || client.receive(Wait::Never).unwrap().outcome == Ok(&[7; 110]));
    });
}
