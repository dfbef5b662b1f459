//! Who can become a client, and how.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::{process, thread};

use jitport::ring::{Client, Options, RingError, Server, Wait};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::{Process, wait_until};
use jitport_tests::tests;
use jitport_tests::tools::Missing;
use rustix::process::{Resource, Rlimit, Uid, geteuid, setrlimit};
use rustix::thread::set_thread_uid;

use crate::rig::{self, ECHO, NOTE, Running, address, assert_served, numbered};

const NOBODY: u32 = 65534;

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        threads_call_at_once,
        a_child_attaches_over_an_inherited_socket,
        an_unrelated_process_attaches_by_name,
        another_user_is_turned_away_unless_admitted,
        a_client_does_not_trust_another_users_server,
        the_rule_of_admission_sees_who_connects,
        the_limit_of_clients_holds_and_a_place_can_be_taken_again,
        a_server_without_descriptors_serves_on_and_recovers,
        a_bad_ring_length_is_refused_at_once,
        a_dropped_server_and_a_socket_that_does_not_listen_are_named,
    ]
}

/// Attaches over its input, or as `NAME [UID]`, and leaves a note. Prints why it could not.
pub(crate) fn caller(detail: &str) {
    let mut words = detail.split_whitespace();
    let name = words.next();
    if let Some(uid) = words.next() {
        set_thread_uid(Uid::from_raw(uid.parse().unwrap())).unwrap();
    }
    match name.map_or_else(|| Client::over(rig::input()), |name| Client::connect(&address(name))) {
        Ok(mut client) => client.post(NOTE, b"was here", Wait::Forever).unwrap(),
        Err(error) => print!("{:?}: {error}", error.kind()),
    }
}

pub(crate) fn cramped_server() {
    setrlimit(Resource::Nofile, Rlimit { current: Some(16), maximum: Some(16) }).unwrap();
    rig::serve_input();
}

fn stranger(detail: &str) -> Process {
    rig::spawn(&format!("caller {detail}"), File::open("/dev/null").unwrap())
}

fn assert_visited(server: &Running, caller: Process) {
    caller.finish().assert_status(0).assert_stdout("");
    assert_eq!(server.until_detached(), (vec![b"was here".into()], RingError::Closed));
}

fn need_root() -> Outcome {
    geteuid().is_root().then_some(()).ok_or_else(|| Missing::from_host("only root can change user"))
}

fn threads_call_at_once() -> Outcome {
    let server = Running::start(Options::new());
    thread::scope(|scope| {
        for first in (0..8).map(|thread| thread << 32) {
            let mut client = server.handle.client().unwrap();
            scope.spawn(move || {
                for message in (first..first + 500).map(numbered) {
                    assert_eq!(client.call(ECHO, &message, Wait::Forever), Ok(&message[..]));
                }
            });
        }
    });
    Ok(())
}

fn a_child_attaches_over_an_inherited_socket() -> Outcome {
    let server = Running::start(Options::new());
    assert_visited(&server, server.spawn_client("caller"));
    Ok(())
}

fn an_unrelated_process_attaches_by_name() -> Outcome {
    let server = Running::start(Options::new());
    assert_visited(&server, stranger(&server.name));
    Ok(())
}

fn another_user_is_turned_away_unless_admitted() -> Outcome {
    need_root()?;
    let server = Running::start(Options::new());
    stranger(&format!("{} {NOBODY}", server.name))
        .finish()
        .assert_stdout("PermissionDenied: the ring server does not admit this process");

    let server = Running::start(Options::new().admit(|peer| peer.uid == NOBODY));
    assert_visited(&server, stranger(&format!("{} {NOBODY}", server.name)));
    Ok(())
}

fn a_client_does_not_trust_another_users_server() -> Outcome {
    need_root()?;
    // On Linux a user belongs to a thread.
    let as_nobody = thread::spawn(|| {
        set_thread_uid(Uid::from_raw(NOBODY)).unwrap();
        rig::listener()
    });
    let (_listener, name) = as_nobody.join().unwrap();
    let error = Client::connect(&address(&name)).unwrap_err();
    assert_eq!(error.to_string(), "the ring server belongs to another user (uid 65534)");
    Ok(())
}

fn the_rule_of_admission_sees_who_connects() -> Outcome {
    let server = Running::start(Options::new().admit(|peer| peer.pid != process::id()));
    let error = Client::connect(&address(&server.name)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PermissionDenied);
    assert_visited(&server, stranger(&server.name));
    Ok(())
}

fn the_limit_of_clients_holds_and_a_place_can_be_taken_again() -> Outcome {
    let server = Running::start(Options::new().max_clients(1));
    let first = server.handle.client().unwrap();
    let error = server.handle.client().unwrap_err();
    assert_eq!(error.to_string(), "the ring server is at its limit of clients");
    drop(first);
    server.until_detached();
    assert_served(&mut server.handle.client().unwrap());
    Ok(())
}

fn a_dropped_server_and_a_socket_that_does_not_listen_are_named() -> Outcome {
    let mut server = Server::new(Options::new()).unwrap();
    let socket = std::os::fd::OwnedFd::from(UnixStream::pair().unwrap().0);
    assert_eq!(
        server.listen(socket.into()).unwrap_err().to_string(),
        "the socket is not listening"
    );
    let handle = server.handle();
    drop(server);
    assert_eq!(handle.client().unwrap_err().to_string(), "the ring server has stopped");
    Ok(())
}

fn a_server_without_descriptors_serves_on_and_recovers() -> Outcome {
    let (server, address) = rig::spawn_server("cramped-server");
    let mut clients = Vec::new();
    let error = loop {
        match Client::connect(&address) {
            Ok(client) => clients.push(client),
            Err(error) => break error,
        }
    };
    assert_eq!(error.to_string(), "the ring server is out of memory or descriptors");
    clients.iter_mut().for_each(assert_served);

    // With no descriptor at all, it cannot even accept the connection.
    let pid = rustix::process::Pid::from_raw(server.id().cast_signed());
    let limit_to = |files| {
        let limit = Rlimit { current: Some(files), maximum: Some(16) };
        rustix::process::prlimit(pid, Resource::Nofile, limit).unwrap();
    };
    limit_to(3);
    let waiting = UnixStream::connect_addr(&address).unwrap();
    wait_until("the listener is left alone", || watched_sockets(&server) == clients.len());
    clients.drain(..).for_each(|mut client| assert_served(&mut client));
    wait_until("the clients are gone", || watched_sockets(&server) <= 1);
    limit_to(16);
    assert_served(&mut Client::over(waiting).unwrap());
    Ok(())
}

/// How many sockets are in the epoll set of `process`, besides that of its handles.
fn watched_sockets(process: &Process) -> usize {
    let files = fs::read_dir(format!("/proc/{}/fdinfo", process.id())).unwrap();
    let text: String = files.flat_map(|file| fs::read_to_string(file.unwrap().path())).collect();
    text.lines()
        .filter_map(|line| line.strip_prefix("tfd:")?.split_whitespace().next())
        .flat_map(|number| fs::read_link(format!("/proc/{}/fd/{number}", process.id())))
        .filter(|file| file.to_string_lossy().starts_with("socket:"))
        .count()
        - 1
}

fn a_bad_ring_length_is_refused_at_once() -> Outcome {
    let error = Server::new(Options::new().ring_len(5000)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains("a power of two"));
    Ok(())
}
