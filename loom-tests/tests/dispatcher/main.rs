//! The leader/follower dispatcher, with the core's policy and pending calls. The shipped file is
//! compiled here with loom's threads in the place of its own. A lost wake-up is a deadlock.

#[allow(dead_code, reason = "the models need only part of it")]
#[path = "../../../std-shell/src/dispatch/endpoint.rs"]
mod endpoint;
mod peer;
mod threads;

use std::cell::Cell;
use std::sync::Arc;
use std::task::Wake;
use std::time::Duration;

use jitport::{Addr, Os, Transport};
use jitport_core::connection::{
    CallError, Connection, Ending, IncomingCall, Limits, Peer, Reply, sps,
};
use loom::sync::Notify;
use loom::thread;

use endpoint::{Endpoint, Handler};
use peer::{CALL, Frame, RESULT, ScriptedPeer, Wire};
use threads::{model, pass_time};

const ECHO: u64 = 1;
/// Blocks, for two of the supervisor's intervals and then until the peer has heard a word from 10 up.
const BLOCK: u64 = 2;
/// Calls the peer, and returns its answer.
const CALL_BACK: u64 = 3;
/// Returns how many times this thread has run it.
const COUNT: u64 = 4;

const FOR_EVER: Duration = Duration::MAX;

struct Functions(ScriptedPeer);

impl Handler for Functions {
    fn serve(endpoint: &Endpoint<Self>, call: &IncomingCall<Os>) -> Reply<Os> {
        let word: u64 = sps::decode(call.args())?;
        if call.function().get() == BLOCK {
            pass_time(2);
            drop(
                endpoint.handler.0.wait_until(|wire| wire.heard.iter().any(|frame| frame[3] >= 10)),
            );
        }
        if call.function().get() == COUNT {
            loom::thread_local!(static CALLS: Cell<u64> = Cell::new(0));
            // It is slow, so the supervisor may start another leader.
            pass_time(word as usize);
            return Ok(sps::encode(&Os, &CALLS.with(|calls| calls.replace(calls.get() + 1) + 1))?);
        }
        let called_back = (call.function().get() == CALL_BACK).then(|| ask(endpoint, word));
        Ok(sps::encode(&Os, &called_back.map_or(word, Result::unwrap))?)
    }
}

fn connect(sent: &[Frame], script: fn(&mut Wire)) -> (Arc<Endpoint<Functions>>, ScriptedPeer) {
    let peer = ScriptedPeer::new(script);
    peer.with(|wire| sent.iter().for_each(|&frame| wire.send(frame)));
    let (transport, handler) = (Box::new(peer.clone()), Functions(peer.clone()));
    (Endpoint::new(Connection::executor, Limits::new(), transport, handler).unwrap(), peer)
}

fn ask(endpoint: &Endpoint<Functions>, word: u64) -> Result<u64, CallError<Os>> {
    endpoint.call(Addr::new(9), &word.to_le_bytes()).map(|bytes| sps::decode(&bytes).unwrap())
}

fn serve_to_the_end(endpoint: &Endpoint<Functions>) {
    endpoint.read_first_call();
    assert!(matches!(endpoint.supervise(), Ending::Closed));
    assert_eq!(endpoint.drain(FOR_EVER), 0);
}

fn close_after_two(wire: &mut Wire) {
    wire.closed = wire.heard.len() == 2;
}

#[test]
fn a_call_buffered_behind_one_that_blocks_is_handed_over() {
    model(|| {
        let (endpoint, peer) =
            connect(&[[CALL, 0, BLOCK, 10], [CALL, 1, ECHO, 11]], close_after_two);
        serve_to_the_end(&endpoint);
        assert_eq!(peer.heard(), [[RESULT, 1, 0, 11], [RESULT, 0, 0, 10]]);
    });
}

#[test]
fn a_result_gathered_before_a_call_that_blocks_is_written() {
    model(|| {
        let (endpoint, peer) =
            connect(&[[CALL, 0, ECHO, 10], [CALL, 1, BLOCK, 11]], close_after_two);
        serve_to_the_end(&endpoint);
        assert_eq!(peer.heard(), [[RESULT, 0, 0, 10], [RESULT, 1, 0, 11]]);
    });
}

