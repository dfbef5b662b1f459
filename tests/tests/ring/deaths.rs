//! Peers that are killed at each step of the protocol, and peers that are only stopped.

use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;
use std::{fs, ptr, slice, thread};

use jitport::ring::{Client, Options, RingError, Wait};
use jitport_tests::harness::{self, Outcome, Trial};
use jitport_tests::process::{PATIENCE, Process, wait_until};
use jitport_tests::tests;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use rustix::process::{DumpableBehavior, Signal, set_dumpable_behavior};

use crate::rig::{
    self, BRIEF, DEFER, DIE, ECHO, Event, FLOOD, LONG, NOTE, Running, assert_served, await_state,
    numbered, signal,
};

/// Where a client dies, and how many notes it has sent by then.
const CLIENT_STEPS: [(&str, usize); 7] = [
    ("before_taking_the_offer", 0),
    ("attached", 0),
    ("after_a_send", 1),
    ("with_a_reply_unread", 1),
    ("half_way_through_a_message", 1),
    ("half_way_through_a_reply", 2),
    ("asleep_in_a_call", 0),
];

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        a_client_killed_at_any_moment_leaves_whole_messages_in_order,
        a_hundred_dead_clients_leave_nothing_behind,
        a_server_killed_before_its_offer_fails_the_attach,
        a_server_killed_in_a_handler_fails_the_call,
        a_server_killed_half_way_through_a_reply_fails_the_call,
        a_server_killed_asleep_fails_each_kind_of_operation,
        a_server_killed_while_the_ring_is_full_fails_the_send,
        a_dead_clients_child_does_not_hide_its_death,
        a_dead_servers_child_does_not_hide_its_death,
        a_stopped_client_is_not_taken_for_dead,
        a_stopped_server_is_not_taken_for_dead,
    ];
    tests.extend(CLIENT_STEPS.map(|(step, notes)| {
        harness::test(format!("deaths::a_client_killed_{step}"), move || client_dies(step, notes))
    }));
    tests
}

pub(crate) fn doomed_client(step: &str) {
    let socket: UnixStream = rig::input();
    if step == "before_taking_the_offer" {
        poll(&mut [PollFd::new(&socket, PollFlags::IN)], None).unwrap();
        rig::die();
    }
    let mut client = Client::over(socket).unwrap();
    let mut numbers = 0..;
    let mut note = |client: &mut Client| {
        client.post(NOTE, &numbered(numbers.next().unwrap()), Wait::Forever).unwrap();
    };
    if !matches!(step, "attached" | "asleep_in_a_call" | "once_answered") {
        note(&mut client);
    }
    match step {
        "attached" | "after_a_send" => {}
        "with_a_reply_unread" => _ = client.request(ECHO, b"", Wait::Forever).unwrap(),
        "half_way_through_a_message" => {
            // The second half of this message cannot be read, so copying it is fatal.
            client.post(NOTE, half_unreadable(), Wait::Forever).unwrap();
        }
        "half_way_through_a_reply" => {
            client.request(FLOOD, b"", Wait::Forever).unwrap();
            note(&mut client);
        }
        "asleep_in_a_call" | "once_answered" => {
            let answer = client.call(DEFER, b"", Wait::Forever).unwrap().to_vec();
            client.post(NOTE, &answer, Wait::Forever).unwrap();
        }
        "at_any_moment" => loop {
            note(&mut client);
        },
        _ => panic!("there is no step {step:?}"),
    }
    rig::die();
}

/// Bytes that run past the end of their file, in the middle of one of the ring's records.
#[allow(unsafe_code, reason = "maps a file")]
fn half_unreadable() -> &'static [u8] {
    set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
    let file = memfd_create("short", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, LONG as u64 / 2 + 4096).unwrap();
    // SAFETY: the mapping is new and is never unmapped. Reading past the file ends the process.
    unsafe {
        let start = mmap(ptr::null_mut(), LONG, ProtFlags::READ, MapFlags::SHARED, file, 0);
        slice::from_raw_parts(start.unwrap().cast(), LONG)
    }
}

