//! Both roles of the state machine joined in memory, and the single-threaded dispatcher.

#![allow(unsafe_code, reason = "serving a controller trusts it")]

use core::convert::Infallible;
use core::task::Poll;
use std::collections::VecDeque;
use std::string::{String, ToString};
use std::sync::{Arc, Mutex};
use std::vec::Vec;
use std::{format, vec};

use proptest::prelude::*;

use super::sps::{Encode, Status};
use super::*;
use crate::platform::Addr;
use crate::platform::fake::Fake;
use crate::testing::seeded;
use crate::{Bytes, Text};

const TAG: Addr = Addr::new(0x7a6);

/// A connection with its deframer.
struct Side {
    connection: Connection<Fake>,
    deframer: Deframer<Fake>,
}

impl Side {
    fn new(fake: &Fake, connection: Connection<Fake>, limits: Limits) -> Self {
        Self { connection, deframer: Deframer::new(fake, 64, limits).unwrap() }
    }

    fn executor(limits: Limits) -> Self {
        let fake = Fake::with_page_size(4096);
        Self::new(&fake, Connection::executor(&fake, limits), limits)
    }

    /// Takes `bytes` in reads of at most `step`.
    fn receive(&mut self, mut bytes: &[u8], step: usize) -> Vec<Event<Fake>> {
        let mut events = Vec::new();
        while self.connection.ending().is_none() {
            match self.deframer.next_frame() {
                Ok(Some(frame)) => events.push(self.connection.handle_frame(frame)),
                Ok(None) if bytes.is_empty() => break,
                Ok(None) => {
                    let len = step.min(bytes.len()).min(self.deframer.space().len());
                    self.deframer.space()[..len].copy_from_slice(bytes.split_off(..len).unwrap());
                    self.deframer.advance(len).unwrap();
                }
                Err(ending) => self.connection.end(ending),
            }
        }
        events
    }

    fn only_call(&mut self, bytes: &[u8]) -> IncomingCall<Fake> {
        match <[_; 1]>::try_from(self.receive(bytes, 7)) {
            Ok([Event::Call(call)]) => call,
            _ => panic!("expected one call"),
        }
    }

    /// Takes `bytes` and then the end of the stream, and tells how the connection ended.
    fn ending_after(mut self, bytes: &[u8]) -> String {
        self.receive(bytes, 5);
        self.connection.end(self.deframer.advance(0).unwrap_err());
        let ending = self.connection.ending().unwrap();
        format!("{} {ending}", if ending.is_clean() { "clean:" } else { "error:" })
    }
}

fn frame(opcode: u64, sequence: u64, tag: u64, payload: impl Encode) -> Vec<u8> {
    let mut bytes = Vec::new();
    let size = 32 + sps::encoded_len(&payload) as u64;
    (size, opcode, sequence, tag, payload).encode(&mut |part| bytes.extend_from_slice(part));
    bytes
}

fn setup_frame() -> Vec<u8> {
    frame(0, 0, 0, ("triple", 4096u64, 0u64, [("name", TAG)]))
}

fn result_of(side: &mut Side, ticket: &mut Ticket) -> Poll<Result<Vec<u8>, String>> {
    let answer = side.connection.poll_result(ticket, None);
    answer.map(|answer| answer.map(|bytes| bytes.to_vec()).map_err(|error| error.to_string()))
}

#[test]
fn each_way_to_end_is_told_apart() {
    let (hangup, call) = (|status: Status<&str>| frame(1, 0, 0, status), frame(3, 0, 1, ()));
    let short = [&31u64.to_le_bytes()[..], &[0; 24]].concat();
    let endings = [
        (vec![], "clean: the peer closed the connection"),
        (hangup(Status(Ok(()))), "clean: the connection was hung up"),
        (frame(1, 0, 0, ()), "clean: the connection was hung up"),
        (hangup(Status(Err("a\nb"))), r"error: the peer hung up with an error: a\nb"),
        (frame(1, 0, 0, true), "error: a Hangup does not hold"),
        (call[..31].to_vec(), "error: the peer closed the connection inside a frame"),
        (frame(3, 0, 1, [0u8; 80])[..100].to_vec(), "error: the peer closed the connection inside"),
        (short, "error: a frame claims 31 bytes"),
        (frame(3, 0, 1, [0u8; 161]), "error: a frame claims 201 bytes, over the frame size limit"),
        (frame(0x103, 0, 1, ()), "error: a frame has the unknown opcode 259"),
        (setup_frame(), "error: a Setup came where none belongs"),
        (frame(2, 9, 0, ()), "error: a Result has the sequence number 9"),
        (call.repeat(2), "clean: the peer closed"),
        (call.repeat(3), "error: more calls are running at once than the concurrent call limit"),
    ];
    for (bytes, expected) in endings {
        let limits = Limits::new().max_frame_size(200).max_calls(2);
        let ending = Side::executor(limits).ending_after(&bytes);
        assert!(ending.starts_with(expected), "{ending}");
    }
}

