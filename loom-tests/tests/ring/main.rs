//! The rings as they ship, on loom's atomics. Each model names what it fails without.

#![cfg(loom)]

mod awaited;
mod awake;
mod rig;
mod ring;

use std::mem;
use std::sync::{Arc, Mutex, mpsc};

use jitport_core::internal::fake::Fake;
use jitport_core::ports::ring::{
    Client, Handler, Port, Receiver, Refusal, Request, RingError, Sender, Server,
};
use jitport_core::ports::{Handled, Wait};

use rig::{Bell, Words, model, port, port_with_loans, spawn};

/// One direction of a stream. The other is forgotten, so that its closing adds no steps.
fn one_way() -> (Sender<Words, Bell>, Receiver<Words, Bell>) {
    let ((near, far), (near_bell, far_bell)) = (port(), Bell::pair());
    let (sender, unused_receiver) = near.into_stream(near_bell, Bell::default());
    let (unused_sender, receiver) = far.into_stream(Bell::default(), far_bell);
    mem::forget((unused_sender, unused_receiver));
    (sender, receiver)
}

fn read_byte(receiver: &mut Receiver<Words, Bell>, wait: Wait) -> Result<u8, RingError> {
    let mut byte = [0];
    receiver.read(&mut byte, wait).map(|_| byte[0])
}

/// Echoes, and keeps the first byte of each message. The lock is not loom's, so it orders nothing.
struct Echo(Arc<Mutex<Vec<u8>>>);

impl Handler for Echo {
    fn handle(&mut self, request: &mut Request<'_>) -> Handled {
        self.0.lock().unwrap().push(request.bytes()[0]);
        request.reply(request.bytes());
        Handled::Yes
    }
}

struct Pair {
    client: Client<Fake, Words, Bell>,
    server: Server<Fake, Words, Bell, Echo>,
    /// The server's.
    bell: Bell,
    handled: Arc<Mutex<Vec<u8>>>,
}

fn pair() -> Pair {
    pair_on(port())
}

fn pair_on((near, far): (Port<Words>, Port<Words>)) -> Pair {
    let (bell, client_bell) = Bell::pair();
    let (platform, handled) = (Fake::with_page_size(256), Arc::default());
    let mut server = Server::new(&platform);
    server.register(Echo(Arc::clone(&handled))).unwrap();
    server.attach(near, bell.clone()).unwrap();
    Pair { client: Client::new(&platform, far, client_bell), server, bell, handled }
}

/// The release store of the stamp, and the acquire load of it.
#[test]
fn an_empty_ring_shows_nothing_or_a_whole_record() {
    model(|| {
        let (mut sender, mut receiver) = one_way();
        let writer = spawn(move || sender.write(&[7], Wait::Never).map(|_| mem::forget(sender)));
        assert!(matches!(
            read_byte(&mut receiver, Wait::Never),
            Ok(7) | Err(RingError::WouldBlock)
        ));
        writer.join().unwrap().unwrap();
    });
}

/// The release store of the reader's position, and the acquire load of it.
#[test]
fn a_full_ring_is_not_overwritten_and_its_writer_is_woken() {
    model(|| {
        let (mut sender, mut receiver) = one_way();
        sender.write(&[1], Wait::Never).unwrap();
        sender.write(&[2], Wait::Never).unwrap();
        let writer = spawn(move || sender.write(&[3], Wait::Forever).map(|_| mem::forget(sender)));
        for byte in 1..=3 {
            assert_eq!(read_byte(&mut receiver, Wait::Forever), Ok(byte));
        }
        writer.join().unwrap().unwrap();
    });
}

/// The spoiling of a false stamp, for zeroed memory looks like position zero; and the above.
#[test]
fn records_stay_in_order_as_the_ring_and_its_positions_wrap() {
    model(|| {
        let (mut sender, mut receiver) = one_way();
        let writer = spawn(move || {
            (1..=3).for_each(|byte| assert_eq!(sender.write(&[byte], Wait::Forever), Ok(1)));
            mem::forget(sender);
        });
        for byte in 1..=3 {
            assert_eq!(read_byte(&mut receiver, Wait::Forever), Ok(byte));
        }
        writer.join().unwrap();
    });
}

/// The acquire load of the word that says that the writer has closed.
#[test]
fn the_end_of_a_stream_does_not_overtake_its_last_record() {
    model(|| {
        let (mut sender, mut receiver) = one_way();
        let writer = spawn(move || sender.write(&[7], Wait::Never));
        assert_eq!(read_byte(&mut receiver, Wait::Forever), Ok(7));
        assert_eq!(read_byte(&mut receiver, Wait::Forever), Err(RingError::Closed));
        writer.join().unwrap().unwrap();
    });
}

/// The fence of the sleeper, and that of the waker.
#[test]
fn a_ring_between_the_last_look_and_the_sleep_wakes_either_side() {
    model(|| {
        let Pair { mut client, mut server, bell, .. } = pair();
        let caller = spawn(move || {
            assert_eq!(client.call(0, &[7], Wait::Forever), Ok(&[7][..]));
            client
        });
        server.serve(&bell, Wait::Forever).unwrap();
        caller.join().unwrap();
    });
}

/// The same fences.
#[test]
fn an_event_loop_that_may_sleep_is_rung() {
    model(|| {
        let Pair { mut client, mut server, bell, handled } = pair();
        let poster = spawn(move || client.post(0, &[7], Wait::Never).map(|()| client));
        let timeout = server.announce_sleep();
        if !timeout.is_zero() {
            jitport_core::platform::Doorbell::wait(&bell, timeout);
        }
        assert!(server.poll());
        assert_eq!(*handled.lock().unwrap(), [7]);
        poster.join().unwrap().unwrap();
    });
}

