//! Peers that write the region by hand. The numbers here are the protocol's, spelled out.

use super::*;

const CALL_LINE: usize = 16;
const TO_SERVER_CONTROL: usize = 32;
const TO_CLIENT_CONTROL: usize = 48;
const TO_SERVER: usize = 64;
const TO_CLIENT: usize = 64 + 256;
const LOAN: u32 = 0x40;
const MORE: u32 = 0x80;
const FIRST: u32 = 0xffff_fffc;

/// A record's kind, and the length of its payload.
type Forged = (u32, u32);

/// Writes the first words of `records` to a new ring. They name ticket 5.
fn forge(words: &Words, ring: usize, records: &[Forged]) {
    let mut position = FIRST;
    for &(kind, len) in records {
        let line = &words[ring + (position % 64) as usize * 4..];
        for (word, value) in line.iter().zip([position, len << 8 | kind, ECHO, 5]) {
            word.store(value, Relaxed);
        }
        position = position.wrapping_add((8 + len).div_ceil(16).max(4));
    }
}

fn load(words: &[AtomicU32]) -> Vec<u32> {
    words.iter().map(|word| word.load(Relaxed)).collect()
}

#[test]
fn the_layout_is_the_documented_one() {
    let rig = Rig::new();
    let Guest { mut client, words, .. } = rig.guest(SMALL);
    let bytes = 0xabcd_u32.to_ne_bytes();
    client.call(ECHO, &bytes, Wait::Forever).unwrap();
    for len in [4, 64, 4] {
        client.request(ECHO, &bytes.repeat(len / 4), Wait::Never).unwrap();
    }
    (0..3).for_each(|_| _ = client.receive(Wait::Forever).unwrap());
    drop(client);

    assert_eq!(words.len(), 64 + 2 * 256);
    assert_eq!(load(&words[..5]), [0x4752_706a, 2, 1024, 20_000, 0]);
    assert_eq!(load(&words[CALL_LINE..][..5]), [FIRST << 2 | 1, 12 << 8 | 4, 0, 0, 0xabcd]);
    assert_eq!(load(&words[TO_SERVER_CONTROL..][..7]), [FIRST, 0, 0, 0, 1, 1, 0]);
    assert_eq!(load(&words[TO_CLIENT_CONTROL..][..7]), [FIRST, 0, 9 << 2 | 3, 0, 0, 1, 0]);
    assert_eq!(load(&words[TO_SERVER + 240..][..5]), [FIRST, 12 << 8 | 3, ECHO, 1, 0xabcd]);
    assert_eq!(load(&words[TO_CLIENT + 240..][..5]), [FIRST, 12 << 8 | 4, 0, 1, 0xabcd]);
    // A message of 64 bytes takes a line and a quarter.
    assert_eq!(load(&words[TO_SERVER..][..5]), [0, 72 << 8 | 3, ECHO, 2, 0xabcd]);
    assert_eq!(load(&words[TO_SERVER + 20..][..5]), [5, 12 << 8 | 3, ECHO, 3, 0xabcd]);
}

#[test]
fn short_calls_and_their_replies_write_one_line_and_no_other() {
    let rig = Rig::new();
    let Guest { mut client, words, .. } = rig.guest(SMALL);
    // A long reply leaves the line with the server, and the next short one brings it back.
    for len in [5, 0] {
        client.call(INFLATE, &pattern(len), Wait::Forever).unwrap();
    }
    let before = load(&words);
    for bytes in (0..=48).map(pattern) {
        assert_eq!(client.call(ECHO, &bytes, Wait::Forever), Ok(&bytes[..]));
    }
    let changed = load(&words).into_iter().zip(before).enumerate().filter(|(_, (a, b))| a != b);
    let mut lines: Vec<_> = changed.map(|(word, _)| word / 16).collect();
    lines.dedup();
    assert_eq!(lines, [CALL_LINE / 16]);
}

#[test]
fn a_record_that_overflows_the_call_line_disconnects_its_client() {
    let rig = Rig::new();
    let Guest { client: _client, id, words, .. } = rig.guest(SMALL);
    words[CALL_LINE].store(FIRST << 2, Relaxed);
    words[CALL_LINE + 1].store(57 << 8 | 3, Relaxed);
    rig.settle();
    assert_eq!(rig.detached(), [(id, Violation::RecordLength.into())]);
}