#[test]
fn an_explicit_peer_owes_a_whole_hangup() {
    for (bytes, expected) in [
        (vec![], "error: the peer closed the connection without a Hangup"),
        (frame(1, 0, 0, ()), "error: a Hangup does not hold"),
        (frame(1, 0, 0, false), "clean:"),
    ] {
        let mut executor = Side::executor(Limits::new());
        executor.connection.expect_explicit_peer();
        assert!(executor.ending_after(&bytes).starts_with(expected));
    }
}

#[test]
fn a_controller_needs_one_well_formed_setup_first() {
    let fake = Fake::with_page_size(4096);
    let controller =
        || Side::new(&fake, Connection::controller(&fake, Limits::new()), Limits::new());
    for early in [frame(3, 0, 1, ()), frame(0, 0, 0, ("triple", 4097u64, 0u64, 0u64))] {
        assert!(controller().ending_after(&early).contains("not a well-formed Setup"));
    }
    assert!(controller().ending_after(&setup_frame().repeat(2)).contains("where none belongs"));

    let [Event::Setup(bytes)] = &controller().receive(&setup_frame(), 3)[..] else { panic!() };
    let setup: Setup = sps::decode(bytes).unwrap();
    assert_eq!((setup.triple, setup.page_size), ("triple", 4096));
    assert!(setup.symbols.eq([(&b"name"[..], TAG)]));
}

#[test]
fn a_failure_is_sent_in_the_form_that_the_peer_can_read() {
    let fake = Fake::with_page_size(4096);
    let answer = |explicit: bool, failure: fn(Text<Fake>) -> ReplyError<Fake>| {
        let mut executor = Side::executor(Limits::new());
        if explicit {
            executor.connection.expect_explicit_peer();
        }
        let call = executor.only_call(&frame(3, 5, 1, ()));
        executor.connection.finish_call(call, &Err(failure(Text::new(&fake, "no"))));
        (executor.connection.take_output().to_vec(), executor.connection.ending().is_some())
    };
    assert_eq!(answer(false, ReplyError::Other), (frame(2, 5, 0, ()), false));
    assert_eq!(answer(false, ReplyError::OfVoidFunction), (vec![], true));
    assert_eq!(answer(true, ReplyError::OfVoidFunction), (frame(2, 5, 1, "no"), false));
}

#[test]
fn a_result_over_the_frame_size_limit_fails_its_call_alone() {
    let mut executor = Side::executor(Limits::new().max_frame_size(100));
    for (len, sent) in [(68, 100), (69, 32)] {
        let call = executor.only_call(&frame(3, 5, 1, ()));
        let reply = Bytes::copy_of(&Fake::with_page_size(4096), &vec![0; len]).unwrap();
        executor.connection.finish_call(call, &Ok(reply));
        assert_eq!(executor.connection.take_output().len(), sent);
    }
    assert!(executor.connection.ending().is_none());
}

