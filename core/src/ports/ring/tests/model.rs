//! Random traffic, checked against a list of what was sent.

use std::collections::HashSet;

use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

#[derive(Clone, Debug)]
enum Step {
    Post(usize, Wait),
    Request(usize, Wait),
    Call(usize, Wait),
    PostInPlace(usize, Wait),
    CallInPlace(usize, Wait),
    Receive,
    Serve,
    AnswerOne(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let len = || prop_oneof![0..50usize, 0..130usize, 0..3000usize];
    let brief = Wait::For(Duration::from_millis(1));
    let wait = || prop_oneof![Just(Wait::Never), Just(brief), Just(Wait::Forever)];
    prop_oneof![
        (len(), wait()).prop_map(|(len, wait)| Step::Post(len, wait)),
        (len(), wait()).prop_map(|(len, wait)| Step::Request(len, wait)),
        (len(), wait()).prop_map(|(len, wait)| Step::Call(len, wait)),
        (len(), wait()).prop_map(|(len, wait)| Step::PostInPlace(len, wait)),
        (len(), wait()).prop_map(|(len, wait)| Step::CallInPlace(len, wait)),
        Just(Step::Receive),
        Just(Step::Serve),
        any::<usize>().prop_map(Step::AnswerOne),
    ]
}

/// Whether an operation succeeded. It may fail only because the server was behind.
fn is_sent<T>(outcome: &Result<T, RingError>) -> bool {
    let is_pushback = matches!(
        outcome,
        Err(RingError::WouldBlock | RingError::TimedOut | RingError::TooLarge { .. })
    );
    assert!(outcome.is_ok() || is_pushback);
    outcome.is_ok()
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn what_was_sent_is_handled_once_in_order_and_answered_under_its_ticket(
        ring_len in prop::sample::select(&[128, 256, 1024, 8192][..]),
        is_in_burst: bool,
        steps in prop::collection::vec(step(), 1..80),
    ) {
        let rig = Rig::new();
        let Guest { mut client, bell, .. } = rig.guest(Limits::new().ring_len(ring_len).loan_len(2560));
        if is_in_burst {
            begin_burst(&rig, &mut client);
        }
        // Each message that may have gone out, and whether it surely did.
        let mut sent = Vec::new();
        let mut owed = HashSet::new();
        let answer = |request: Deferred| {
            let ticket = request.ticket as usize;
            // The others are dropped.
            if ticket % 3 != 1 {
                rig.server.borrow_mut().answer(request, Ok(&pattern(ticket * 97)));
            }
        };
        let check = |owed: &mut HashSet<Ticket>, reply: Reply<'_>| {
            assert!(owed.remove(&reply.ticket));
            match reply.ticket.to_bits() as usize {
                ticket if ticket % 3 == 1 => assert_eq!(reply.outcome, Err(Refusal::Unanswered)),
                ticket => assert_eq!(reply.outcome, Ok(&pattern(ticket * 97)[..])),
            }
        };

        for (number, step) in steps.into_iter().enumerate() {
            let message = |len| [pattern(len), [number as u8].into()].concat();
            match step {
                Step::Post(len, wait) => if is_sent(&client.post(ECHO, &message(len), wait)) {
                    sent.push((message(len), true));
                },
                Step::Request(len, wait) => {
                    let outcome = client.request(DEFER, &message(len), wait);
                    if is_sent(&outcome) {
                        prop_assert!(owed.insert(outcome.unwrap()));
                        sent.push((message(len), true));
                    }
                }
                Step::Call(len, wait) => {
                    let outcome = client.call(ECHO, &message(len), wait);
                    prop_assert!(outcome.is_err() || outcome == Ok(&message(len)));
                    sent.push((message(len), is_sent(&outcome)));
                }
                Step::PostInPlace(len, wait) => {
                    let fill = |room: &mut Room<'_>| room.write(0, &message(len));
                    if is_sent(&client.post_in_place(ECHO, len + 1, fill, wait)) {
                        sent.push((message(len), true));
                    }
                }
                Step::CallInPlace(len, wait) => {
                    let fill = |room: &mut Room<'_>| room.write(0, &message(len));
                    let outcome = client.call_in_place(MIRROR, len + 1, fill, wait).map(read_all);
                    prop_assert!(outcome.is_err() || outcome == Ok(message(len)));
                    sent.push((message(len), is_sent(&outcome)));
                }
                Step::Receive => if let Ok(reply) = client.receive(Wait::Never) {
                    check(&mut owed, reply);
                },
                Step::Serve => drop(rig.server.borrow_mut().poll()),
                Step::AnswerOne(choice) => {
                    let deferred = &mut rig.log.borrow_mut().deferred;
                    if let Some(index) = choice.checked_rem(deferred.len()) {
                        answer(deferred.swap_remove(index));
                    }
                }
            }
        }

        client.call(FAIL, b"", Wait::Forever).unwrap_err();
        sent.push((Vec::new(), true));
        let handled = rig.take_handled();
        sent.retain(|(message, is_sure)| *is_sure || handled.contains(message));
        prop_assert!(handled.iter().eq(sent.iter().map(|(message, _)| message)));

        rig.log.take().deferred.into_iter().for_each(answer);
        while !owed.is_empty() {
            check(&mut owed, client.receive(Wait::Forever).unwrap());
        }
        prop_assert_eq!(client.receive(Wait::Never), Err(RingError::NothingInFlight));
        let platform = rig.platform.clone();
        drop((client, bell, rig));
        platform.assert_nothing_held();
    }
}
