//! A forked child gets errors from what it inherits, and its parent notices nothing.

use std::io::{Read, Write};
use std::{io, thread};

use jitport::Transport;
use jitport::ring::{
    AsyncClient, Client, Handled, InPlace, Options, Request, RingError, Room, Server, Wait,
};
use jitport_tests::cases;
use jitport_tests::harness::Outcome;

use crate::awaiting::{block_on, start};
use crate::host::{Fork, in_child};
use crate::rig::{
    self, DEFER, ECHO, Event, NOTE, Running, assert_served, new_server, notes, post_notes,
};

cases![
    a_child_cannot_use_a_client_or_a_handle_and_attaches_its_own,
    a_child_cannot_await_its_parents_calls_and_may_drop_them,
    a_child_cannot_use_a_server_and_may_drop_it,
    a_child_cannot_use_a_stream_that_another_thread_reads,
    the_child_of_a_handler_neither_answers_nor_serves_on,
    a_child_reads_the_loans_that_its_parent_has_since_given_back,
    a_child_that_is_forked_while_filling_keeps_the_room_and_sends_nothing,
    a_bare_fork_is_noticed_by_the_first_use_or_drop,
];

#[track_caller]
fn assert_inherited<T>(outcome: io::Result<T>) {
    assert_eq!(outcome.err().unwrap().to_string(), RingError::Inherited.to_string());
}

fn a_child_cannot_use_a_client_or_a_handle_and_attaches_its_own() -> Outcome {
    let server = Running::start(Options::new());
    let mut client = server.handle.client().unwrap();
    client.request(DEFER, b"", Wait::Never).unwrap();
    let mut inherited = Some((client, server.until_deferred()));
    let child = in_child(|| {
        let (mut client, request) = inherited.take().unwrap();
        assert_eq!(client.call(ECHO, b"child", Wait::Forever), Err(RingError::Inherited));
        assert_eq!(client.post(NOTE, b"child", Wait::Forever), Err(RingError::Inherited));
        assert_eq!(client.request(ECHO, b"child", Wait::Forever), Err(RingError::Inherited));
        assert_eq!(client.receive(Wait::Forever), Err(RingError::Inherited));
        assert_inherited(server.handle.client());
        server.handle.answer(request, Ok(b"child".into()));
        server.handle.stop();
        drop(client);
        assert_served(&mut Client::connect(&rig::address(&server.name)).unwrap());
    });
    assert!(child.success());

    let (mut client, request) = inherited.unwrap();
    assert_served(&mut client);
    server.handle.answer(request, Ok(b"parent".into()));
    assert_eq!(client.receive(Wait::Forever).unwrap().outcome, Ok(&b"parent"[..]));
    Ok(())
}

fn a_child_cannot_await_its_parents_calls_and_may_drop_them() -> Outcome {
    let server = Running::start(Options::new());
    let client = AsyncClient::new(server.handle.client().unwrap()).unwrap();
    let mut call = Some(start(client.call(DEFER, b"")));
    let request = server.until_deferred();
    let child = in_child(|| assert_eq!(block_on(call.take().unwrap()), Err(RingError::Inherited)));
    assert!(child.success());
    server.handle.answer(request, Ok(b"parent".into()));
    assert_eq!(block_on(call.unwrap()).unwrap(), b"parent");
    Ok(())
}

fn a_child_cannot_use_a_server_and_may_drop_it() -> Outcome {
    let ((mut server, events), (listener, name)) = (new_server(Options::new()), rig::listener());
    server.listen(listener).unwrap();
    let (mut client, handle) = (server.client().unwrap(), server.handle());
    let (sent, mut inherited) = (post_notes(&mut client), Some(server));
    for is_used in [false, true] {
        let child = in_child(|| {
            let mut server = inherited.take().unwrap();
            if is_used {
                assert_inherited(server.client());
                server.run();
                assert_eq!((server.poll(), server.failure()), (None, Some(RingError::Inherited)));
            }
            drop(server);
            assert!(events.try_iter().all(|event| matches!(event, Event::Attached)));
        });
        assert!(child.success());
    }

    // Only the epoll set can tell it of the newcomer, and of the stop.
    let serving = thread::spawn(move || inherited.unwrap().run());
    assert_served(&mut client);
    assert_served(&mut Client::connect(&rig::address(&name)).unwrap());
    handle.stop();
    serving.join().unwrap();
    assert_eq!(notes(&events), sent);
    Ok(())
}

fn a_child_cannot_use_a_stream_that_another_thread_reads() -> Outcome {
    let (near, far) = rig::stream_pair();
    let mut inherited = Some(far);
    thread::scope(|scope| {
        let reader = scope.spawn(|| (0..20).map(|_| near.read(&mut [0]).unwrap()).sum::<usize>());
        for _ in 0..20 {
            let child = in_child(|| {
                assert_inherited(near.read(&mut [0]));
                near.interrupt();
                assert_inherited(inherited.take().unwrap().write_all(b"child"));
            });
            assert!(child.success());
            inherited.as_ref().unwrap().write_all(b"p").unwrap();
        }
        assert_eq!(reader.join().unwrap(), 20);
    });
    Ok(())
}