#[test]
fn at_the_end_answered_calls_keep_their_results_and_the_others_fail() {
    let mut side = Side::executor(Limits::new().max_frame_size(100));
    let mut tickets = [(); 4].map(|()| side.connection.begin_call(TAG, b"").unwrap());
    assert!(matches!(side.connection.begin_call(TAG, &[0; 69]), Err(CallError::TooLong { .. })));

    let results = [frame(2, 1, 1, "refused"), frame(2, 0, 0, 7u8), frame(2, 2, 1, ())];
    side.receive(&[&results.concat()[..], &frame(2, 3, 2, ())].concat(), 100);

    let ended = "no result came, because a Result is of the unknown kind 2";
    let expected =
        [Ok(vec![7]), Err("refused"), Err("the peer's error cannot be decoded"), Err(ended)];
    for (ticket, expected) in tickets.iter_mut().zip(expected) {
        assert_eq!(result_of(&mut side, ticket), Poll::Ready(expected.map_err(String::from)));
    }
    assert_eq!(side.connection.begin_call(TAG, b"").unwrap_err().to_string(), ended);
}

proptest! {
    #![proptest_config(seeded(96))]

    /// Calls of any size are begun, answered and forgotten in any order, over reads of any size.
    #[test]
    fn results_find_their_calls_and_numbers_are_reused(
        steps in prop::collection::vec((0..3u8, any::<prop::sample::Index>(), 0..150usize), 1..80),
        step in 1..200usize,
    ) {
        let (fake, limits) = (Fake::with_page_size(4096), Limits::new());
        let mut caller = Side::new(&fake, Connection::controller(&fake, limits), limits);
        let mut callee = Side::new(&fake, Connection::executor(&fake, limits), limits);
        caller.receive(&setup_frame(), step);
        let (mut open, mut most_open) = (Vec::new(), 0);
        for (serial, (operation, pick, len)) in steps.into_iter().enumerate() {
            if operation == 0 || open.is_empty() {
                let args = vec![serial as u8; len];
                let ticket = caller.connection.begin_call(TAG, &args).unwrap();
                most_open = most_open.max(open.len() + 1);
                prop_assert!(ticket.0.map(u64::from).unwrap() < most_open as u64);
                let call = callee.only_call(&caller.connection.take_output());
                open.push((ticket, call, args));
                continue;
            }
            let (mut ticket, call, args) = open.swap_remove(pick.index(open.len()));
            prop_assert_eq!(result_of(&mut caller, &mut ticket), Poll::Pending);
            let echo = Ok(Bytes::copy_of(&fake, call.args()).unwrap());
            callee.connection.finish_call(call, &echo);
            let result = callee.connection.take_output();
            if operation == 1 {
                caller.connection.forget(ticket);
                caller.receive(&result, step);
            } else {
                caller.receive(&result, step);
                prop_assert_eq!(result_of(&mut caller, &mut ticket), Poll::Ready(Ok(args)));
            }
            prop_assert_eq!(callee.connection.running_calls(), open.len());
        }
        prop_assert!(caller.connection.ending().is_none());
        drop((caller, callee, open));
        fake.assert_nothing_held();
    }
}

/// A service that publishes these names, and fails its shutdown with the first.
struct Named(&'static [&'static str]);

impl Service<Fake> for Named {
    fn publish(&self, to: &mut Publisher<'_, Self, Fake>) -> Result<(), PublishError<Fake>> {
        self.0.iter().try_for_each(|name| to.function(name, |this, call| call.reply(this.0[0])))
    }

    fn shutdown(&self, _: &Shutdown<'_, Fake>) -> Result<(), Text<Fake>> {
        Err(Text::new(&Fake::with_page_size(4096), self.0[0]))
    }
}

/// A controller that is given each write, and says what to send back.
struct Scripted<F>(F, VecDeque<u8>);

impl<F: FnMut(&[u8]) -> Vec<u8>> Channel for Scripted<F> {
    type Error = Infallible;

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Infallible> {
        Ok(std::io::Read::read(&mut self.1, buffer).unwrap())
    }

    fn write_all(&mut self, bytes: &[u8]) -> Result<(), Infallible> {
        self.1.extend((self.0)(bytes));
        Ok(())
    }
}

fn serve(services: Services<Fake>, script: impl FnMut(&[u8]) -> Vec<u8>) -> Outcome<Fake> {
    let channel = Scripted(script, VecDeque::new());
    // SAFETY: the scripts call only services, and the fake runs no code.
    unsafe { services.serve("triple", channel, Limits::new()) }.unwrap()
}

fn symbols_in(setup_frame: &[u8]) -> Vec<(String, u64)> {
    let symbols = sps::decode::<Setup>(&setup_frame[32..]).unwrap().symbols;
    symbols.map(|(name, addr)| (String::from_utf8_lossy(name).into(), addr.get())).collect()
}

