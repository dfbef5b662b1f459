//! Rings, with their default options.

use std::io::ErrorKind;
use std::thread;

use jitport::ring::{Client, Handle, Handled, Options, Request, RingError, Server, Wait};
use jitport_tests::cases;
use jitport_tests::harness::Outcome;
use jitport_tests::process::wait_until;
use jitport_tests::tools::Missing;
use rustix::process::{Resource, getrlimit};

use crate::cap::*;
use crate::host::{KIB, MIB, set_limit};

cases![
    a_ring_has_from_128_bytes_to_1_gib,
    a_message_has_64_mib,
    a_reply_has_64_mib,
    a_message_that_will_not_wait_has_half_a_ring,
    a_server_has_4096_clients,
    a_server_has_32_handlers,
];

/// Answers with the request's length.
const MEASURE: u32 = 0;

/// Serves [`MEASURE`], and answers any other opcode with that many of `zeros`.
fn with_client(options: Options, zeros: &[u8], test: impl FnOnce(&mut Client)) {
    let mut server = Server::new(options).unwrap();
    let handler = |request: &mut Request| {
        match request.opcode() {
            MEASURE => request.reply(&request.bytes().len().to_ne_bytes()),
            len => request.reply(&zeros[..len as usize]),
        }
        Handled::Yes
    };
    server.register(handler).unwrap();
    let (mut client, stop) = (server.client().unwrap(), Stop(server.handle()));
    thread::scope(|scope| {
        let _stop = stop;
        scope.spawn(move || server.run());
        test(&mut client);
    });
}

/// Stops a server even if the test panics.
struct Stop(Handle);

impl Drop for Stop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

#[track_caller]
fn assert_arrives(client: &mut Client, bytes: &[u8]) {
    assert_eq!(client.call(MEASURE, bytes, Wait::Forever).unwrap(), bytes.len().to_ne_bytes());
}

fn a_ring_has_from_128_bytes_to_1_gib() -> Outcome {
    cap_data(16 * MIB)?;
    for len in [64, 127, 129, GIB + 1, 2 * GIB] {
        assert_eq!(
            refusal(|| Server::new(Options::new().ring_len(len))),
            format!("a ring's length must be a power of two from 128 bytes to 1 GiB, not {len}")
        );
    }
    for len in [128, GIB] {
        with_client(Options::new().ring_len(len), &[], |client| assert_arrives(client, &[1; KIB]));
    }
    Ok(())
}

fn a_message_has_64_mib() -> Outcome {
    let zeros = vec![0; 64 * MIB + 1];
    // The manual allows a buffer of twice the message, and growing it may need the old one too.
    cap_data(208 * MIB)?;
    with_client(Options::new(), &[], |client| {
        assert_eq!(
            refusal(|| client.post(MEASURE, &zeros, Wait::Forever)),
            "a message of 67108865 bytes is over the limit of 67108864"
        );
        assert_arrives(client, &zeros[1..]);
    });
    Ok(())
}

fn a_reply_has_64_mib() -> Outcome {
    const MOST: u32 = 64 * MIB as u32;
    let zeros = vec![0; 64 * MIB + 1];
    // As for a message, and the server keeps what the ring cannot take yet.
    cap_data(272 * MIB)?;
    with_client(Options::new(), &zeros, |client| {
        assert_eq!(
            refusal(|| client.call(MOST + 1, &[], Wait::Forever).map(drop)),
            "the reply is over the port's limit of 67108864 bytes"
        );
        assert_eq!(client.call(MOST, &[], Wait::Forever).unwrap().len(), 64 * MIB);
    });
    Ok(())
}

fn a_message_that_will_not_wait_has_half_a_ring() -> Outcome {
    cap_data(16 * MIB)?;
    for ring_len in [128, 4 * KIB, 512 * KIB] {
        let (limit, zeros) = (ring_len / 2, vec![0; ring_len]);
        with_client(Options::new().ring_len(ring_len), &[], |client| {
            // Each round starts at another place in the ring.
            for _ in 0..8 {
                let refused = client.post(MEASURE, &zeros[..=limit], Wait::Never);
                assert_eq!(refused, Err(RingError::TooLarge { len: limit + 1, limit }));
                wait_until("half of the ring is free", || {
                    let outcome = client.post(MEASURE, &zeros[..limit], Wait::Never);
                    outcome != Err(RingError::WouldBlock) && outcome.map(|()| true).unwrap()
                });
                assert_arrives(client, &[]);
            }
        });
    }
    Ok(())
}

fn a_server_has_4096_clients() -> Outcome {
    // Both ends of each socket are in this process.
    const DESCRIPTORS: usize = 2 * 4096 + 64;
    if getrlimit(Resource::Nofile).maximum.is_some_and(|most| most < DESCRIPTORS as u64) {
        return Err(Missing::from_host("too few files may be open"));
    }
    set_limit(Resource::Nofile, DESCRIPTORS);
    cap_data(32 * MIB)?;
    let mut server = Server::new(Options::new()).unwrap();
    let mut clients: Vec<_> = (0..4096).map(|_| server.client().unwrap()).collect();
    let one_more =
        || server.client().inspect_err(|it| assert_eq!(it.kind(), ErrorKind::QuotaExceeded));
    assert_eq!(refusal(one_more), "the ring server is at its limit of clients");

    clients[4095].post(MEASURE, &[], Wait::Never).unwrap();
    wait_until("the last client is heard", || {
        server.poll();
        server.unhandled() == 1
    });
    Ok(())
}

fn a_server_has_32_handlers() -> Outcome {
    let handler = |opcode| {
        move |request: &mut Request| match request.opcode() == opcode {
            true => Handled::Yes,
            false => Handled::No,
        }
    };
    let mut server = Server::new(Options::new()).unwrap();
    (1..=32).for_each(|opcode| server.register(handler(opcode)).unwrap());
    assert!(refusal(|| server.register(handler(33))).contains("32"));

    let (mut client, _stop) = (server.client().unwrap(), Stop(server.handle()));
    thread::spawn(move || server.run());
    assert_eq!(
        [32, 33].map(|opcode| client.call(opcode, &[], Wait::Forever).is_ok()),
        [true, false]
    );
    Ok(())
}
