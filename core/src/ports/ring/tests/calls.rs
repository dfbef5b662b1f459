//! Honest clients.

use super::super::server::{FULL_SCAN_AFTER, RECORDS_PER_TURN};
use super::super::wait::LONGEST_SLEEP;
use super::*;

#[test]
fn a_call_gets_its_bytes_or_the_reason_why_not() {
    let rig = Rig::new();
    let Guest { mut client, .. } = rig.guest(SMALL);
    let mut call = |opcode, len| client.call(opcode, &pattern(len), Wait::Forever).map(<[u8]>::len);

    assert_eq!(call(UNKNOWN, 1), Err(Refusal::Unhandled(UNKNOWN).into()));
    assert_eq!(call(FAIL, 1), Err(Refusal::Failed(7).into()));
    assert_eq!(call(INFLATE, 201), Err(Refusal::ReplyTooLarge { limit: 20_000 }.into()));
    assert_eq!(call(INFLATE, 200), Ok(20_000));
    assert_eq!(call(ECHO, 20_001), Err(RingError::TooLarge { len: 20_001, limit: 20_000 }));
    assert_eq!(call(ECHO, 0), Ok(0));
    assert_eq!(client.receive(Wait::Forever), Err(RingError::NothingInFlight));
}

#[test]
fn an_unhandled_one_way_message_is_counted() {
    let rig = Rig::new();
    rig.guest(SMALL).client.post(UNKNOWN, b"", Wait::Never).unwrap();
    rig.settle();
    assert_eq!(rig.server.borrow().unhandled(), 1);
}

#[test]
fn every_length_up_to_several_rings_comes_back_from_every_place_in_the_ring() {
    let Guest { mut client, .. } = Rig::new().guest(Limits::new().ring_len(512));
    for bytes in (0..1100).map(pattern) {
        assert_eq!(client.call(ECHO, &bytes, Wait::Forever), Ok(&bytes[..]));
    }
}

#[test]
fn replies_come_in_the_order_of_the_answers_and_a_call_keeps_the_others() {
    let rig = Rig::new();
    let Guest { mut client, .. } = rig.guest(SMALL);
    let tickets: Vec<_> =
        (0..200).map(|_| client.request(DEFER, b"", Wait::Forever).unwrap()).collect();
    rig.settle();
    for (number, request) in rig.log.take().deferred.into_iter().enumerate().rev() {
        rig.server.borrow_mut().answer(request, Ok(&pattern(number)));
    }

    assert_eq!(client.call(ECHO, b"now", Wait::Forever), Ok(&b"now"[..]));
    for (number, &ticket) in tickets.iter().enumerate().rev() {
        let outcome = Ok(&pattern(number)[..]);
        assert_eq!(client.receive(Wait::Never), Ok(Reply { ticket, outcome }));
    }
}

#[test]
fn a_full_ring_pushes_back_in_all_three_ways() {
    let rig = Rig::new();
    let Guest { mut client, bell, .. } = rig.ignored_guest(SMALL);
    let mut sent = fill(&mut client);
    assert_eq!(sent.len(), 16);

    assert_eq!(client.post(ECHO, b"no", Wait::Never), Err(RingError::WouldBlock));
    assert_eq!(bell.now(), Duration::ZERO);
    let limit = Duration::from_millis(1300);
    assert_eq!(client.request(ECHO, b"no", Wait::For(limit)), Err(RingError::TimedOut));
    assert_eq!(bell.now(), limit);
    let server = rig.clone();
    bell.while_waiting(move || server.settle());
    assert_eq!(client.post(ECHO, b"yes", Wait::Forever), Ok(()));

    rig.settle();
    sent.push(b"yes".into());
    assert_eq!(rig.take_handled(), sent);
}

#[test]
fn a_send_that_will_not_wait_writes_all_or_nothing() {
    let rig = Rig::new();
    let Guest { mut client, .. } = rig.ignored_guest(SMALL);
    let too_large = Err(RingError::TooLarge { len: 513, limit: 512 });
    assert_eq!(client.post(ECHO, &pattern(513), Wait::Never), too_large);
    assert_eq!(client.post(ECHO, &pattern(512), Wait::Never), Ok(()));
    assert_eq!(client.post(ECHO, &pattern(512), Wait::Never), Err(RingError::WouldBlock));
    assert_eq!(fill(&mut client).len(), 16 - 9);
}

#[test]
fn half_a_ring_always_fits_once_the_server_has_caught_up() {
    for ring_len in [128, 256, 512, 1024, 4096] {
        let rig = Rig::new();
        let Guest { mut client, .. } = rig.ignored_guest(Limits::new().ring_len(ring_len));
        for shift in 0..200 {
            for len in [ring_len / 2, shift * 61 % (ring_len / 2)] {
                assert_eq!(client.post(ECHO, &pattern(len), Wait::Never), Ok(()));
                rig.settle();
            }
        }
    }
}