/// The release that pushes a dropped request, and the acquire that takes the stack.
#[test]
fn requests_that_another_thread_drops_all_fail() {
    model(|| {
        let ((near, far), platform) = (port(), Fake::with_page_size(256));
        let (defer, deferred) = mpsc::channel();
        let mut server = Server::new(&platform);
        let handler = move |request: &mut Request<'_>| {
            defer.send(request.defer()).unwrap();
            Handled::Yes
        };
        server.register(handler).unwrap();
        server.attach(near, Bell::default()).unwrap();
        let mut client = Client::new(&platform, far, Bell::default());
        (0..2).for_each(|_| _ = client.request(0, &[], Wait::Never).unwrap());
        server.poll();

        let serving = spawn(move || {
            server.poll();
            server
        });
        deferred.try_iter().for_each(drop);
        serving.join().unwrap().poll();
        for _ in 0..2 {
            assert_eq!(client.receive(Wait::Never).unwrap().outcome, Err(Refusal::Unanswered));
        }
    });
}

/// The fences after the stores of the reader's state and the stamp, and the acquire when the reader
/// finds that a last record has been written.
#[test]
fn a_stop_that_races_with_sends_handles_exactly_those_that_succeed() {
    model(|| {
        let Pair { mut client, mut server, handled, .. } = pair();
        let poster = spawn(move || {
            let sent = (1..=3).filter(|&byte| client.post(0, &[byte], Wait::Forever).is_ok());
            (sent.collect::<Vec<u8>>(), client)
        });
        server.stop();
        let (sent, _client) = poster.join().unwrap();
        assert_eq!(*handled.lock().unwrap(), sent);
    });
}

/// The release store of the call line's stamp, and the acquire load of it after that of the ring's.
#[test]
fn the_call_line_keeps_its_place_before_a_later_post() {
    model(|| {
        let Pair { mut client, mut server, handled, .. } = pair();
        let serving = spawn(move || {
            server.poll();
            server
        });
        _ = client.call(0, &[1], Wait::Never);
        client.post(0, &[2], Wait::Never).unwrap();
        serving.join().unwrap().poll();
        assert_eq!(*handled.lock().unwrap(), [1, 2]);
    });
}

/// The same loads in the loop for a burst of posts, which under loom begins after one.
#[test]
fn the_call_line_keeps_its_place_in_a_burst() {
    model(|| {
        let Pair { mut client, mut server, handled, .. } = pair();
        client.post(0, &[1], Wait::Never).unwrap();
        server.poll();
        let serving = spawn(move || {
            server.poll();
            server
        });
        _ = client.call(0, &[2], Wait::Never);
        client.post(0, &[3], Wait::Never).unwrap();
        serving.join().unwrap().poll();
        assert_eq!(*handled.lock().unwrap(), [1, 2, 3]);
    });
}

/// The acquire load of the call line's stamp while a side spins, and the wake-up after a reply that
/// the handler has stored there.
#[test]
fn a_call_that_is_found_while_spinning_gets_its_own_reply() {
    model(|| {
        let ((near, far), (mut bell, mut client_bell)) = (port(), Bell::pair());
        (bell.spins, client_bell.spins) = (true, true);
        let (platform, handled) = (Fake::with_page_size(256), Arc::default());
        let mut server = Server::new(&platform);
        server.register(Echo(Arc::clone(&handled))).unwrap();
        server.attach(near, bell.clone()).unwrap();
        let mut client = Client::new(&platform, far, client_bell);
        let caller = spawn(move || {
            (1..=2).for_each(|byte| {
                assert_eq!(client.call(0, &[byte], Wait::Forever), Ok(&[byte][..]))
            });
            client
        });
        while handled.lock().unwrap().len() < 2 {
            server.serve(&bell, Wait::Forever).unwrap();
        }
        caller.join().unwrap();
    });
}

/// The count of the call line's records in the word that the reader closes with.
#[test]
fn a_stop_that_races_with_a_call_handles_it_exactly_if_it_was_sent() {
    model(|| {
        let ((near, far), platform, handled) = (port(), Fake::with_page_size(256), Arc::default());
        let mut server = Server::new(&platform);
        server.register(Echo(Arc::clone(&handled))).unwrap();
        server.attach(near, Bell::default()).unwrap();
        let mut client = Client::new(&platform, far, Bell::default());
        // The ports stay open, so only the send can fail with `Closed`.
        let stopping = spawn(move || {
            jitport_core::internal::ring::handle_remaining(&mut server);
            server
        });
        let is_sent = client.call(0, &[7], Wait::Never) != Err(RingError::Closed);
        let _server = stopping.join().unwrap();
        assert_eq!(handled.lock().unwrap().len(), usize::from(is_sent));
    });
}

/// The release store that returns loans, the acquire load of it, and the wake-up after it.
#[test]
fn a_loan_is_not_overwritten_until_it_is_returned() {
    model(|| {
        let Pair { mut client, mut server, bell, handled } = pair_on(port_with_loans(128));
        let mut post = move |byte| {
            client.post_in_place(0, 68, |room| room.write(0, &[byte; 4]), Wait::Forever).unwrap();
        };
        post(1);
        let poster = spawn(move || {
            post(2);
            post
        });
        while handled.lock().unwrap().len() < 2 {
            server.serve(&bell, Wait::Forever).unwrap();
        }
        let _post = poster.join().unwrap();
        assert_eq!(*handled.lock().unwrap(), [1, 2]);
    });
}
