//! Calls overlap, nest and come in any size. A dispatcher that gets this wrong hangs here.

use std::{collections::HashSet, io::Write, thread, time::Duration};

use jitport_tests::{
    harness::{Outcome, Trial},
    process::wait_until,
    sanitizer, tests,
    tools::Missing,
};

use crate::controller::{Channel, Executor, Wrappers, frame::Frame};

pub(crate) fn tests() -> Vec<Trial> {
    tests![for Channel::ALL =>
        payloads_of_every_kind_pass_both_ways,
        any_sequence_number_is_echoed,
        a_frame_may_arrive_byte_by_byte,
        signals_do_not_disturb_a_transfer,
        a_call_can_wait_for_one_sent_in_the_same_write,
        a_call_can_wait_for_one_sent_later,
        a_result_is_not_held_behind_a_later_call,
        an_answer_is_not_held_behind_an_earlier_call,
        many_calls_can_block_at_once,
        calls_nest_100_deep,
        calls_nest_100_deep_from_other_threads,
        the_controller_may_answer_in_any_order,
        two_thousand_calls_can_be_in_flight,
        an_idle_executor_does_not_run,
        an_executor_that_awaits_the_controller_does_not_run,
    ]
}

fn start(channel: Channel) -> Result<(Executor, Wrappers), Missing> {
    let mut executor = Executor::start(channel);
    let wrappers = executor.load_wrappers()?;
    Ok((executor, wrappers))
}

/// Bytes whose period divides no buffer's size, so that a misplaced piece shows.
fn pattern(size: usize) -> Vec<u8> {
    (1..=251).cycle().take(size).collect()
}

/// Asserts that the next frames answer `calls` with their own arguments, in any order.
#[track_caller]
fn assert_echoed(executor: &mut Executor, calls: &[Frame]) {
    let echoes: Vec<_> = calls.iter().map(|call| call.result(&call.payload)).collect();
    assert_eq!(executor.receive_sorted(calls.len()), echoes);
}

/// A result of up to 8 bytes is held inline, and a larger one on the heap.
fn payloads_of_every_kind_pass_both_ways(channel: Channel) -> Outcome {
    let (mut executor, wrappers) = start(channel)?;
    for size in [0, 1, 8, 9, 4096, 65_536, 3 << 20, 2] {
        let bytes = pattern(size);
        assert!(executor.call_with_bytes(wrappers.echo, &bytes) == bytes, "{size} bytes changed");
        let relay = executor.start_relay(wrappers.relay, &bytes);
        executor.finish_relay(&relay, &bytes);
    }
    executor.close_cleanly();
    Ok(())
}

fn any_sequence_number_is_echoed(channel: Channel) -> Outcome {
    let (mut executor, wrappers) = start(channel)?;
    for sequence in [0, 0, u64::MAX, 1 << 32] {
        let call = Frame { sequence, ..executor.new_call(wrappers.echo, b"again") };
        executor.send([&call]);
        assert_echoed(&mut executor, &[call]);
    }
    executor.close_cleanly();
    Ok(())
}

fn a_frame_may_arrive_byte_by_byte(channel: Channel) -> Outcome {
    let (mut executor, wrappers) = start(channel)?;
    let call = executor.new_call(wrappers.echo, &pattern(20));
    for byte in call.to_bytes() {
        executor.send_bytes(&[byte]);
        // Gives the executor the chance to read each byte by itself. Nothing depends on it.
        thread::sleep(Duration::from_millis(1));
    }
    assert_echoed(&mut executor, &[call]);
    executor.close_cleanly();
    Ok(())
}

fn signals_do_not_disturb_a_transfer(channel: Channel) -> Outcome {
    let (mut executor, wrappers) = start(channel)?;
    executor.call_with_bytes(wrappers.toggle_interrupts, &[]);
    let call = executor.new_call(wrappers.echo, &pattern(4 << 20));
    // The pauses leave the executor blocked, first in a read and then in a write, as signals come.
    for piece in call.to_bytes().chunks(500_001) {
        executor.send_bytes(piece);
        thread::sleep(Duration::from_millis(10));
    }
    assert!(executor.receive() == call.result(&call.payload), "the payload changed");
    executor.call_with_bytes(wrappers.toggle_interrupts, &[]);
    executor.close_cleanly();
    Ok(())
}

fn a_call_can_wait_for_one_sent_in_the_same_write(channel: Channel) -> Outcome {
    let (mut executor, wrappers) = start(channel)?;
    let calls = [
        executor.new_call(wrappers.spin_until_flag, b"spun"),
        executor.new_call(wrappers.raise_flag, b""),
    ];
    executor.send(&calls);
    assert_echoed(&mut executor, &calls);
    executor.close_cleanly();
    Ok(())
}

fn a_call_can_wait_for_one_sent_later(channel: Channel) -> Outcome {
    let (mut executor, wrappers) = start(channel)?;
    let waiting = executor.new_call(wrappers.spin_until_flag, b"spun");
    executor.send([&waiting]);
    executor.assert_works();

    let raise = executor.new_call(wrappers.raise_flag, b"");
    executor.send([&raise]);
    assert_echoed(&mut executor, &[waiting, raise]);
    executor.close_cleanly();
    Ok(())
}

