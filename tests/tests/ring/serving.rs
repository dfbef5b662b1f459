//! Running, polling and stopping a server.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::Duration;

use jitport::ring::{
    Client, Deferred, Handled, Options, Refusal, Request, RingError, Room, Server, Wait,
};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::wait_until;
use jitport_tests::tests;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::rig::{
    self, DEFER, ECHO, Event, FLOOD, LONG, MIRROR, NOTE, Running, assert_served, new_server, notes,
    numbered,
};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        the_first_handler_that_knows_the_opcode_takes_it,
        other_threads_answer_in_any_order,
        other_threads_answer_in_place,
        filling_an_answer_cannot_wait_on_the_same_server,
        a_panic_in_filling_an_answer_fails_only_that_request,
        long_requests_in_flight_do_not_deadlock_with_their_replies,
        loans_to_another_process_come_back_whole_as_their_room_is_reused,
        an_event_loop_is_woken_by_the_descriptor_alone,
        a_server_stopped_before_it_runs_handles_what_was_posted,
        a_stop_amid_senders_handles_exactly_the_sends_that_succeeded,
        a_stop_lets_a_long_reply_finish_and_turns_newcomers_away,
    ]
}

fn is_readable(server: &Server<'_>, timeout: Option<Timespec>) -> bool {
    poll(&mut [PollFd::new(server, PollFlags::IN)], timeout.as_ref()).unwrap() == 1
}

fn the_first_handler_that_knows_the_opcode_takes_it() -> Outcome {
    let mut server = Server::new(Options::new()).unwrap();
    for (opcodes, name) in [([1, 2], "first"), ([2, 3], "second")] {
        let handler = move |request: &mut Request| {
            if !opcodes.contains(&request.opcode()) {
                return Handled::No;
            }
            request.reply(name.as_bytes());
            Handled::Yes
        };
        server.register(handler).unwrap();
    }
    let mut client = server.client().unwrap();
    for (opcode, outcome) in [(2, Ok("first")), (3, Ok("second")), (4, Err(Refusal::Unhandled(4)))]
    {
        client.request(opcode, b"", Wait::Never).unwrap();
        server.poll();
        assert_eq!(client.receive(Wait::Never).unwrap().outcome, outcome.map(str::as_bytes));
    }
    Ok(())
}

fn other_threads_answer_in_any_order() -> Outcome {
    let server = Running::start(Options::new());
    let mut client = server.handle.client().unwrap();
    let [first, second] = [(); 2].map(|()| client.request(DEFER, b"", Wait::Forever).unwrap());
    let [to_first, to_second] = [(); 2].map(|()| server.until_deferred());
    server.handle.answer(to_second, Err(5));
    server.handle.answer(to_first, Ok(vec![1; LONG]));

    let reply = client.receive(Wait::Forever).unwrap();
    assert_eq!((reply.ticket, reply.outcome), (second, Err(Refusal::Failed(5))));
    let reply = client.receive(Wait::Forever).unwrap();
    assert!((reply.ticket, reply.outcome) == (first, Ok(&vec![1; LONG])));
    Ok(())
}

fn other_threads_answer_in_place() -> Outcome {
    let (mut server, events) = new_server(Options::new().max_message(2 * LONG as u32));
    let (mut client, handle) = (server.client().unwrap(), server.handle());
    let tickets = [(); 3].map(|()| client.request(DEFER, b"", Wait::Forever).unwrap());
    server.poll();
    let mut requests = deferred(&events);
    let mut answer = |len, byte| {
        let fill = move |room: &mut Room<'_>| room.write(0, &vec![byte; len]);
        handle.answer_in_place(requests.next().unwrap(), len, fill);
    };

    // Only a loan brings this much in one turn of the server.
    answer(LONG, 1);
    server.poll();
    let (ticket, reply) = client.receive_in_place(Wait::Never).unwrap();
    let (reply, mut bytes) = (reply.unwrap(), vec![0; LONG]);
    reply.read(0, &mut bytes);
    assert!((ticket, reply.len(), bytes) == (tickets[0], LONG, vec![1; LONG]));

    // These are longer than the room for loans, and than a message.
    answer(2 * LONG, 2);
    answer(2 * LONG + 1, 3);
    let serving = thread::spawn(move || server.run());
    assert!(client.receive(Wait::Forever).unwrap().outcome == Ok(&vec![2; 2 * LONG]));
    let outcome = client.receive(Wait::Forever).unwrap().outcome;
    assert!(matches!(outcome, Err(Refusal::ReplyTooLarge { .. })));
    handle.stop();
    serving.join().unwrap();
    Ok(())
}

fn filling_an_answer_cannot_wait_on_the_same_server() -> Outcome {
    let (mut server, events) = new_server(Options::new());
    let mut client = server.client().unwrap();
    client.request(DEFER, b"", Wait::Forever).unwrap();
    server.poll();
    let mut error = None;
    server.answer_in_place(deferred(&events).next().unwrap(), 8, |_| {
        error = client.call(ECHO, b"", Wait::Forever).err();
    });
    assert_eq!(error, Some(RingError::OwnServer));
    Ok(())
}

fn a_panic_in_filling_an_answer_fails_only_that_request() -> Outcome {
    let (mut server, events) = new_server(Options::new());
    let (mut client, handle) = (server.client().unwrap(), server.handle());
    let tickets = [(); 2].map(|()| client.request(DEFER, b"", Wait::Forever).unwrap());
    server.poll();
    let mut requests = deferred(&events);
    handle.answer_in_place(requests.next().unwrap(), LONG, |_| resume_unwind(Box::new(())));
    handle.answer_in_place(requests.next().unwrap(), 2, |room| room.write(0, b"ok"));
    assert!(catch_unwind(AssertUnwindSafe(|| server.poll())).is_err());
    server.poll();

    for _ in tickets {
        let reply = client.receive(Wait::Never).unwrap();
        let is_first = reply.ticket == tickets[0];
        assert_eq!(reply.outcome, if is_first { Err(Refusal::Unanswered) } else { Ok(&b"ok"[..]) });
    }
    Ok(())
}