#[test]
fn a_bad_record_in_the_call_line_is_a_violation_for_a_side_that_spins_on_it() {
    for (max_message, description, violation) in [
        (100, 57 << 8 | 3, Violation::RecordLength),
        (100, 7 << 8 | 3, Violation::RecordLength),
        (100, 8 << 8, Violation::RecordKind),
        (20, 29 << 8 | 3, Violation::MessageLength),
    ] {
        let connect = || {
            let rig = Rig::new();
            let mut guest = rig.guest(SMALL.max_message(max_message));
            guest.client.call(ECHO, b"first", Wait::Forever).unwrap();
            (rig, guest)
        };
        let forge_second = |words: &Words, to_client: u32, description| {
            words[CALL_LINE].store(FIRST << 2 | 2 | to_client, Relaxed);
            words[CALL_LINE + 1].store(description, Relaxed);
        };
        let (rig, Guest { client: _client, id, words, .. }) = connect();
        forge_second(&words, 0, description);
        rig.spin_and_settle();
        assert_eq!(rig.detached(), [(id, violation.into())]);

        let (_rig, Guest { mut client, bell, words, .. }) = connect();
        let as_reply = description + u32::from(description & 3 == 3);
        bell.while_waiting(move || forge_second(&words, 1, as_reply));
        assert_eq!(client.call(ECHO, b"", Wait::Forever), Err(violation.into()));
    }
}

#[test]
fn a_malformed_record_in_a_burst_is_a_violation() {
    // The posts fill five laps of the ring, so one line is left before its end.
    for (max_message, record, violation) in [
        (100, (2, 7), Violation::RecordLength),
        (100, (2, 57), Violation::RecordLength),
        (100, (1, 8), Violation::RecordKind),
        (20, (2, 29), Violation::MessageLength),
    ] {
        let rig = Rig::new();
        let Guest { mut client, id, words, .. } = rig.guest(SMALL.max_message(max_message));
        // This grows the server's buffer to its limit.
        for len in [0, max_message.min(48), max_message] {
            client.post(ECHO, &pattern(len as usize), Wait::Never).unwrap();
        }
        let lines = if max_message == 100 { 4 } else { 3 };
        (lines..16).for_each(|_| client.post(ECHO, b"", Wait::Forever).unwrap());
        rig.settle();
        begin_burst(&rig, &mut client);
        forge(&words, TO_SERVER, &[record]);
        words[TO_SERVER + 240].store(FIRST.wrapping_add(5 * 64), Relaxed);
        rig.settle();
        assert_eq!(rig.detached(), [(id, violation.into())], "{record:?}");
    }
}

#[test]
fn a_loan_that_is_out_of_bounds_is_a_violation_on_either_side() {
    let limits = SMALL.max_message(200).loan_len(256);
    let forge_loan = |words: &Words, ring, kind, (record_len, offset, len)| {
        forge(words, ring, &[(kind | LOAN, record_len)]);
        words[ring + 244].store(offset, Relaxed);
        words[ring + 245].store(len, Relaxed);
    };
    for (loan, violation) in [
        ((12, 0, 8), Violation::RecordLength),
        ((16, 0, 201), Violation::MessageLength),
        ((16, 4, 8), Violation::MessageLength),
        ((16, 192, 65), Violation::MessageLength),
        ((16, 320, 0), Violation::MessageLength),
        ((16, !63, 128), Violation::MessageLength),
    ] {
        let rig = Rig::new();
        let Guest { client: _client, id, words, .. } = rig.guest(limits);
        forge_loan(&words, TO_SERVER, 2, loan);
        rig.settle();
        assert_eq!(rig.detached(), [(id, violation.into())], "{loan:?}");

        let Guest { mut client, words, .. } = rig.ignored_guest(limits);
        (0..6).for_each(|_| _ = client.request(DEFER, b"", Wait::Never).unwrap());
        forge_loan(&words, TO_CLIENT, 4, loan);
        assert_eq!(client.receive_in_place(Wait::Never).unwrap_err(), violation.into());
    }
}

#[test]
fn a_bad_region_is_refused_by_name() {
    let open_with = |index: usize, value| {
        let words = words_for(SMALL);
        Port::create(words.clone(), SMALL).unwrap();
        words[index].store(value, Relaxed);
        Port::open(words).unwrap_err()
    };
    assert_eq!(open_with(0, 0), LayoutError::Magic);
    assert_eq!(open_with(1, 1), LayoutError::Version(1));
    for loan_len in [1, 1 << 30] {
        assert_eq!(open_with(4, loan_len), LayoutError::LoanLength(loan_len as usize));
    }
    assert_eq!(open_with(4, 64), LayoutError::TooSmall { len: 2304, needed: 2432 });
    for ring_len in [0, 64, 1000, 1 << 31] {
        assert_eq!(open_with(2, ring_len), LayoutError::RingLength(ring_len as usize));
    }
    assert_eq!(open_with(2, 2048), LayoutError::TooSmall { len: 2304, needed: 4352 });
    assert_eq!(Port::open(&[][..]).unwrap_err(), LayoutError::Magic);
    let too_small = LayoutError::TooSmall { len: 0, needed: 2304 };
    assert_eq!(Port::create(&[][..], SMALL).unwrap_err(), too_small);
}