#[test]
fn a_service_with_a_taken_name_adds_nothing_and_the_rest_shut_down_in_reverse() {
    let fake = Fake::with_page_size(4096);
    let mut services = Services::new(&fake);
    services.add_service(Named(&["first"])).unwrap();
    let refusal = services.add_service(Named(&["fresh", "first"])).unwrap_err().to_string();
    assert_eq!(refusal, "the bootstrap name first is already taken");
    services.add_service(Named(&["fresh"])).unwrap();
    services.add_value("first", b"a value may share a symbol's name").unwrap();
    assert!(services.add_value("first", b"").is_err());
    assert!(services.add_symbol("__llvm_orc_SimpleRemoteEPC_dispatch_fn", TAG).is_err());

    let mut names = Vec::new();
    let outcome = serve(services, |setup| {
        names.extend(symbols_in(setup).into_iter().map(|(name, _)| name).take(3));
        Vec::new()
    });

    assert_eq!(names, ["first", "fresh", "__llvm_orc_SimpleRemoteEPC_dispatch_ctx"]);
    assert_eq!(outcome.to_string(), "the peer closed the connection; at shutdown: fresh; first");
    drop(outcome);
    fake.assert_nothing_held();
}

#[test]
fn calls_nest_on_one_thread_and_fail_when_the_controller_goes() {
    let (mut services, reports) =
        (Services::new(&Fake::with_page_size(4096)), Arc::new(Mutex::new(Vec::new())));
    let heard = Arc::clone(&reports);
    services.set_reporter(move |error| heard.lock().unwrap().push(error.to_string())).unwrap();
    let relay = |call: Call<'_, Fake>| {
        call.controller().call(TAG, &[call.args()?]).map_err(|error| call.error(error))
    };
    services.add_function("relay", relay).unwrap();

    let (mut relay, mut written) = (0, Vec::new());
    let outcome = serve(services, |bytes| {
        written.push(bytes.to_vec());
        match written.len() {
            1 => {
                relay = symbols_in(bytes)[0].1;
                frame(3, 10, relay, b'a')
            }
            2 => frame(3, 11, relay, b'b'),
            // The outer call's answer comes while the inner one still waits.
            3 => [frame(2, 0, 0, b'A'), frame(2, 1, 0, b'B')].concat(),
            5 => frame(3, 12, relay, b'c'),
            _ => Vec::new(),
        }
    });

    let call = |sequence, byte: u8| frame(3, sequence, TAG.get(), byte);
    let (inner, outer, failed) =
        (frame(2, 11, 0, b'B'), frame(2, 10, 0, b'A'), frame(2, 12, 0, ()));
    assert_eq!(written[1..], [call(0, b'a'), call(1, b'b'), inner, outer, call(0, b'c'), failed]);
    assert!(outcome.is_clean());
    let report = "a call of relay failed: no result came, because the peer closed the connection";
    assert_eq!(*reports.lock().unwrap(), [report]);
}

#[test]
fn a_stalled_pool_grows_by_half_as_far_as_calls_are_waiting() {
    let call = |sequence| frame(3, sequence, TAG.get(), sequence);
    for (running, waiting, expected) in [(0, 9, 1), (3, 9, 1), (8, 9, 4), (8, 2, 2), (8, 0, 1)] {
        let (fake, limits) = (Fake::with_page_size(4096), Limits::new());
        let mut executor = Side::executor(limits);
        let _running = Vec::from_iter((1..=running).map(|it| executor.only_call(&call(it))));

        // Neither a result nor a call that lacks its last byte needs a worker.
        let mut input = frame(2, 1, 0, ());
        input.extend((0..=waiting).flat_map(|it| call(100 + it)));
        input.pop();
        let mut deframer = Deframer::new(&fake, 4096, limits).unwrap();
        deframer.space()[..input.len()].copy_from_slice(&input);
        deframer.advance(input.len()).unwrap();

        let pool = leader_follower::LeaderFollower::new(executor.connection, deframer);
        assert_eq!(pool.workers_needed(), expected, "{running} running, {waiting} waiting");
    }
}
