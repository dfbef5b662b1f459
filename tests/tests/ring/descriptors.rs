//! A program that closes the rings' descriptors, or its standard streams.

#![allow(unsafe_code, reason = "closes descriptors")]

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, IntoRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::{fs, thread};

use jitport::Transport;
use jitport::ring::{Client, Handled, Options, Request, RingError, Wait};
use jitport_tests::cases;
use jitport_tests::habits::{OwnFiles, without_standard_streams};
use jitport_tests::harness::Outcome;
use jitport_tests::process::wait_until;

use crate::rig::{self, ECHO, Event, Running, assert_served, new_server, notes, post_notes};

cases![
    a_sleeping_server_ends_with_the_cause_and_spares_the_programs_files,
    a_handler_may_close_everything,
    the_programs_sockets_are_not_read_written_or_shut_down,
    a_server_notices_the_loss_of_any_one_descriptor,
    a_handshake_that_waits_ends_with_the_cause,
    nothing_takes_the_number_of_a_standard_stream,
];

const LOST: RingError = RingError::LostDescriptor;

#[track_caller]
fn assert_lost<T>(outcome: io::Result<T>) {
    assert_eq!(outcome.err().unwrap().to_string(), LOST.to_string());
}

fn close_all() -> OwnFiles {
    // SAFETY: these tests own no descriptor then.
    unsafe { OwnFiles::after_closing_all() }
}

fn open_numbers() -> Vec<RawFd> {
    let entries: Vec<_> = fs::read_dir("/proc/self/fd").unwrap().flatten().collect();
    let paths: Vec<_> = entries.into_iter().map(|entry| entry.path()).collect();
    let open = paths.iter().filter(|path| path.is_symlink());
    open.map(|path| path.file_name().unwrap().to_str().unwrap().parse().unwrap()).collect()
}

/// Waits until the only other thread sleeps.
fn await_sleeper() {
    wait_until("the other thread sleeps", || {
        let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
        tasks
            .flat_map(|task| fs::read_to_string(task.path().join("stat")))
            .any(|it| it.contains(") S "))
    });
}

fn a_sleeping_server_ends_with_the_cause_and_spares_the_programs_files() -> Outcome {
    let (mut server, events) = new_server(Options::new());
    server.listen(rig::listener().0).unwrap();
    let (mut client, handle) = (server.client().unwrap(), server.handle());
    let serving = thread::spawn(move || {
        server.run();
        server.failure()
    });
    assert_served(&mut client);
    await_sleeper();
    let files = close_all();

    assert_eq!(serving.join().unwrap(), Some(LOST));
    assert!(matches!(events.try_iter().last(), Some(Event::Detached(LOST))));
    assert_eq!(client.call(ECHO, b"", Wait::Forever), Err(LOST));
    assert_lost(handle.client());
    handle.stop();
    drop((client, handle));
    files.assert_intact();
    Ok(())
}

fn a_handler_may_close_everything() -> Outcome {
    let mut files = None;
    let (mut server, events) = new_server(Options::new());
    let handler = |_: &mut Request| {
        files = Some(close_all());
        Handled::Yes
    };
    server.register(handler).unwrap();
    let mut client = server.client().unwrap();
    client.post(99, b"", Wait::Never).unwrap();
    let sent = post_notes(&mut client);

    server.run();
    assert_eq!((server.failure(), notes(&events)), (Some(LOST), sent));
    drop((server, client));
    files.unwrap().assert_intact();
    Ok(())
}

fn the_programs_sockets_are_not_read_written_or_shut_down() -> Outcome {
    let (_server, address) = rig::spawn_server("server");
    let before = open_numbers();
    let (mut client, (near, far)) = (Client::connect(&address).unwrap(), rig::stream_pair());
    let (mut server, _) = new_server(Options::new());
    server.attach(UnixStream::connect_addr(&address).unwrap()).unwrap();
    let (own, mut other) = UnixStream::pair().unwrap();
    other.write_all(b"unread").unwrap();
    let ours = [own.as_raw_fd(), other.as_raw_fd()];
    let taken: Vec<_> = open_numbers()
        .into_iter()
        .filter(|it| !before.contains(it) && !ours.contains(it))
        .collect();
    // SAFETY: the numbers are jitport's, which is to bear this.
    taken.iter().for_each(|&number| assert_eq!(unsafe { libc::dup2(ours[0], number) }, number));

    wait_until("the loss is reported", || client.post(ECHO, b"", Wait::Forever) == Err(LOST));
    assert_lost(near.read(&mut [0]));
    assert_lost(far.write_all(&vec![0; rig::LONG]));
    near.interrupt();
    server.handle().stop();
    assert_eq!((server.poll(), server.failure()), (None, Some(LOST)));
    drop((client, near, far, server));

    let open = open_numbers();
    assert!(taken.iter().all(|number| open.contains(number)));
    other.write_all(b" still").unwrap();
    let mut bytes = [0; 32];
    assert_eq!((&own).read(&mut bytes).unwrap(), b"unread still".len());
    other.set_nonblocking(true).unwrap();
    assert_eq!(other.read(&mut bytes).unwrap_err().kind(), io::ErrorKind::WouldBlock);
    Ok(())
}

fn a_server_notices_the_loss_of_any_one_descriptor() -> Outcome {
    // The epoll set, the two ends of the handles' socket, and the listener.
    for index in 0..4 {
        let before = open_numbers();
        let (mut server, _) = new_server(Options::new());
        server.listen(rig::listener().0).unwrap();
        let number = open_numbers().into_iter().filter(|it| !before.contains(it)).nth(index);
        server.poll();
        // SAFETY: the number is jitport's, which is to bear this.
        assert_eq!(unsafe { libc::close(number.unwrap()) }, 0);
        server.run();
        assert_eq!(server.failure(), Some(LOST));
    }
    Ok(())
}

fn a_handshake_that_waits_ends_with_the_cause() -> Outcome {
    let (near, far) = UnixStream::pair().unwrap();
    let _ = far.into_raw_fd();
    let attaching = thread::spawn(|| Client::over(near));
    await_sleeper();
    let files = close_all();
    assert_lost(attaching.join().unwrap());
    files.assert_intact();
    Ok(())
}

fn nothing_takes_the_number_of_a_standard_stream() -> Outcome {
    let (_remote, address) = rig::spawn_server("server");
    let (listening, (one, other)) = (Running::start(Options::new()), UnixStream::pair().unwrap());
    let _kept = without_standard_streams(|| {
        let (mut server, _) = new_server(Options::new());
        assert!(server.as_fd().as_raw_fd() > 2);
        let local = (server.client().unwrap(), server.handle().client().unwrap(), server);
        let mut clients =
            [address, rig::address(&listening.name)].map(|it| Client::connect(&it).unwrap());
        clients.iter_mut().for_each(assert_served);
        let offered = jitport::ring::RingStream::offer(one).unwrap();
        (local, clients, offered, jitport::ring::RingStream::accept(other).unwrap())
    });
    Ok(())
}