#[test]
fn a_malformed_record_disconnects_its_client_and_no_other() {
    let cases: [(&[Forged], _); 8] = [
        (&[(2, 0)], Violation::RecordLength),
        (&[(2, 7)], Violation::RecordLength),
        (&[(2, 57)], Violation::RecordLength),
        (&[(2, 0xff_ffff)], Violation::RecordLength),
        (&[(0, 8)], Violation::RecordKind),
        (&[(1, 8)], Violation::RecordKind),
        (&[(4, 8)], Violation::RecordKind),
        (&[(2 | MORE, 56), (1, 53)], Violation::MessageLength),
    ];
    for (records, violation) in cases {
        let rig = Rig::new();
        let (mut hostile, mut honest) = (rig.guest(SMALL.max_message(100)), rig.guest(SMALL));
        forge(&hostile.words, TO_SERVER, records);

        assert_eq!(honest.client.call(ECHO, b"fine", Wait::Forever), Ok(&b"fine"[..]));
        assert_eq!(rig.take_handled(), [b"fine"]);
        assert_eq!(rig.detached(), [(hostile.id, violation.into())], "{records:?}");
        assert_eq!(hostile.client.post(ECHO, b"", Wait::Never), Err(RingError::Closed));
    }
}

#[test]
fn a_record_may_end_with_the_region() {
    let rig = Rig::new();
    let Guest { mut client, words, .. } = rig.ignored_guest(SMALL);
    let tickets: Vec<_> = (0..6).map(|_| client.request(ECHO, b"", Wait::Never).unwrap()).collect();
    forge(&words, TO_CLIENT, &[(4 | MORE, 8), (1, 1016)]);
    let reply = client.receive(Wait::Never).unwrap();
    assert_eq!((reply.ticket, reply.outcome.unwrap().len()), (tickets[5], 1016));
}

#[test]
fn nonsense_in_a_control_word_disconnects_the_client() {
    // How far it has read the replies, whether it reads more, and whether it writes more.
    for word in [TO_CLIENT_CONTROL, TO_CLIENT_CONTROL + 2, TO_SERVER_CONTROL + 4] {
        let rig = Rig::new();
        let Guest { mut client, id, words, .. } = rig.guest(SMALL);
        client.request(ECHO, b"", Wait::Never).unwrap();
        words[word].store(77, Relaxed);
        rig.settle();
        assert_eq!(rig.detached(), [(id, Violation::ControlWord.into())]);
    }
}

#[test]
fn a_client_closes_its_port_for_good_on_a_false_reply() {
    let cases: [(_, &[Forged], _); 3] = [
        (5, &[(4, 8)], Violation::Ticket),
        (6, &[(4, 8), (4, 8)], Violation::Ticket),
        (6, &[(3, 8)], Violation::RecordKind),
    ];
    for (in_flight, records, violation) in cases {
        let rig = Rig::new();
        let Guest { mut client, id, words, .. } = rig.ignored_guest(SMALL);
        for _ in 0..in_flight {
            client.request(DEFER, b"", Wait::Never).unwrap();
        }
        forge(&words, TO_CLIENT, records);

        let error = (0..2).find_map(|_| client.receive(Wait::Never).err());
        assert_eq!(error, Some(violation.into()));
        assert_eq!(client.call(ECHO, b"", Wait::Forever), Err(violation.into()));
        rig.settle();
        assert_eq!(rig.detached(), [(id, RingError::Closed)]);
    }
}

#[test]
fn a_second_reply_to_a_call_is_false() {
    let rig = Rig::new();
    let Guest { mut client, words, .. } = rig.ignored_guest(SMALL);
    for _ in 0..5 {
        client.request(DEFER, b"", Wait::Never).unwrap();
    }
    forge(&words, TO_CLIENT, &[(4, 8), (4, 8)]);
    assert_eq!(client.call(ECHO, b"", Wait::Never), Ok(&[][..]));
    assert_eq!(client.receive(Wait::Never), Err(Violation::Ticket.into()));
}

#[test]
fn a_client_that_writes_without_end_cannot_keep_a_server_from_stopping() {
    let (words, handled) = (words_for(SMALL), Cell::new(0u32));
    let post_at = |position: u32| {
        let line = &words[TO_SERVER + (position % 64) as usize * 4..];
        line[0].store(position, Relaxed);
        line[1].store(8 << 8 | 2, Relaxed);
    };
    let mut server = Server::new(&Fake::with_page_size(4096));
    let post_another = |_: &mut Request<'_>| {
        post_at(4 * handled.replace(handled.get() + 1));
        assert!(handled.get() < 1000, "the server never stops");
        Handled::Yes
    };
    server.register(post_another).unwrap();
    server.attach(Port::create(words.clone(), SMALL).unwrap(), Bell::default()).unwrap();
    post_at(FIRST);

    server.stop();
    assert_eq!((server.clients(), handled.get()), (0, 18));
}
