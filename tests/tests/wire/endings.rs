//! Every way for a connection to end, and what the executor then says and returns.

use jitport_tests::{
    emulator,
    harness::{Outcome, Trial},
    tests,
};

use crate::controller::{
    Channel, Executor, UNMAPPED,
    frame::{CALL, Frame, HANGUP, HEADER_SIZE, RESULT, SETUP},
    requests::{PAGE, RUN_AS_VOID, access},
    sps::encode,
};

pub(crate) fn tests() -> Vec<Trial> {
    tests![for Channel::ALL =>
        a_close_between_frames_is_clean,
        a_close_with_a_result_unread_is_clean,
        a_hangup_with_success_is_clean,
        a_hangup_with_no_payload_is_clean,
        a_hangup_with_an_error_is_reported,
        a_size_below_the_headers_is_fatal,
        a_size_above_1_gib_is_fatal,
        a_close_inside_a_frame_is_fatal,
        an_unknown_opcode_is_fatal,
        a_setup_from_the_controller_is_fatal,
        a_result_with_no_call_is_fatal,
        a_second_result_for_one_call_is_fatal,
        a_write_to_unmapped_memory_is_fatal,
        a_write_to_code_is_fatal,
        a_write_that_is_cut_short_is_fatal,
        a_close_fails_calls_to_the_controller,
        a_call_that_never_returns_cannot_keep_the_executor_alive,
    ]
}

/// Asserts that `bytes` alone end the connection, with no close to help.
#[track_caller]
fn assert_fatal(mut executor: Executor, bytes: &[u8]) {
    executor.send_bytes(bytes);
    executor.wait().assert_status(1).assert_complained();
}

fn header(size: u64, opcode: u64) -> Vec<u8> {
    encode((size, opcode, 0u64, 0u64))
}

fn a_close_between_frames_is_clean(channel: Channel) -> Outcome {
    Executor::start(channel).close().assert_status(0).assert_quiet().assert_stdout("");
    Ok(())
}

/// LLVM 22 does this. On a socket the executor then sees a reset, not an end of file.
fn a_close_with_a_result_unread_is_clean(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let base = executor.reserve(PAGE).unwrap();
    executor.assert_runs_code_at(base, 42);
    let call = executor.new_call(executor.symbol(RUN_AS_VOID), &encode(base));
    executor.send([&call]);
    executor.wait_for_output();
    executor.close_cleanly();
    Ok(())
}

fn a_hangup_with_success_is_clean(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    executor.send([&Frame::bare(HANGUP, &[0])]);
    executor.wait().assert_status(0).assert_quiet();
    Ok(())
}

fn a_hangup_with_no_payload_is_clean(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    executor.send([&Frame::bare(HANGUP, &[])]);
    executor.wait().assert_status(0).assert_quiet();
    Ok(())
}

fn a_hangup_with_an_error_is_reported(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    executor.send([&Frame::bare(HANGUP, &encode((true, "the linker gave up")))]);
    executor.wait().assert_status(1).assert_complained_of("the linker gave up");
    Ok(())
}

fn a_size_below_the_headers_is_fatal(channel: Channel) -> Outcome {
    for size in [0, HEADER_SIZE - 1] {
        assert_fatal(Executor::start(channel), &header(size, CALL));
    }
    Ok(())
}

fn a_size_above_1_gib_is_fatal(channel: Channel) -> Outcome {
    for size in [(1 << 30) + HEADER_SIZE + 1, (1 << 32) + HEADER_SIZE, u64::MAX] {
        assert_fatal(Executor::start(channel), &header(size, CALL));
    }
    Ok(())
}

fn a_close_inside_a_frame_is_fatal(channel: Channel) -> Outcome {
    let frame = Frame::bare(CALL, &[0; 8]).to_bytes();
    for length in [1, 31, 32, 39] {
        let mut executor = Executor::start(channel);
        executor.send_bytes(&frame[..length]);
        executor.close().assert_status(1).assert_complained();
    }
    Ok(())
}

fn an_unknown_opcode_is_fatal(channel: Channel) -> Outcome {
    // The last two pass for a call in an executor that narrows the word before it checks.
    for opcode in [4, u64::MAX, 0x100 + CALL, (1 << 32) + CALL] {
        assert_fatal(Executor::start(channel), &header(HEADER_SIZE, opcode));
    }
    Ok(())
}

fn a_setup_from_the_controller_is_fatal(channel: Channel) -> Outcome {
    let well_formed = encode(("x86_64-pc-linux-gnu", PAGE, 0u64, 0u64));
    assert_fatal(Executor::start(channel), &Frame::bare(SETUP, &well_formed).to_bytes());
    Ok(())
}

fn a_result_with_no_call_is_fatal(channel: Channel) -> Outcome {
    for sequence in [0, u64::MAX] {
        let result = Frame { sequence, ..Frame::bare(RESULT, &[]) };
        assert_fatal(Executor::start(channel), &result.to_bytes());
    }
    Ok(())
}

fn a_second_result_for_one_call_is_fatal(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let wrappers = executor.load_wrappers()?;
    let relay = executor.start_relay(wrappers.relay, b"once");
    executor.finish_relay(&relay, b"first");
    assert_fatal(executor, &relay.1.result(b"second").to_bytes());
    Ok(())
}

/// A write returns nothing, so its failure would look just like its success.
fn a_write_to_unmapped_memory_is_fatal(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let write = executor.symbol(&access("write_buffers"));
    let call = executor.new_call(write, &encode([(UNMAPPED, b"lost")]));
    assert_fatal(executor, &call.to_bytes());
    Ok(())
}

fn a_write_that_is_cut_short_is_fatal(channel: Channel) -> Outcome {
    for kind in ["uint8s", "uint16s", "uint32s", "uint64s", "pointers", "buffers"] {
        for len in [4, 16] {
            let mut executor = Executor::start(channel);
            let write = executor.symbol(&access(&format!("write_{kind}")));
            let arguments = encode((1u64, executor.reserve(PAGE).unwrap()));
            let call = executor.new_call(write, &arguments[..len]);
            executor.send([&call]);
            assert!(executor.receive_to_end().iter().all(|frame| frame.opcode != RESULT));
            executor.wait().assert_status(1).assert_complained_of("end too soon");
        }
    }
    Ok(())
}

fn a_write_to_code_is_fatal(channel: Channel) -> Outcome {
    emulator::rule_out("the kernel to tell what may be accessed")?;
    let mut executor = Executor::start(channel);
    let code = executor.reserve(PAGE).unwrap();
    executor.assert_runs_code_at(code, 42);
    let write = executor.symbol(&access("write_uint64s"));
    let call = executor.new_call(write, &encode([(code, 0u64)]));
    assert_fatal(executor, &call.to_bytes());
    Ok(())
}

/// The first of the two calls is pending at the close, and the second is made after it.
fn a_close_fails_calls_to_the_controller(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let wrappers = executor.load_wrappers()?;
    executor.start_relay(wrappers.relay_twice_and_report, b"anyone there?");
    executor.close().assert_stdout("failed;failed;").assert_status(0);
    Ok(())
}

fn a_call_that_never_returns_cannot_keep_the_executor_alive(channel: Channel) -> Outcome {
    let mut executor = Executor::start(channel);
    let wrappers = executor.load_wrappers()?;
    let endless = executor.new_call(wrappers.sleep_until_flag, &[]);
    executor.send([&endless]);
    executor.assert_works();
    executor.close().assert_failure().assert_complained();
    Ok(())
}
