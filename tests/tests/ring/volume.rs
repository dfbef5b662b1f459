//! Ten million checked messages between two processes.

use std::os::unix::net::UnixStream;

use jitport::ring::{
    Client, ClientId, Handle, Handled, Handler, Options, Request, RingError, Server, Wait,
};
use jitport_tests::emulator::rounds;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::sanitizer;
use jitport_tests::tests;
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use crate::rig;

/// One message in this many is a call. It is prime, so calls fall all over the ring.
const CALL_EVERY: u64 = 1009;

pub(crate) fn tests() -> Vec<Trial> {
    tests![ten_million_messages_arrive_whole_and_in_order, so_they_do_on_one_core]
}

/// ThreadSanitizer is slowest at atomics, with which every word is copied.
fn messages() -> u64 {
    if sanitizer::is_in_use() { 100_000 } else { rounds(10_000_000) as u64 }
}

/// Makes message `number`: of 8 to 63 bytes, so that it takes one line or two.
fn compose(buffer: &mut [u8; 64], number: u64) -> &[u8] {
    let word = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    *buffer = *[word.to_le_bytes(); 8].as_flattened().first_chunk().unwrap();
    &buffer[..8 + (number % 56) as usize]
}

pub(crate) fn sender() {
    let (mut client, mut buffer) = (Client::over(rig::input()).unwrap(), [0; 64]);
    for number in 0..messages() {
        let (opcode, message) = (number as u32, compose(&mut buffer, number));
        if number % CALL_EVERY == 0 {
            assert_eq!(client.call(opcode, message, Wait::Forever), Ok(message));
        } else {
            client.post(opcode, message, Wait::Forever).unwrap();
        }
    }
}

struct Checker<'a> {
    received: &'a mut u64,
    server: Handle,
}

impl Handler for Checker<'_> {
    fn handle(&mut self, request: &mut Request<'_>) -> Handled {
        assert_eq!(u64::from(request.opcode()), *self.received);
        assert_eq!(request.bytes(), compose(&mut [0; 64], *self.received));
        *self.received += 1;
        request.reply(request.bytes());
        Handled::Yes
    }

    fn detached(&mut self, _client: ClientId, why: RingError) {
        assert_eq!(why, RingError::Closed);
        self.server.stop();
    }
}

fn ten_million_messages_arrive_whole_and_in_order() -> Outcome {
    let mut received = 0;
    let mut server = Server::new(Options::new()).unwrap();
    server.register(Checker { received: &mut received, server: server.handle() }).unwrap();
    let (near, far) = UnixStream::pair().unwrap();
    server.attach(near).unwrap();
    let sender = rig::spawn("sender", far);
    server.run();
    drop(server);

    sender.finish().assert_status(0);
    assert_eq!(received, messages());
    Ok(())
}

fn so_they_do_on_one_core() -> Outcome {
    // This confines the test's own thread, and the child inherits it.
    let mut one = CpuSet::new();
    one.set(sched_getcpu());
    sched_setaffinity(None, &one).unwrap();
    ten_million_messages_arrive_whole_and_in_order()
}