#[test]
fn a_message_that_times_out_half_way_is_never_handled() {
    let rig = Rig::new();
    let Guest { mut client, .. } = rig.ignored_guest(SMALL);
    assert_eq!(
        client.post(ECHO, &pattern(5000), Wait::For(LONGEST_SLEEP)),
        Err(RingError::TimedOut)
    );
    rig.settle();
    client.post(ECHO, b"next", Wait::Never).unwrap();
    rig.settle();
    assert_eq!(rig.take_handled(), [b"next"]);
}

#[test]
fn the_late_reply_to_a_call_that_timed_out_is_not_taken_for_another() {
    let rig = Rig::new();
    let Guest { mut client, bell, .. } = rig.ignored_guest(SMALL);
    assert_eq!(client.call(ECHO, b"late", Wait::For(LONGEST_SLEEP)), Err(RingError::TimedOut));
    bell.while_waiting(move || rig.settle());
    assert_eq!(client.call(ECHO, b"prompt", Wait::Forever), Ok(&b"prompt"[..]));
    assert_eq!(client.receive(Wait::Never), Err(RingError::NothingInFlight));
}

#[test]
fn a_call_in_the_call_line_keeps_its_place_in_a_burst() {
    let rig = Rig::new();
    let Guest { mut client, .. } = rig.ignored_guest(SMALL);
    client.post(ECHO, b"grows the buffer", Wait::Never).unwrap();
    begin_burst(&rig, &mut client);
    client.post(ECHO, b"1", Wait::Never).unwrap();
    assert_eq!(client.call(ECHO, b"2", Wait::Never), Err(RingError::WouldBlock));
    client.post(ECHO, b"3", Wait::Never).unwrap();
    rig.settle();
    assert_eq!(rig.take_handled(), [b"1", b"2", b"3"]);
}

#[test]
fn a_call_in_the_call_line_keeps_its_place_among_posts() {
    let rig = Rig::new();
    let Guest { mut client, .. } = rig.ignored_guest(SMALL);
    client.post(ECHO, b"1", Wait::Never).unwrap();
    for call in [b"2", b"3"] {
        assert_eq!(client.call(ECHO, call, Wait::Never), Err(RingError::WouldBlock));
    }
    client.post(ECHO, b"4", Wait::Never).unwrap();
    rig.server.borrow_mut().stop();
    assert_eq!(rig.take_handled(), [b"1", b"2", b"3", b"4"]);
}

/// A doorbell whose server is told who rang.
struct Named;

impl Doorbell for Named {
    fn ring(&self) {}

    fn wait(&self, _timeout: Duration) {}

    fn now(&self) -> Duration {
        Duration::ZERO
    }

    fn says_who_rang() -> bool {
        true
    }
}

/// A region that counts how often it is looked at.
#[derive(Clone)]
struct Watched(Words, Rc<Cell<u32>>);

impl core::ops::Deref for Watched {
    type Target = [AtomicU32];

    fn deref(&self) -> &[AtomicU32] {
        self.1.update(|looks| looks + 1);
        &self.0
    }
}

#[test]
fn a_server_that_is_told_who_rang_sleeps_and_wakes_without_a_look_at_idle_ports() {
    let (platform, log) = (Fake::with_page_size(4096), Rc::<RefCell<Log>>::default());
    let mut server = Server::new(&platform);
    server.register(Logger(Rc::clone(&log))).unwrap();
    let attach = |_| {
        let (words, bell, looks) = (words_for(SMALL), Bell::default(), Rc::default());
        let port = Port::create(Watched(words.clone(), Rc::clone(&looks)), SMALL).unwrap();
        let id = server.attach(port, Named).unwrap();
        (Client::new(&platform, Port::open(words).unwrap(), bell.clone()), id, bell, looks)
    };
    let mut guests: Vec<_> = (0..8).map(attach).collect();
    // These leave the start, the middle and the end of the list of ports that are awake.
    for index in [7, 4, 0] {
        server.hang_up(guests.remove(index).1);
    }
    assert_eq!(server.announce_sleep(), LONGEST_SLEEP);

    for sender in [0, 4, 2, 2, 1, 3] {
        guests.iter().for_each(|(.., looks)| looks.set(0));
        let (client, id, bell, _) = &mut guests[sender];
        client.post(ECHO, b"heard", Wait::Never).unwrap();
        assert_eq!(bell.0.rings.take(), 1);
        server::rang(&mut server, *id);
        client.post(ECHO, b"unannounced", Wait::Never).unwrap();
        assert_eq!((bell.0.rings.get(), server.announce_sleep()), (0, Duration::ZERO));
        server::poll_awake(&mut server);
        assert_eq!((log.take().handled.len(), server.announce_sleep()), (2, LONGEST_SLEEP));
        assert_eq!(guests.iter().filter(|(.., looks)| looks.get() > 0).count(), 1);
    }
}

