//! Messages that are written and read in place.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::*;

const LENDING: Limits = SMALL.loan_len(4096);

fn is_within(words: &Words, byte: *const u8) -> bool {
    words.as_ptr_range().contains(&byte.cast())
}

fn post(client: &mut TestClient, byte: u8, len: usize, wait: Wait) -> Result<(), RingError> {
    client.post_in_place(ECHO, len, |room| room.write(0, &[byte].repeat(len)), wait)
}

#[test]
fn a_handler_reads_the_very_bytes_that_were_written_unless_it_asks_for_a_copy() {
    let (platform, words, seen) = (Fake::with_page_size(4096), words_for(LENDING), Cell::new(None));
    let mut server = Server::new(&platform);
    let handler = |request: &mut Request<'_>| {
        let copy = request.bytes();
        // The client, which breaks the protocol.
        words[64 + 512].store(0, Relaxed);
        assert_eq!((copy, request.bytes()), (&[7; 100][..], &[7; 100][..]));
        assert_eq!(read_all(request.in_place())[3..5], [0, 7]);
        seen.set(Some(request.in_place().as_ptr()));
        Handled::Yes
    };
    server.register(handler).unwrap();
    server.attach(Port::create(words.clone(), LENDING).unwrap(), Bell::default()).unwrap();
    let mut client = Client::new(&platform, Port::open(words.clone()).unwrap(), Bell::default());
    let mut written = None;
    let fill = |room: &mut Room<'_>| {
        room.write(0, &[7; 100]);
        written = Some(room.as_mut_ptr().cast_const());
    };
    client.post_in_place(ECHO, 100, fill, Wait::Never).unwrap();
    server.poll();
    assert!(seen.get() == written && is_within(&words, written.unwrap()));
}

#[test]
fn any_length_comes_back_and_is_a_loan_if_there_is_room() {
    let Guest { mut client, words, .. } = Rig::new().guest(LENDING);
    for bytes in [0, 1, 64, 65, 1001, 4096, 4096, 4097, 20_000].map(pattern) {
        let len = bytes.len();
        // Backwards and in odd pieces, so that each must keep the bytes around it.
        let fill = |room: &mut Room<'_>| {
            bytes.chunks(7).enumerate().rev().for_each(|(index, part)| room.write(7 * index, part));
        };
        let reply = client.call_in_place(MIRROR, len, fill, Wait::Forever).unwrap();
        assert_eq!(read_all(reply), bytes);
        assert_eq!(is_within(&words, reply.as_ptr()), (65..=4096).contains(&len), "{len}");

        let copy = client.call(MIRROR, &bytes, Wait::Forever).unwrap();
        assert!(copy == bytes && !is_within(&words, copy.as_ptr()));
    }
    let too_large = RingError::TooLarge { len: 20_001, limit: 20_000 };
    assert_eq!(post(&mut client, 0, 20_001, Wait::Forever), Err(too_large));
}

#[test]
fn a_sender_waits_for_its_loans_and_overwrites_none() {
    let rig = Rig::new();
    let Guest { mut client, bell, .. } = rig.ignored_guest(LENDING);
    (1..=2).for_each(|byte| post(&mut client, byte, 2000, Wait::Never).unwrap());
    assert_eq!(post(&mut client, 9, 2000, Wait::Never), Err(RingError::WouldBlock));
    let server = rig.clone();
    bell.while_waiting(move || server.settle());
    post(&mut client, 3, 2000, Wait::Forever).unwrap();
    rig.server.borrow_mut().stop();
    assert_eq!(rig.take_handled(), [[1; 2000], [2; 2000], [3; 2000]]);
    assert_eq!(post(&mut client, 4, 4000, Wait::Forever), Err(RingError::Closed));
}

#[test]
fn a_server_copies_the_replies_that_unread_loans_leave_no_room_for() {
    let rig = Rig::new();
    let Guest { mut client, words, .. } = rig.guest(Limits::new().ring_len(1 << 16).loan_len(4096));
    let tickets = [1, 2, 3].map(|byte| {
        let fill = |room: &mut Room<'_>| room.write(0, &[byte; 2000]);
        client.request_in_place(MIRROR, 2000, fill, Wait::Never).inspect(|_| rig.settle()).unwrap()
    });
    for (ticket, byte) in tickets.into_iter().zip(1..) {
        let (answered, reply) = client.receive_in_place(Wait::Never).unwrap();
        assert_eq!((answered, read_all(reply.unwrap())), (ticket, [byte; 2000].into()));
        assert_eq!(is_within(&words, reply.unwrap().as_ptr()), byte < 3);
    }
}

#[test]
fn a_loan_that_comes_during_another_call_is_kept_as_a_copy() {
    let Guest { mut client, .. } = Rig::new().guest(LENDING);
    let ticket = client.request(MIRROR, &[1; 100], Wait::Never).unwrap();
    let reply = client.call_in_place(MIRROR, 99, |room| room.write(0, &[2; 99]), Wait::Forever);
    assert_eq!(read_all(reply.unwrap()), [2; 99]);
    assert_eq!(client.receive(Wait::Never), Ok(Reply { ticket, outcome: Ok(&[1; 100]) }));
}

#[test]
fn a_panic_on_either_side_loses_no_room_and_leaves_no_request_in_flight() {
    fn overflow(room: &mut Room<'_>) {
        room.write(4096, &[0]);
    }
    let (platform, words) = (Fake::with_page_size(4096), words_for(LENDING));
    let mut server = Server::new(&platform);
    let handler = |request: &mut Request<'_>| {
        request.reply_in_place(4096, overflow);
        Handled::Yes
    };
    server.register(handler).unwrap();
    server.attach(Port::create(words.clone(), LENDING).unwrap(), Bell::default()).unwrap();
    let mut client = Client::new(&platform, Port::open(words).unwrap(), Bell::default());
    for _ in 0..2 {
        let send = || client.request_in_place(ECHO, 4096, overflow, Wait::Never);
        assert!(catch_unwind(AssertUnwindSafe(send)).is_err());
        assert_eq!(client.receive(Wait::Never), Err(RingError::NothingInFlight));

        client.request_in_place(ECHO, 4096, |_| (), Wait::Never).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| server.poll())).is_err());
        assert_eq!(client.receive(Wait::Never).unwrap().outcome, Err(Refusal::Unanswered));
    }
}