fn client_dies(step: &str, notes: usize) -> Outcome {
    let server = Running::start(Options::new().max_clients(2));
    let mut bystander = server.handle.client().unwrap();
    let client = server.spawn_client(&format!("doomed-client {step}"));
    if step == "asleep_in_a_call" {
        let _request = server.until_deferred();
        await_state(&client, 'S');
        signal(&client, Signal::KILL);
    }
    assert!(client.finish().status.signal().is_some());

    let sent = (0..notes as u64).map(numbered);
    assert_eq!(server.until_detached(), (sent.collect(), RingError::PeerGone));
    assert_served(&mut bystander);
    assert_served(&mut server.handle.client().unwrap());
    Ok(())
}

fn a_client_killed_at_any_moment_leaves_whole_messages_in_order() -> Outcome {
    let server = Running::start(Options::new().ring_len(4096));
    for round in 0..30 {
        let client = server.spawn_client("doomed-client at_any_moment");
        assert!(matches!(server.next_event(), Event::Attached));
        assert!(matches!(server.next_event(), Event::Noted(note) if note == numbered(0)));
        thread::sleep(Duration::from_micros(round * 70));
        drop(client);

        let (notes, why) = server.until_detached();
        assert_eq!(why, RingError::PeerGone);
        assert!(notes.iter().zip(1..).all(|(note, number)| *note == numbered(number)));
    }
    Ok(())
}

fn a_hundred_dead_clients_leave_nothing_behind() -> Outcome {
    let (server, address) = rig::spawn_server("server");
    let mut bystander = Client::connect(&address).unwrap();
    assert_served(&mut bystander);
    let holdings = || {
        let files = fs::read_dir(format!("/proc/{}/fd", server.id())).unwrap().count();
        let maps = fs::read_to_string(format!("/proc/{}/maps", server.id())).unwrap();
        assert!(!maps.contains("/dev/shm"), "{maps}");
        (files, maps.matches("/memfd:jitport-ring (deleted)").count())
    };
    // By then it has learned which process the bystander is.
    await_state(&server, 'S');
    let before = holdings();
    assert_eq!(before.1, 1);

    let quick_steps =
        ["before_taking_the_offer", "attached", "after_a_send", "with_a_reply_unread"];
    for step in quick_steps.iter().cycle().take(100) {
        let socket = UnixStream::connect_addr(&address).unwrap();
        rig::spawn(&format!("doomed-client {step}"), socket)
            .finish()
            .assert_killed_by(Signal::KILL);
    }
    wait_until("the server holds what it held before", || holdings() == before);
    assert_served(&mut bystander);
    Ok(())
}

fn server_and_client() -> (Process, Client) {
    let (server, address) = rig::spawn_server("server");
    let mut client = Client::connect(&address).unwrap();
    assert_served(&mut client);
    (server, client)
}

fn freeze(process: &Process) {
    signal(process, Signal::STOP);
    await_state(process, 'T');
}

fn a_server_killed_before_its_offer_fails_the_attach() -> Outcome {
    let (server, address) = rig::spawn_server("server");
    freeze(&server);
    let socket = UnixStream::connect_addr(&address).unwrap();
    drop(server);
    assert_eq!(Client::over(socket).unwrap_err().kind(), ErrorKind::ConnectionReset);
    Ok(())
}

fn a_server_killed_in_a_handler_fails_the_call() -> Outcome {
    let (_server, mut client) = server_and_client();
    client.request(ECHO, b"answered", Wait::Forever).unwrap();
    assert_eq!(client.call(DIE, b"", Wait::Forever), Err(RingError::PeerGone));
    assert_eq!(client.receive(Wait::Forever).unwrap().outcome, Ok(&b"answered"[..]));
    Ok(())
}

fn a_server_killed_half_way_through_a_reply_fails_the_call() -> Outcome {
    let (server, mut client) = server_and_client();
    freeze(&server);
    client.request(FLOOD, b"", Wait::Forever).unwrap();
    signal(&server, Signal::CONT);
    await_state(&server, 'S');
    drop(server);
    assert_eq!(client.receive(Wait::Forever), Err(RingError::PeerGone));
    Ok(())
}