#[test]
fn a_supervisor_that_falls_asleep_as_a_call_arrives_still_hands_over() {
    model(|| {
        let (endpoint, peer) =
            connect(&[[CALL, 2, ECHO, 9]], |wire| wire.closed = wire.heard.len() == 3);
        let late = peer.clone();
        let sender = thread::spawn(move || {
            drop(late.wait_until(|wire| wire.heard.len() == 1));
            pass_time(2);
            late.with(|wire| [[CALL, 0, BLOCK, 10], [CALL, 1, ECHO, 11]].map(|it| wire.send(it)));
        });
        serve_to_the_end(&endpoint);
        sender.join().unwrap();
        assert_eq!(peer.heard()[1..], [[RESULT, 1, 0, 11], [RESULT, 0, 0, 10]]);
    });
}

#[test]
fn calls_that_follow_each_other_run_on_one_thread() {
    model(|| {
        let (endpoint, peer) = connect(&[[CALL, 0, COUNT, 2]], |wire| match wire.heard.len() {
            1 => wire.send([CALL, 1, COUNT, 0]),
            _ => wire.closed = true,
        });
        serve_to_the_end(&endpoint);
        assert_eq!(peer.heard(), [[RESULT, 0, 0, 1], [RESULT, 1, 0, 2]]);
    });
}

#[test]
fn calls_nest_without_waiting_for_the_supervisor() {
    model(|| {
        let (endpoint, peer) =
            connect(&[[CALL, 5, CALL_BACK, 10]], |wire| match wire.heard.len() {
                1 => wire.send([CALL, 6, ECHO, 11]),
                2 => wire.send([RESULT, 0, 0, 12]),
                _ => wire.closed = true,
            });
        serve_to_the_end(&endpoint);
        assert_eq!(peer.heard(), [[CALL, 0, 9, 10], [RESULT, 6, 0, 11], [RESULT, 5, 0, 12]]);
    });
}

#[test]
fn two_callers_get_their_own_results_whoever_reads_them() {
    model(|| {
        let (endpoint, peer) = connect(&[], |wire| {
            if let [first, second] = wire.heard[..] {
                for [_, sequence, _, word] in [second, first] {
                    wire.send([RESULT, sequence, 0, word + 100]);
                }
            }
        });
        let other = Arc::clone(&endpoint);
        let other = thread::spawn(move || ask(&other, 1).unwrap());
        assert_eq!(ask(&endpoint, 2).unwrap(), 102);
        assert_eq!(other.join().unwrap(), 101);
        peer.interrupt();
    });
}

#[test]
fn an_awaited_result_is_read_although_the_caller_that_was_leading_has_gone() {
    model(|| {
        let (endpoint, peer) = connect(&[], |wire| {
            if let [first, second] = wire.heard[..] {
                let [awaited, waited] =
                    if first[3] == 1 { [first, second] } else { [second, first] };
                for [_, sequence, _, word] in [waited, awaited] {
                    wire.send([RESULT, sequence, 0, word]);
                }
            }
        });
        let other = Arc::clone(&endpoint);
        let other = thread::spawn(move || ask(&other, 2).unwrap());

        let begin = |it: &mut Connection<Os>| it.begin_call(Addr::new(9), &1u64.to_le_bytes());
        let (mut ticket, woken) = (endpoint.send(begin).unwrap(), Arc::new(Woken(Notify::new())));
        endpoint.begin_awaiting();
        if endpoint.poll(&mut ticket, &Arc::clone(&woken).into()).is_pending() {
            woken.0.wait();
        }
        endpoint.end_awaiting();
        assert_eq!(other.join().unwrap(), 2);
        peer.interrupt();
    });
}

struct Woken(Notify);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

#[test]
fn calls_that_race_the_end_fail_and_never_hang() {
    model(|| {
        let (endpoint, peer) = connect(&[], |_| ());
        let callers = [1, 2].map(|word| {
            let endpoint = Arc::clone(&endpoint);
            thread::spawn(move || ask(&endpoint, word))
        });
        peer.interrupt();
        for caller in callers {
            assert!(matches!(caller.join().unwrap(), Err(CallError::Ended(Ending::Closed))));
        }
    });
}

#[test]
fn shutdown_waits_for_a_running_call_and_for_its_result_to_be_written() {
    model(|| {
        let (endpoint, peer) = connect(&[[CALL, 0, ECHO, 10]], |_| ());
        let ender = Arc::clone(&endpoint);
        let ender = thread::spawn(move || {
            ender.update(|connection| {
                let taken_on = connection.running_calls() + connection.output_len() > 0;
                connection.end(Ending::Closed);
                taken_on
            })
        });
        serve_to_the_end(&endpoint);
        let heard = peer.heard();
        assert!(!ender.join().unwrap() || heard == [[RESULT, 0, 0, 10]]);
    });
}