fn deferred(events: &Receiver<Event>) -> impl Iterator<Item = Deferred> {
    events.try_iter().filter_map(|it| if let Event::Deferred(it) = it { Some(it) } else { None })
}

fn long_requests_in_flight_do_not_deadlock_with_their_replies() -> Outcome {
    let server = Running::start(Options::new());
    let mut client = server.handle.client().unwrap();
    let message = |number: u8| -> Vec<u8> { numbered(number.into()).repeat(LONG / 32) };
    let tickets = [1, 2, 3, 4].map(|number| client.request(ECHO, &message(number), Wait::Forever));
    for (ticket, number) in tickets.into_iter().zip(1..) {
        let reply = client.receive(Wait::Forever).unwrap();
        assert!((Ok(reply.ticket), reply.outcome) == (ticket, Ok(&message(number))));
    }
    Ok(())
}

fn loans_to_another_process_come_back_whole_as_their_room_is_reused() -> Outcome {
    let (_server, address) = rig::spawn_server("server");
    let mut client = Client::connect(&address).unwrap();
    let message = |number: u64| numbered(number * 37).repeat(2000);
    let send = |number| {
        let bytes = message(number);
        let fill = |room: &mut Room| room.write(0, &bytes);
        client.request_in_place(MIRROR, bytes.len(), fill, Wait::Forever).unwrap()
    };
    let tickets: Vec<_> = (0..50).map(send).collect();
    for (ticket, number) in tickets.into_iter().zip(0..) {
        let (answered, reply) = client.receive_in_place(Wait::Forever).unwrap();
        let mut bytes = vec![0; reply.unwrap().len()];
        reply.unwrap().read(0, &mut bytes);
        assert!((answered, bytes) == (ticket, message(number)));
    }
    Ok(())
}

/// The loop has no timeout, so any wake-up that the descriptor missed would hang it.
fn an_event_loop_is_woken_by_the_descriptor_alone() -> Outcome {
    let ((mut server, events), (listener, name)) = (new_server(Options::new()), rig::listener());
    server.listen(listener).unwrap();
    assert!(server.poll() > Some(Duration::ZERO));
    assert!(!is_readable(&server, Some(Timespec::default())));

    let (mut early, handle) = (server.client().unwrap(), server.handle());
    let caller = thread::spawn(move || {
        assert_served(&mut early);
        let mut client = Client::connect(&rig::address(&name)).unwrap();
        (0..2000).for_each(|_| assert_served(&mut client));
        assert_eq!(client.call(DEFER, b"", Wait::Forever).map(<[u8]>::len), Ok(LONG));
        handle.stop();
    });
    let mut may_sleep = true;
    while (!may_sleep || is_readable(&server, None))
        && let Some(timeout) = server.poll()
    {
        may_sleep = !timeout.is_zero();
        for event in events.try_iter() {
            if let Event::Deferred(request) = event {
                server.answer(request, Ok(&vec![0; LONG]));
            }
        }
    }
    caller.join().unwrap();
    Ok(())
}

fn a_server_stopped_before_it_runs_handles_what_was_posted() -> Outcome {
    let (mut server, events) = new_server(Options::new());
    for first in [0, 1000, 2000] {
        let mut client = server.client().unwrap();
        for note in (first..first + 1000).map(numbered) {
            client.post(NOTE, &note, Wait::Never).unwrap();
        }
    }
    server.handle().stop();
    server.run();

    let mut notes = notes(&events);
    notes.sort_by_key(|note| u64::from_le_bytes(*note.first_chunk().unwrap()));
    assert!(notes.into_iter().eq((0..3000).map(numbered)));
    assert_eq!(server.clients(), 0);
    Ok(())
}

fn a_stop_amid_senders_handles_exactly_the_sends_that_succeeded() -> Outcome {
    for round in 0..100 {
        let (mut server, events) = new_server(Options::new().ring_len(1024));
        let mut client = server.client().unwrap();
        let sender = thread::spawn(move || {
            let refused = (0..).find_map(|number| {
                client.post(NOTE, &numbered(number), Wait::Forever).err().map(|why| (number, why))
            });
            refused.unwrap()
        });
        let mut handled = Vec::new();
        while handled.len() < round {
            server.poll();
            handled.extend(notes(&events));
        }
        server.stop();
        handled.extend(notes(&events));

        let (sent, why) = sender.join().unwrap();
        assert_eq!(why, RingError::Closed);
        assert!(handled.into_iter().eq((0..sent).map(numbered)));
    }
    Ok(())
}

fn a_stop_lets_a_long_reply_finish_and_turns_newcomers_away() -> Outcome {
    // Many times the ring, yet read well within a stop's second of patience, even when emulated.
    let (mut server, _events) = new_server(Options::new().ring_len(1024));
    let mut client = server.client().unwrap();
    client.request(FLOOD, &[8], Wait::Never).unwrap();
    let reader = thread::spawn(move || {
        wait_until("the server stops", || {
            client.post(NOTE, b"", Wait::Never) == Err(RingError::Closed)
        });
        client.receive(Wait::Forever).map(|reply| reply.outcome.map(<[u8]>::len))
    });
    server.stop();
    assert_eq!(reader.join().unwrap(), Ok(Ok(8 << 10)));
    assert_eq!(server.client().unwrap_err().to_string(), "the ring server has stopped");
    assert_eq!(server.poll(), None);
    Ok(())
}
