//! Awaited calls. One thread is both the task and the server, and the other is the driver.

use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use jitport_core::internal::fake::Fake;
use jitport_core::ports::ring::{Handler, Request, RingError, Server};
use jitport_core::ports::{Handled, Wait};

use crate::rig::{Bell, Words, model_with_preemptions, port};
use crate::ring::{AsyncClient, Client};

const ECHO: u32 = 0;
const IGNORE: u32 = 1;

struct Rig<H: Handler> {
    server: Server<Fake, Words, Bell, H>,
    bell: Bell,
    handled: Arc<Mutex<Vec<u8>>>,
}

fn connect() -> (AsyncClient, Rig<impl Handler>) {
    let ((near, far), (bell, client_bell)) = (port(), Bell::pair());
    let (platform, handled) = (Fake::with_page_size(256), Arc::<Mutex<Vec<u8>>>::default());
    let (mut server, log, mut ignored) = (Server::new(&platform), Arc::clone(&handled), Vec::new());
    let handler = move |request: &mut Request<'_>| {
        log.lock().unwrap().push(request.bytes()[0]);
        match request.opcode() {
            ECHO => request.reply(request.bytes()),
            _ => ignored.push(request.defer()),
        }
        Handled::Yes
    };
    server.register(handler).unwrap();
    server.attach(near, bell.clone()).unwrap();
    let client = AsyncClient::new(Client::new(&platform, far, client_bell, bell.clone())).unwrap();
    (client, Rig { server, bell, handled })
}

impl<H: Handler> Rig<H> {
    fn serve_until_handled(&mut self, byte: u8) {
        while !self.handled.lock().unwrap().contains(&byte) {
            self.server.serve(&self.bell, Wait::Forever).unwrap();
        }
    }
}

/// Queues the message, with a waker that is of no use afterwards.
fn start(future: Pin<&mut impl Future>) {
    assert!(future.poll(&mut Context::from_waker(Waker::noop())).is_pending());
}

fn block_on<T>(mut future: Pin<&mut impl Future<Output = T>>) -> T {
    struct Task(Bell);

    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            jitport_core::platform::Doorbell::ring(&self.0);
        }
    }

    let (bell, wakers_bell) = Bell::pair();
    let waker = Arc::new(Task(wakers_bell)).into();
    loop {
        if let Poll::Ready(outcome) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return outcome;
        }
        jitport_core::platform::Doorbell::wait(&bell, std::time::Duration::MAX);
    }
}

/// The notification of an idle driver, the interrupt of one that awaits replies, and the clearing of
/// that interrupt under the queue's lock. The driver must also end when the client is dropped.
#[test]
fn a_call_reaches_a_driver_that_is_idle_or_awaits_another_reply() {
    model_with_preemptions(2, || {
        let (client, mut rig) = connect();
        let mut unanswered = pin!(client.call(IGNORE, &[1]));
        start(unanswered.as_mut());
        rig.serve_until_handled(1);
        let mut call = pin!(client.call(ECHO, &[2]));
        start(call.as_mut());
        rig.serve_until_handled(2);
        assert_eq!(block_on(call), Ok(vec![2]));
    });
}

/// A future that takes back only its own message, and a reply that goes only to its own future.
#[test]
fn a_dropped_call_is_handled_at_most_once_and_the_next_gets_its_own_reply() {
    model_with_preemptions(2, || {
        let (client, mut rig) = connect();
        let (mut dropped, mut call) =
            (Box::pin(client.call(ECHO, &[1])), pin!(client.call(ECHO, &[2])));
        start(dropped.as_mut());
        start(call.as_mut());
        drop(dropped);
        rig.serve_until_handled(2);
        assert_eq!(block_on(call), Ok(vec![2]));
        assert!(matches!(rig.handled.lock().unwrap()[..], [1, 2] | [2]));
    });
}

/// The completion of a message that cannot be sent, and of those in flight when the port ends.
#[test]
fn a_call_that_races_a_stop_ends() {
    model_with_preemptions(2, || {
        let (client, mut rig) = connect();
        let mut call = pin!(client.call(IGNORE, &[1]));
        start(call.as_mut());
        rig.server.stop();
        assert_eq!(block_on(call), Err(RingError::Closed));
    });
}

/// The interrupt when the last clone is dropped. The server outlives the driver.
#[test]
fn dropping_the_client_ends_a_driver_that_awaits_a_reply() {
    model_with_preemptions(2, || {
        let (client, mut rig) = connect();
        let mut post = Box::pin(client.post(ECHO, &[1]));
        let mut call = Box::pin(client.call(IGNORE, &[2]));
        start(post.as_mut());
        start(call.as_mut());
        rig.serve_until_handled(2);
        assert_eq!(block_on(post.as_mut()), Ok(()));
        drop((post, call));
        drop(client);
        while rig.server.clients() > 0 {
            rig.server.serve(&rig.bell, Wait::Forever).unwrap();
        }
    });
}
