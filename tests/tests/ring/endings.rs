//! What has been accepted is handled or failed, whatever is dropped and whoever panics.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::thread;

use jitport::ring::{Handled, Options, Refusal, Request, RingError, Server, Wait};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tests;
use rustix::event::{PollFd, PollFlags, poll};

use crate::rig::{DEFER, ECHO, Event, Running, assert_served, new_server, notes, post_notes};

const UNANSWERED: RingError = RingError::Refused(Refusal::Unanswered);

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        a_dropped_server_handles_what_was_posted,
        a_handler_that_panics_during_the_drop_costs_no_other_message,
        a_panic_that_is_caught_fails_one_call,
        a_deferred_that_another_thread_drops_fails_the_call,
        a_dropped_deferred_wakes_an_event_loop,
        answers_that_wait_in_a_handle_are_sent_by_a_stop,
        a_handler_makes_a_client_and_cannot_wait_on_it,
    ]
}

fn a_dropped_server_handles_what_was_posted() -> Outcome {
    for through_handle in [false, true] {
        let (mut server, events) = new_server(Options::new());
        let client = if through_handle { server.handle().client() } else { server.client() };
        let mut client = client.unwrap();
        let sent = post_notes(&mut client);
        client.request(ECHO, b"last", Wait::Never).unwrap();
        drop(server);
        assert_eq!(notes(&events), sent);
        assert_eq!(client.receive(Wait::Never).unwrap().outcome, Ok(&b"last"[..]));
    }
    Ok(())
}

fn a_handler_that_panics_during_the_drop_costs_no_other_message() -> Outcome {
    for is_unwinding in [false, true] {
        let (mut server, mut seen) = (Server::new(Options::new()).unwrap(), 0);
        let handler = |_: &mut Request| {
            seen += 1;
            assert!(seen % 40 != 1, "as intended");
            Handled::Yes
        };
        server.register(handler).unwrap();
        post_notes(&mut server.client().unwrap());
        let end = move || if is_unwinding { server.run() } else { drop(server) };
        assert!(catch_unwind(AssertUnwindSafe(end)).is_err());
        assert_eq!(seen, 100);
    }
    Ok(())
}

fn a_panic_that_is_caught_fails_one_call() -> Outcome {
    let (mut server, _) = new_server(Options::new());
    server.register(|_: &mut Request| -> Handled { panic!("as intended") }).unwrap();
    let (mut client, handle) = (server.client().unwrap(), server.handle());
    let serving = thread::spawn(move || {
        catch_unwind(AssertUnwindSafe(|| server.run())).unwrap_err();
        server.run();
    });
    assert_eq!(client.call(99, b"", Wait::Forever), Err(UNANSWERED));
    assert_served(&mut client);
    handle.stop();
    serving.join().unwrap();
    Ok(())
}

fn a_deferred_that_another_thread_drops_fails_the_call() -> Outcome {
    let server = Running::start(Options::new());
    let mut client = server.handle.client().unwrap();
    let caller = thread::spawn(move || {
        for _ in 0..100 {
            assert_eq!(client.call(DEFER, b"", Wait::Forever), Err(UNANSWERED));
        }
        assert_served(&mut client);
    });
    (0..100).for_each(|_| drop(server.until_deferred()));
    caller.join().unwrap();
    Ok(())
}

fn a_dropped_deferred_wakes_an_event_loop() -> Outcome {
    let (mut server, events) = new_server(Options::new());
    let mut client = server.client().unwrap();
    client.request(DEFER, b"", Wait::Never).unwrap();
    (0..2).for_each(|_| _ = server.poll());
    let is_readable = |server: &Server<'_>| {
        poll(&mut [PollFd::new(server, PollFlags::IN)], Some(&Default::default())) == Ok(1)
    };
    assert!(!is_readable(&server));
    events.try_iter().for_each(drop);
    assert!(is_readable(&server));
    server.poll();
    assert_eq!(client.receive(Wait::Never).unwrap().outcome, Err(Refusal::Unanswered));
    Ok(())
}

fn answers_that_wait_in_a_handle_are_sent_by_a_stop() -> Outcome {
    let endings: [fn(Server<'_>); 3] =
        [|server| drop(server), |mut server| server.stop(), |mut server| server.run()];
    for end in endings {
        let (mut server, events) = new_server(Options::new());
        let (mut client, handle, own) =
            (server.client().unwrap(), server.handle(), server.handle());
        let handler = move |request: &mut Request| {
            own.answer(request.defer().unwrap(), Ok(b"during".into()));
            Handled::Yes
        };
        server.register(handler).unwrap();
        client.request(DEFER, b"", Wait::Never).unwrap();
        server.poll();
        client.request(99, b"", Wait::Never).unwrap();
        handle.stop();
        let Some(Event::Deferred(request)) = events.try_iter().last() else { panic!("no request") };
        handle.answer(request, Ok(b"before".into()));

        end(server);
        for answer in [b"before", b"during"] {
            assert_eq!(client.receive(Wait::Never).unwrap().outcome, Ok(&answer[..]));
        }
    }
    Ok(())
}

fn a_handler_makes_a_client_and_cannot_wait_on_it() -> Outcome {
    let ((mut server, _), (made, clients)) = (new_server(Options::new()), mpsc::channel());
    let (handle, own) = (server.handle(), server.handle());
    let handler = move |_: &mut Request| {
        let mut client = own.client().unwrap();
        assert_eq!(client.call(ECHO, b"early", Wait::Forever), Err(RingError::OwnServer));
        made.send(client).unwrap();
        Handled::Yes
    };
    server.register(handler).unwrap();
    let serving = thread::spawn(move || server.run());
    handle.client().unwrap().call(99, b"", Wait::Forever).unwrap();
    assert_served(&mut clients.recv().unwrap());
    handle.stop();
    serving.join().unwrap();
    Ok(())
}
