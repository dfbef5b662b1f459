//! Stopping, leaving, dying and running out of memory.

use core::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::*;

#[test]
fn stopping_handles_what_every_client_posted_exactly_once() {
    let rig = Rig::new();
    let mut guests: Vec<_> = (0..3).map(|_| rig.ignored_guest(SMALL)).collect();
    let sent: Vec<_> = guests.iter_mut().flat_map(|guest| fill(&mut guest.client)).collect();
    let ids: Vec<_> = guests.iter().map(|guest| (guest.id, RingError::Closed)).collect();
    guests.pop();

    rig.server.borrow_mut().stop();
    assert_eq!(rig.take_handled(), sent);
    assert_eq!(rig.detached(), ids);
    assert_eq!(guests[0].client.post(ECHO, b"", Wait::Forever), Err(RingError::Closed));
}

#[test]
fn dropping_a_server_handles_what_was_posted() {
    let rig = Rig::new();
    let Guest { mut client, id, .. } = rig.ignored_guest(SMALL);
    let sent = fill(&mut client);
    drop(rig.server);
    assert!(rig.log.borrow().handled.iter().map(|(_, bytes)| bytes).eq(&sent));
    assert_eq!(rig.log.borrow().detached, [(id, RingError::Closed)]);
}

#[test]
fn a_handlers_panic_fails_its_request_and_the_drop_does_not_panic_again() {
    let (platform, words) = (Fake::with_page_size(4096), words_for(SMALL));
    let mut server = Server::new(&platform);
    server.register(|_: &mut Request<'_>| -> Handled { panic!("as intended") }).unwrap();
    server.attach(Port::create(words.clone(), SMALL).unwrap(), Bell::default()).unwrap();
    let mut client = Client::new(&platform, Port::open(words).unwrap(), Bell::default());
    (0..2).for_each(|_| _ = client.request(ECHO, b"", Wait::Never).unwrap());

    assert!(catch_unwind(AssertUnwindSafe(move || server.poll())).is_err());
    assert_eq!(client.receive(Wait::Never).unwrap().outcome, Err(Refusal::Unanswered));
    assert_eq!(client.receive(Wait::Forever), Err(RingError::Closed));
}

#[test]
fn a_dropped_deferred_fails_its_request_alone_and_may_outlive_the_server() {
    let rig = Rig::new();
    let Guest { mut client, .. } = rig.ignored_guest(SMALL);
    let tickets = [(); 4].map(|()| client.request(DEFER, b"", Wait::Never).unwrap());
    rig.settle();
    let [dropped, failed, unseen, late] = rig.log.take().deferred.try_into().unwrap();

    drop(dropped);
    assert_eq!(rig.server.borrow_mut().announce_sleep(), Duration::ZERO);
    rig.settle();
    rig.server.borrow_mut().answer(failed, Err(u32::MAX));
    for (ticket, why) in tickets.into_iter().zip([Refusal::Unanswered, Refusal::Failed(u32::MAX)]) {
        assert_eq!(client.receive(Wait::Never), Ok(Reply { ticket, outcome: Err(why) }));
    }
    rig.settle();
    assert_eq!(client.receive(Wait::Never), Err(RingError::WouldBlock));

    let platform = rig.platform.clone();
    drop((rig, client, unseen, late));
    platform.assert_nothing_held();
}

#[test]
fn after_a_stop_replies_can_be_read_and_nothing_can_be_sent() {
    let rig = Rig::new();
    let Guest { mut client, .. } = rig.ignored_guest(SMALL);
    client.request(DEFER, b"", Wait::Never).unwrap();
    client.request(ECHO, b"last", Wait::Never).unwrap();
    rig.server.borrow_mut().stop();

    assert_eq!(client.post(ECHO, b"", Wait::Never), Err(RingError::Closed));
    assert_eq!(client.receive(Wait::Forever).unwrap().outcome, Ok(&b"last"[..]));
    assert_eq!(client.receive(Wait::Forever), Err(RingError::Closed));
}

#[test]
fn winding_down_sends_a_long_reply_to_a_client_that_reads_and_gives_up_on_one_that_does_not() {
    let rig = Rig::new();
    let (mut reading, mut deaf) = (rig.ignored_guest(SMALL), rig.ignored_guest(SMALL));
    for guest in [&mut reading, &mut deaf] {
        guest.client.request(INFLATE, &[0; 20], Wait::Never).unwrap();
        guest.client.post(ECHO, b"behind", Wait::Never).unwrap();
    }
    let (bell, reply) = (Bell::default(), Rc::new(Cell::new(0)));
    let (client, len) = (RefCell::new(reading.client), Rc::clone(&reply));
    bell.while_waiting(move || {
        if let Ok(reply) = client.borrow_mut().receive(Wait::Never) {
            len.set(reply.outcome.unwrap().len());
        }
    });

    let grace = Wait::For(Duration::from_secs(10));
    assert_eq!(rig.server.borrow_mut().wind_down(&bell, grace), Err(RingError::TimedOut));
    assert_eq!(rig.detached(), [(reading.id, RingError::Closed)]);
    assert_eq!(reply.get(), 2000);
    rig.server.borrow_mut().stop();
    assert_eq!(rig.take_handled().len(), 4);
    assert_eq!(deaf.client.receive(Wait::Forever), Err(RingError::Closed));
}

#[test]
fn a_dead_clients_whole_messages_are_handled_and_its_name_is_not_reused() {
    let rig = Rig::new();
    let Guest { mut client, id, .. } = rig.ignored_guest(SMALL);
    client.request(DEFER, b"whole", Wait::Never).unwrap();
    client.post(ECHO, &pattern(5000), Wait::For(Duration::ZERO)).unwrap_err();
    mem::forget(client);

    rig.server.borrow_mut().hang_up(id);
    assert_eq!(rig.take_handled(), [b"whole"]);
    assert_eq!(rig.detached(), [(id, RingError::PeerGone)]);

    let mut heir = rig.guest(SMALL);
    heir.client.request(DEFER, b"", Wait::Never).unwrap();
    let orphan = rig.log.borrow_mut().deferred.remove(0);
    rig.server.borrow_mut().answer(orphan, Ok(b"not yours"));
    rig.server.borrow_mut().hang_up(id);
    assert_eq!(heir.client.receive(Wait::Never), Err(RingError::WouldBlock));
}

#[test]
fn a_dead_servers_replies_come_before_the_news_of_its_death() {
    let rig = Rig::new();
    let Guest { mut client, bell, .. } = rig.ignored_guest(SMALL);
    client.request(ECHO, b"last", Wait::Never).unwrap();
    client.request(DEFER, b"", Wait::Never).unwrap();
    let state = Rc::downgrade(&bell.0);
    bell.while_waiting(move || {
        rig.settle();
        state.upgrade().unwrap().peer_is_gone.set(true);
    });

    assert_eq!(client.receive(Wait::Forever).unwrap().outcome, Ok(&b"last"[..]));
    for wait in [Wait::Never, Wait::Forever] {
        assert_eq!(client.receive(wait), Err(RingError::PeerGone));
        assert_eq!(client.post(ECHO, b"", wait), Err(RingError::PeerGone));
        assert_eq!(client.call(ECHO, b"", wait), Err(RingError::PeerGone));
    }
}

#[test]
fn a_refusal_of_memory_at_any_point_ends_one_port_and_leaks_nothing() {
    for successes in 0.. {
        let rig = Rig::new();
        let platform = rig.platform.clone();
        let Guest { mut client, bell, .. } = rig.guest(SMALL);
        platform.fail_after(successes, 42);
        let outcome = client
            .request(INFLATE, &[0; 200], Wait::Forever)
            .and_then(|_| client.call(ECHO, &pattern(9000), Wait::Forever).map(<[u8]>::len));
        let was_spared = platform.recover();
        rig.settle();

        let errors = rig.detached().into_iter().map(|(_, why)| why).chain(outcome.err());
        let refusals = errors.filter(|why| matches!(why, RingError::Platform(e) if e.code() == 42));
        assert_eq!(refusals.count(), usize::from(!was_spared));
        assert_eq!(outcome == Ok(9000), was_spared);
        assert_eq!(rig.guest(SMALL).client.call(ECHO, b"", Wait::Forever), Ok(&[][..]));
        drop((client, bell, rig));
        platform.assert_nothing_held();
        if was_spared {
            return assert!(successes > 10);
        }
    }
}