fn a_result_is_not_held_behind_a_later_call(channel: Channel) -> Outcome {
    let (mut executor, wrappers) = start(channel)?;
    let quick = executor.new_call(wrappers.echo, b"quick");
    let blocked = executor.new_call(wrappers.sleep_until_flag, b"blocked");
    executor.send([&quick, &blocked]);
    assert_echoed(&mut executor, &[quick]);

    let raise = executor.new_call(wrappers.raise_flag, b"");
    executor.send([&raise]);
    assert_echoed(&mut executor, &[blocked, raise]);
    executor.close_cleanly();
    Ok(())
}

fn an_answer_is_not_held_behind_an_earlier_call(channel: Channel) -> Outcome {
    let (mut executor, wrappers) = start(channel)?;
    let (ours, theirs) = executor.start_relay(wrappers.relay, b"question");
    let blocked = executor.new_call(wrappers.sleep_until_flag, b"blocked");
    executor.send([&blocked, &theirs.result(b"answer")]);
    assert_eq!(executor.receive(), ours.result(b"answer"));

    let raise = executor.new_call(wrappers.raise_flag, b"");
    executor.send([&raise]);
    assert_echoed(&mut executor, &[blocked, raise]);
    executor.close_cleanly();
    Ok(())
}

fn many_calls_can_block_at_once(channel: Channel) -> Outcome {
    let (mut executor, wrappers) = start(channel)?;
    let mut calls: Vec<_> =
        (0..100).map(|n| executor.new_call(wrappers.sleep_until_flag, &[n])).collect();
    calls.push(executor.new_call(wrappers.raise_flag, b""));
    executor.send(&calls);
    assert_echoed(&mut executor, &calls);
    executor.close_cleanly();
    Ok(())
}

/// Opens 100 relays, each inside the last, and answers them in the order given.
fn nest(mut executor: Executor, relay: u64, order: impl Iterator<Item = u8>) {
    let pending: Vec<_> = (0..100).map(|depth| executor.start_relay(relay, &[depth])).collect();
    let numbers: HashSet<_> = pending.iter().map(|(_, theirs)| theirs.sequence).collect();
    assert_eq!(numbers.len(), pending.len(), "pending calls share a sequence number");
    executor.assert_works();

    for depth in order {
        executor.finish_relay(&pending[usize::from(depth)], &[depth, depth]);
    }
    executor.close_cleanly();
}

fn calls_nest_100_deep(channel: Channel) -> Outcome {
    let (executor, wrappers) = start(channel)?;
    nest(executor, wrappers.relay, (0..100).rev());
    Ok(())
}

fn calls_nest_100_deep_from_other_threads(channel: Channel) -> Outcome {
    let (executor, wrappers) = start(channel)?;
    nest(executor, wrappers.relay_from_new_thread, (0..100).rev());
    Ok(())
}

fn the_controller_may_answer_in_any_order(channel: Channel) -> Outcome {
    let (executor, wrappers) = start(channel)?;
    nest(executor, wrappers.relay, (0..100).step_by(2).chain((1..100).step_by(2)));
    Ok(())
}

fn two_thousand_calls_can_be_in_flight(channel: Channel) -> Outcome {
    let (mut executor, wrappers) = start(channel)?;
    let calls: Vec<_> =
        (0..2000).map(|n| executor.new_call(wrappers.echo, &pattern(n % 300))).collect();
    let bytes: Vec<_> = calls.iter().flat_map(Frame::to_bytes).collect();

    let mut input = executor.second_input();
    let sender = thread::spawn(move || input.write_all(&bytes));
    assert_echoed(&mut executor, &calls);
    sender.join().unwrap().unwrap();
    executor.close_cleanly();
    Ok(())
}

/// Waits for a whole second in which every thread sleeps and none wakes.
#[track_caller]
fn assert_comes_to_rest(executor: &Executor) {
    wait_until("the executor rests", || {
        let before = executor.activity();
        thread::sleep(Duration::from_secs(1));
        before.iter().all(|thread| thread.asleep) && executor.activity() == before
    });
}

fn an_idle_executor_does_not_run(channel: Channel) -> Outcome {
    sanitizer::rule_out_thread("no thread but the executor's")?;
    let mut executor = Executor::start(channel);
    executor.assert_works();
    assert_comes_to_rest(&executor);
    executor.assert_works();
    executor.close_cleanly();
    Ok(())
}

fn an_executor_that_awaits_the_controller_does_not_run(channel: Channel) -> Outcome {
    sanitizer::rule_out_thread("no thread but the executor's")?;
    let (mut executor, wrappers) = start(channel)?;
    let relay = executor.start_relay(wrappers.relay, b"take your time");
    assert_comes_to_rest(&executor);
    executor.finish_relay(&relay, b"done");
    executor.close_cleanly();
    Ok(())
}