fn the_child_of_a_handler_neither_answers_nor_serves_on() -> Outcome {
    let ((mut server, events), (listener, _)) = (new_server(Options::new()), rig::listener());
    server.listen(listener).unwrap();
    let handle = server.handle();
    let handler = move |request: &mut Request| {
        let fork = Fork::now();
        if fork.is_child() {
            request.reply(b"the child's reply");
        } else {
            assert!(fork.join(0).success());
            request.reply(b"parent");
            handle.stop();
        }
        Handled::Yes
    };
    server.register(handler).unwrap();
    let mut client = server.client().unwrap();
    client.request(99, b"", Wait::Never).unwrap();
    let sent = post_notes(&mut client);

    server.run();
    if server.failure() == Some(RingError::Inherited) {
        drop((server, client));
        std::process::exit(notes(&events).len() as i32);
    }
    assert_eq!(client.receive(Wait::Never).unwrap().outcome, Ok(&b"parent"[..]));
    assert_eq!(notes(&events), sent);
    Ok(())
}

fn holds(message: InPlace<'_>, byte: u8) -> bool {
    let mut bytes = [0; 5000];
    message.read(0, &mut bytes);
    bytes == [byte; 5000]
}

fn a_child_reads_the_loans_that_its_parent_has_since_given_back() -> Outcome {
    let (overwritten, mut tell) = io::pipe().unwrap();
    let fork_to_check = |is_right: &dyn Fn() -> bool| {
        let fork = Fork::now();
        if fork.is_child() {
            (&overwritten).read_exact(&mut [0]).unwrap();
            fork.join((!is_right()).into());
            unreachable!("the child has ended");
        }
        fork
    };
    let mut children = Vec::new();
    let mut server = Server::new(Options::new()).unwrap();
    let handler = |request: &mut Request| {
        let byte = request.opcode() as u8;
        children.push(fork_to_check(&|| {
            holds(request.in_place(), byte) && request.bytes() == [byte; 5000]
        }));
        request.reply_in_place(5000, |room| room.write(0, &[!byte; 5000]));
        Handled::Yes
    };
    server.register(handler).unwrap();
    let mut client = server.client().unwrap();
    let mut clients_children = Vec::new();
    for byte in 1..=3 {
        let fill = |room: &mut Room| room.write(0, &[byte; 5000]);
        client.request_in_place(byte.into(), 5000, fill, Wait::Never).unwrap();
        server.poll();
        let reply = client.receive_in_place(Wait::Never).unwrap().1.unwrap();
        clients_children.push(fork_to_check(&|| holds(reply, !byte)));
    }
    drop(server);
    tell.write_all(&[0; 6]).unwrap();
    children.append(&mut clients_children);
    let are_right: Vec<_> = children.into_iter().map(|child| child.join(0).success()).collect();
    assert_eq!(are_right, [true; 6]);
    Ok(())
}

#[allow(unsafe_code, reason = "reads the room, as a C program can")]
fn a_child_that_is_forked_while_filling_keeps_the_room_and_sends_nothing() -> Outcome {
    let (mut server, events) = new_server(Options::new());
    let mut client = server.client().unwrap();
    // After this the client knows that the ring has room, and does not look again.
    client.post(ECHO, b"", Wait::Never).unwrap();
    for (fork, len) in [Fork::now, Fork::bare].into_iter().flat_map(|it| [(it, 8), (it, 5000)]) {
        let mut forked = None;
        let fill = |room: &mut Room| {
            room.write(0, &[7].repeat(len));
            let fork = fork();
            if fork.is_child() {
                // SAFETY: the server is this thread's, and the fork is over.
                forked = Some((fork, unsafe { room.as_mut_bytes() } == [7].repeat(len)));
            } else {
                assert!(fork.join(0).success(), "{len}");
                server.poll();
                assert!(notes(&events).is_empty());
            }
        };
        let sent = client.post_in_place(NOTE, len, fill, Wait::Never);
        if let Some((fork, has_room)) = forked {
            fork.join((!has_room || sent != Err(RingError::Inherited)).into());
        }
        server.poll();
        assert_eq!((sent, notes(&events)), (Ok(()), vec![[7].repeat(len)]));
    }
    Ok(())
}

/// No fork handler has replaced the child's ports, so only each handle's own check protects them.
fn a_bare_fork_is_noticed_by_the_first_use_or_drop() -> Outcome {
    let ((mut server, events), (near, far)) = (new_server(Options::new()), rig::stream_pair());
    let mut client = server.client().unwrap();
    let sent = post_notes(&mut client);
    for first_act in 0..5 {
        let fork = Fork::bare();
        if fork.is_child() {
            let inherited = Err(RingError::Inherited);
            let mut is_right = true;
            match first_act {
                0 => is_right = client.post(NOTE, b"child", Wait::Never) == inherited,
                1 => is_right = near.write_all(b"child").is_err(),
                2 => drop(client),
                3 => drop(near),
                _ => drop(server),
            }
            fork.join((!is_right || !notes(&events).is_empty()).into());
            unreachable!("the child has ended");
        }
        assert!(fork.join(0).success(), "act {first_act}");
    }

    client.request(ECHO, b"parent", Wait::Never).unwrap();
    while server.poll().unwrap().is_zero() {}
    assert_eq!(client.receive(Wait::Never).unwrap().outcome, Ok(&b"parent"[..]));
    assert_eq!(notes(&events), sent);
    let mut byte = [0];
    near.write_all(b"p").unwrap();
    assert_eq!((far.read(&mut byte).unwrap(), &byte), (1, b"p"));
    far.write_all(b"q").unwrap();
    assert_eq!((near.read(&mut byte).unwrap(), &byte), (1, b"q"));
    Ok(())
}