#[test]
fn a_client_that_reads_no_replies_holds_up_only_itself() {
    let rig = Rig::new();
    let (mut deaf, mut other) = (rig.guest(SMALL).client, rig.guest(SMALL).client);
    for _ in 0..10 {
        deaf.request(INFLATE, &[0; 40], Wait::Never).unwrap();
    }
    assert_eq!(other.call(ECHO, b"me", Wait::Forever), Ok(&b"me"[..]));
    let mut handled = rig.take_handled();
    handled.sort();
    assert_eq!(handled, [&[0; 40][..], b"me"]);

    for _ in 0..10 {
        assert_eq!(deaf.receive(Wait::Forever).unwrap().outcome, Ok(&pattern(4000)[..]));
    }
}

#[test]
fn busy_clients_cannot_starve_a_quiet_one() {
    let (rig, limits) = (Rig::new(), Limits::new().ring_len(4096));
    let mut guests: Vec<_> = (0..100).map(|_| rig.ignored_guest(limits)).collect();
    let serve = |guests: &mut [Guest]| {
        guests[..3].iter_mut().for_each(|busy| drop(fill(&mut busy.client)));
        rig.server.borrow_mut().serve(&Bell::default(), Wait::Forever).unwrap();
        rig.log.take().handled
    };
    for quiet in [99, 3, 50] {
        guests[quiet].client.post(ECHO, b"quiet", Wait::Never).unwrap();
        let (id, mut ahead) = (guests[quiet].id, 0);
        while let handled = serve(&mut guests)
            && handled.iter().all(|&(client, _)| client != id)
        {
            ahead += handled.len() as u32;
            assert!(ahead <= FULL_SCAN_AFTER + RECORDS_PER_TURN);
        }
    }

    let handled: Vec<_> = (0..300).flat_map(|_| serve(&mut guests)).collect();
    for busy in &guests[..3] {
        let share = handled.iter().filter(|&&(client, _)| client == busy.id).count();
        assert!(share > handled.len() / 4);
    }
}

#[test]
fn a_client_rings_only_for_a_sleeper_and_only_once() {
    let rig = Rig::new();
    let Guest { mut client, bell, .. } = rig.ignored_guest(SMALL);
    let mut rings_after_post = || {
        client.post(ECHO, b"", Wait::Never).unwrap();
        bell.0.rings.get()
    };
    assert_eq!(rings_after_post(), 0);
    assert_eq!(rig.server.borrow_mut().announce_sleep(), Duration::ZERO);
    rig.settle();
    assert_eq!(rig.server.borrow_mut().announce_sleep(), LONGEST_SLEEP);
    assert_eq!([rings_after_post(), rings_after_post()], [1, 1]);

    rig.settle();
    assert_eq!(rig.server.borrow_mut().announce_sleep(), LONGEST_SLEEP);
    rig.settle();
    assert_eq!(rings_after_post(), 1);
}

#[test]
fn a_lost_ring_delays_either_side_by_one_sleep() {
    let rig = Rig::new();
    let Guest { mut client, bell, .. } = rig.guest(SMALL);
    client.call(ECHO, b"", Wait::Forever).unwrap();
    assert_eq!(bell.now(), LONGEST_SLEEP);

    let (bell, client) = (Bell::default(), RefCell::new(client));
    bell.while_waiting(move || client.borrow_mut().post(ECHO, b"unheard", Wait::Never).unwrap());
    rig.server.borrow_mut().serve(&bell, Wait::Forever).unwrap();
    assert_eq!(bell.now(), LONGEST_SLEEP);
    assert_eq!(rig.take_handled(), [&b""[..], b"unheard"]);
}

#[test]
fn old_payload_is_not_taken_for_a_record() {
    let rig = Rig::new();
    let Guest { mut client, .. } = rig.ignored_guest(SMALL);
    // This takes three lines, and fills the last with the stamp of its next lap.
    let decoy = 68u32.to_ne_bytes().repeat(42);
    client.post(ECHO, &decoy, Wait::Never).unwrap();
    rig.settle();
    assert_eq!(rig.take_handled(), [decoy]);
    for _ in 0..32 {
        client.post(ECHO, b"real", Wait::Never).unwrap();
        rig.settle();
        assert_eq!(rig.take_handled(), [b"real"]);
    }
}

#[test]
fn an_answer_that_is_given_to_the_wrong_server_reaches_no_one() {
    let rigs = [Rig::new(), Rig::new()];
    let mut guests = rigs.each_ref().map(|rig| rig.guest(SMALL));
    for (rig, guest) in rigs.iter().zip(&mut guests) {
        guest.client.request(DEFER, b"", Wait::Never).unwrap();
        rig.settle();
    }
    let request = rigs[0].log.borrow_mut().deferred.remove(0);
    rigs[1].server.borrow_mut().answer(request, Ok(b"secret"));
    assert_eq!(guests[1].client.receive(Wait::Never), Err(RingError::WouldBlock));
    assert_eq!(guests[0].client.receive(Wait::Forever).unwrap().outcome, Err(Refusal::Unanswered));
}
