//! The executor's own limits and the system's, each of which must be named when it is met.

#![expect(unsafe_code, reason = "a limit is set between fork and exec")]

use std::{os::unix::process::CommandExt, process::Command};

use jitport_tests::{
    binaries, emulator,
    harness::{Outcome, Trial},
    process::wait_until,
    sanitizer, tests,
    tools::Missing,
    workshop::Workshop,
};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::controller::{
    Channel, Executor,
    frame::{CALL, Frame},
    requests::*,
    sps::{Error, Expected, decode, encode},
};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        a_frame_may_be_as_long_as_the_limit_and_no_longer,
        memory_follows_the_bytes_received_and_not_the_size_claimed,
        one_call_too_many_ends_the_connection_and_gets_no_result,
        the_call_timeout_is_for_each_call_and_not_for_the_time_between,
        the_address_space_limit_is_named_by_a_reservation,
        the_address_space_limit_is_named_by_a_frame,
        the_address_space_limit_is_named_by_a_thread,
        the_file_size_limit_is_named,
        the_mapping_count_limit_is_named,
    ]
}

fn with_option(option: &str) -> Executor {
    let mut command = Command::new(binaries::executor());
    command.arg(option);
    Executor::start_from(command, Channel::Pipes)
}

fn limited(resource: Resource, bytes: u64) -> Command {
    let limit = Rlimit { current: Some(bytes), maximum: Some(bytes) };
    let mut command = Command::new(binaries::executor());
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(setrlimit(resource, limit)?)) };
    command
}

fn in_256_mib() -> Result<Executor, Missing> {
    emulator::rule_out("a limit on address space")?;
    sanitizer::rule_out("a limit on address space")?;
    Ok(Executor::start_from(limited(Resource::As, 256 << 20), Channel::Pipes))
}

fn header_claiming(size: u64) -> Vec<u8> {
    encode((size, CALL, 0u64, 0u64))
}

fn a_frame_may_be_as_long_as_the_limit_and_no_longer() -> Outcome {
    let mut executor = with_option("--max-frame-size=4KiB");
    let echo = executor.load_wrappers()?.echo;
    assert_eq!(executor.call_with_bytes(echo, &[7; 4096 - 32]), [7; 4096 - 32]);
    executor.send_bytes(&header_claiming(4097));
    executor.wait().assert_status(1).assert_complained_of("frame size limit of 4096");
    Ok(())
}

fn memory_follows_the_bytes_received_and_not_the_size_claimed() -> Outcome {
    for option in ["--log=off", "--log=debug"] {
        let mut executor = with_option(option);
        executor.send_bytes(&header_claiming(1 << 30));
        // More than the pipe holds, so the header has been read when this returns.
        executor.send_bytes(&vec![1; 4 << 20]);
        assert!(executor.resident_bytes() < 64 << 20, "{}", executor.resident_bytes());
        executor.close().assert_status(1).assert_complained_of("inside a frame");
    }
    Ok(())
}

fn one_call_too_many_ends_the_connection_and_gets_no_result() -> Outcome {
    let mut executor = with_option("--max-calls=3");
    let (wrappers, base) = (executor.load_wrappers()?, executor.reserve(PAGE).unwrap());
    for _ in 0..3 {
        executor.start_relay(wrappers.relay, b"pending");
    }
    let write = executor.new_call(executor.symbol(&access("write_uint8s")), &encode([(base, 1u8)]));
    executor.send([&write]);
    let last_frames: Vec<Frame> = executor.receive_to_end();
    assert!(last_frames.iter().all(|frame| frame.sequence != write.sequence), "{last_frames:?}");
    executor.wait().assert_status(1).assert_complained_of("concurrent call limit of 3");
    Ok(())
}

fn the_call_timeout_is_for_each_call_and_not_for_the_time_between() -> Outcome {
    let mut executor = with_option("--call-timeout=1500ms");
    let wrappers = executor.load_wrappers()?;
    std::thread::sleep(std::time::Duration::from_secs(2));
    executor.assert_works();
    let endless = executor.new_call(wrappers.sleep_until_flag, &[]);
    executor.send([&endless]);
    executor.assert_works();
    executor
        .wait()
        .assert_status(124)
        .assert_complained_of("call timeout of 1.5s")
        .assert_complained_of("sleep_until_flag+0x");
    Ok(())
}

fn the_address_space_limit_is_named_by_a_reservation() -> Outcome {
    let mut executor = in_256_mib()?;
    let shared: Expected<(u64, String)> =
        executor.call(SHARED_RESERVE, (executor.symbol(MAPPER), 1u64 << 30));
    for error in [executor.reserve(1 << 30).unwrap_err(), shared.unwrap_err()] {
        assert!(error.contains("address-space limit"), "{error}");
    }
    executor.assert_works();
    executor.close_cleanly();
    Ok(())
}

fn the_address_space_limit_is_named_by_a_frame() -> Outcome {
    let mut executor = in_256_mib()?;
    executor.send_bytes(&header_claiming(512 << 20));
    executor.wait().assert_status(1).assert_complained_of("address-space limit");
    Ok(())
}

fn the_address_space_limit_is_named_by_a_thread() -> Outcome {
    let mut executor = in_256_mib()?;
    let sleep = executor.load_wrappers()?.sleep_until_flag;
    let calls: Vec<_> = (0..64).map(|_| executor.new_call(sleep, &[])).collect();
    executor.send(&calls);
    executor
        .wait()
        .assert_status(1)
        .assert_complained_of("cannot start a thread")
        .assert_complained_of("address-space limit");
    Ok(())
}

fn the_file_size_limit_is_named() -> Outcome {
    let workshop = Workshop::new();
    let mut command = limited(Resource::Fsize, 16);
    command.env("JITDUMPDIR", workshop.path());
    let mut executor = Executor::start_from(command, Channel::Pipes);
    let shared: Expected<(u64, String)> =
        executor.call(SHARED_RESERVE, (executor.symbol(MAPPER), PAGE));
    let start = executor.exported("llvm_orc_registerJITLoaderPerfStart");
    let dump: Error = decode(&executor.call_with_bytes(start, b""));
    for error in [shared.unwrap_err(), dump.unwrap()] {
        assert!(error.contains("file-size limit"), "{error}");
    }
    executor.assert_works();
    executor.close_cleanly();
    Ok(())
}

fn the_mapping_count_limit_is_named() -> Outcome {
    emulator::rule_out("all the mappings of its process")?;
    sanitizer::rule_out("all the mappings of its process")?;
    let mut executor = Executor::start(Channel::Pipes);
    let habits = executor.load_habits()?;
    let base = executor.reserve(200 * PAGE).unwrap();
    // Starting up may add mappings of its own.
    wait_until("it rests", || executor.activity().iter().all(|thread| thread.asleep));
    if executor.run(habits.use_up_mappings) == 0 {
        return Err(Missing::from_host("vm.max_map_count is too high to reach"));
    }
    let stripe = |page| {
        (if page % 2 == 0 { READ } else { READ | WRITE }, base + page * PAGE, PAGE, &b""[..])
    };
    let stripes: Vec<Segment<'_>> = (0..200).map(stripe).collect();
    let error = executor.initialize(&stripes, &[]).unwrap_err();
    assert!(error.contains("vm.max_map_count"), "{error}");

    assert_eq!(executor.run(habits.give_mappings_back), 0);
    assert_eq!(executor.initialize(&stripes, &[]), Ok(base));
    executor.close_cleanly();
    Ok(())
}