fn a_server_killed_asleep_fails_each_kind_of_operation() -> Outcome {
    let operations: [fn(&mut Client) -> Option<RingError>; 3] = [
        |client| client.call(ECHO, b"", Wait::Forever).err(),
        |client| client.post(ECHO, b"", Wait::Never).err(),
        |client| client.receive(Wait::Never).err(),
    ];
    for operation in operations {
        let (server, mut client) = server_and_client();
        client.request(DEFER, b"", Wait::Forever).unwrap();
        await_state(&server, 'S');
        drop(server);
        wait_until("the death is reported", || operation(&mut client) == Some(RingError::PeerGone));
    }
    Ok(())
}

fn a_server_killed_while_the_ring_is_full_fails_the_send() -> Outcome {
    let (server, mut client) = server_and_client();
    freeze(&server);
    assert_eq!(client.post(NOTE, &vec![0; LONG], BRIEF), Err(RingError::TimedOut));
    let sender = thread::spawn(move || client.post(NOTE, b"", Wait::Forever));
    drop(server);
    assert_eq!(sender.join().unwrap(), Err(RingError::PeerGone));
    Ok(())
}

/// The test holds a copy of the client's socket, as a forked child would.
fn a_dead_clients_child_does_not_hide_its_death() -> Outcome {
    for is_reaped_before_it_is_known in [false, true] {
        let (mut server, events) = rig::new_server(Options::new());
        let (near, far) = UnixStream::pair().unwrap();
        server.attach(near).unwrap();
        let client = rig::spawn("doomed-client asleep_in_a_call", far.try_clone().unwrap());
        if is_reaped_before_it_is_known {
            wait_until("the client has rung", || {
                poll(&mut [PollFd::new(&server, PollFlags::IN)], Some(&Default::default())) == Ok(1)
            });
        } else {
            wait_until("the client has called", || {
                server.poll();
                events.try_iter().any(|event| matches!(event, Event::Deferred(_)))
            });
            server.poll();
        }
        drop(client);
        wait_until("the port is free", || server.poll().is_some() && server.clients() == 0);
        assert!(matches!(events.try_iter().last(), Some(Event::Detached(RingError::PeerGone))));
    }
    Ok(())
}

/// The test holds a copy of the server's socket, as a forked child would.
fn a_dead_servers_child_does_not_hide_its_death() -> Outcome {
    let (near, far) = UnixStream::pair().unwrap();
    let _server = rig::spawn("server-of-one", far.try_clone().unwrap());
    let mut client = Client::over(near).unwrap();
    assert_eq!(client.call(DIE, b"", Wait::For(PATIENCE)), Err(RingError::PeerGone));
    Ok(())
}

pub(crate) fn server_of_one() {
    let (mut server, _) = rig::new_server(Options::new());
    server.attach(rig::input()).unwrap();
    server.run();
}

/// Longer than it takes to report a death.
const A_WHILE: Duration = Duration::from_millis(1200);

fn a_stopped_client_is_not_taken_for_dead() -> Outcome {
    let server = Running::start(Options::new());
    let client = server.spawn_client("doomed-client once_answered");
    let request = server.until_deferred();
    freeze(&client);
    thread::sleep(A_WHILE);
    server.handle.answer(request, Ok(numbered(7)));
    signal(&client, Signal::CONT);
    assert_eq!(server.until_detached(), (vec![numbered(7)], RingError::PeerGone));
    Ok(())
}

fn a_stopped_server_is_not_taken_for_dead() -> Outcome {
    let (server, mut client) = server_and_client();
    freeze(&server);
    client.request(ECHO, b"patient", Wait::Forever).unwrap();
    assert_eq!(client.receive(Wait::For(A_WHILE)), Err(RingError::TimedOut));
    signal(&server, Signal::CONT);
    assert_eq!(client.receive(Wait::Forever).unwrap().outcome, Ok(&b"patient"[..]));
    Ok(())
}
