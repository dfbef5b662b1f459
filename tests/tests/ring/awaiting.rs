//! Calls that are awaited, under tokio and under an executor of ten lines.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use jitport::ring::{AsyncClient, Options, Refusal, RingError};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::wait_until;
use jitport_tests::tests;

use crate::rig::{self, DEFER, DIE, ECHO, LONG, NOTE, Running, new_server, notes, numbered};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        a_thousand_tokio_tasks_each_get_their_own_replies,
        a_task_answers_while_other_calls_overtake_its_request,
        a_dropped_call_keeps_no_waker_and_its_reply_goes_to_no_other,
        a_full_ring_blocks_no_task_and_a_dropped_message_is_taken_back,
        a_waker_that_panics_ends_no_other_call,
        the_servers_death_fails_every_call,
    ]
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(outcome) => return outcome,
            Poll::Pending => thread::park(),
        }
    }
}

/// Polls `future` once, which queues its message.
pub(crate) fn start<F: Future>(future: F) -> Pin<Box<F>> {
    start_with(future, Waker::noop())
}

fn start_with<F: Future>(future: F, waker: &Waker) -> Pin<Box<F>> {
    let mut future = Box::pin(future);
    assert!(future.as_mut().poll(&mut Context::from_waker(waker)).is_pending());
    future
}

fn connect(server: &Running) -> AsyncClient {
    AsyncClient::new(server.handle.client().unwrap()).unwrap()
}

fn a_thousand_tokio_tasks_each_get_their_own_replies() -> Outcome {
    let server = Running::start(Options::new().ring_len(16 << 10));
    let client = connect(&server);
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let spawn = |task: u64| {
        let client = client.clone();
        runtime.spawn(async move {
            for message in (5 * task..5 * task + 5).map(numbered) {
                assert_eq!(client.call(ECHO, &message).await, Ok(message));
            }
        })
    };
    let tasks: Vec<_> = (0..1000).map(spawn).collect();
    tasks.into_iter().for_each(|task| runtime.block_on(task).unwrap());
    assert_eq!(block_on(client.call(99, b"")), Err(Refusal::Unhandled(99).into()));
    Ok(())
}

fn a_task_answers_while_other_calls_overtake_its_request() -> Outcome {
    let server = Running::start(Options::new());
    let client = connect(&server);
    let slow = start(client.call(DEFER, b""));
    let (request, handle) = (server.until_deferred(), server.handle.clone());
    let long = vec![3; LONG];
    assert!(block_on(client.call(ECHO, &long)) == Ok(long));

    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.spawn(async move { handle.answer(request, Ok(b"late".into())) });
    assert_eq!(runtime.block_on(slow).unwrap(), b"late");
    Ok(())
}

fn a_dropped_call_keeps_no_waker_and_its_reply_goes_to_no_other() -> Outcome {
    let server = Running::start(Options::new());
    let (client, task) = (connect(&server), Arc::new(Unpark(thread::current())));
    let [answered, unanswered] =
        [(); 2].map(|()| start_with(client.call(DEFER, b""), &Arc::clone(&task).into()));
    let [request, _never_answered] = [(); 2].map(|()| server.until_deferred());
    drop((answered, unanswered));
    assert_eq!(Arc::strong_count(&task), 1);

    server.handle.answer(request, Ok(b"stale".into()));
    assert_eq!(block_on(client.call(ECHO, b"fresh")).unwrap(), b"fresh");
    drop(client);
    assert_eq!(server.until_detached().1, RingError::Closed);
    Ok(())
}

fn a_full_ring_blocks_no_task_and_a_dropped_message_is_taken_back() -> Outcome {
    let (mut server, events) = new_server(Options::new().ring_len(128));
    let client = AsyncClient::new(server.client().unwrap()).unwrap();
    for note in [b"1", b"2"] {
        block_on(client.post(NOTE, note)).unwrap();
    }
    let [blocked, dropped, last] = [b"3", b"x", b"4"].map(|note| start(client.post(NOTE, note)));
    let mut handled = Vec::new();
    drop(dropped);
    wait_until("the last note is handled", || {
        server.poll();
        handled.extend(notes(&events));
        handled.last().is_some_and(|note| note == b"4")
    });
    assert_eq!(handled, [b"1", b"2", b"3", b"4"]);
    assert_eq!([blocked, last].map(block_on), [Ok(()); 2]);
    Ok(())
}

fn a_waker_that_panics_ends_no_other_call() -> Outcome {
    struct Panic;
    impl Wake for Panic {
        fn wake(self: Arc<Self>) {
            std::panic::resume_unwind(Box::new("as intended"));
        }
    }
    let server = Running::start(Options::new());
    let client = connect(&server);
    let _first = start_with(client.call(ECHO, b""), &Arc::new(Panic).into());
    assert_eq!(block_on(client.call(ECHO, b"next")).unwrap(), b"next");
    Ok(())
}

fn the_servers_death_fails_every_call() -> Outcome {
    let (_server, address) = rig::spawn_server("server");
    let client = AsyncClient::new(jitport::ring::Client::connect(&address).unwrap()).unwrap();
    let calls = [DEFER, DEFER, DIE].map(|opcode| start(client.call(opcode, b"")));
    assert_eq!(calls.map(block_on), [const { Err(RingError::PeerGone) }; 3]);
    assert_eq!(block_on(client.post(NOTE, b"")), Err(RingError::PeerGone));
    Ok(())
}
