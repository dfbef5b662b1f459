//! The process that JIT'd code shares with the executor: its streams, threads and death.

use std::{path::Path, process::Command};

use jitport_tests::{
    binaries, emulator,
    harness::{Outcome, Trial},
    tests,
    tools::Missing,
    transcript::Transcript,
    workshop::Workshop,
};
use rustix::process::Signal;

use crate::controller::{
    Channel, Executor,
    requests::*,
    sps::{Expected, encode},
};

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        output_without_a_newline_is_there_when_the_call_returns,
        a_broken_pipe_kills_as_it_does_natively,
        signals_do_not_disturb_a_frame_in_tiny_pieces,
        the_programs_threads_end_in_every_way_and_leave_nothing,
        a_stuck_exit_handler_cannot_keep_it_alive,
        a_stuck_dealloc_action_cannot_keep_it_or_a_name_alive,
    ];
    tests.extend(tests![for ["store", "give_up", "trap", "overflow", "leave"] =>
        a_death_on_a_second_worker_is_reported_and_leaves_no_name,
    ]);
    tests.extend(tests![for Channel::ALL => the_channel_outlives_a_library_that_closes_it]);
    tests
}

fn output_without_a_newline_is_there_when_the_call_returns() -> Outcome {
    let mut command = Command::new(binaries::executor());
    let output = Transcript::of_stdout(&mut command);
    let mut executor = Executor::start_from(command, Channel::Pipes);
    let habits = executor.load_habits()?;
    executor.run(habits.print_with_printf);
    assert_eq!(output.text(), "x");
    executor.run(habits.print_with_cout);
    assert_eq!(output.text(), "xy");
    Ok(())
}

fn a_broken_pipe_kills_as_it_does_natively() -> Outcome {
    let mut executor = Executor::start(Channel::Pipes);
    let write = executor.load_habits()?.write_to_broken_pipe;
    let call = executor.new_call(executor.symbol(RUN_AS_VOID), &encode(write));
    executor.send([&call]);
    executor.wait().assert_killed_by(Signal::PIPE);
    Ok(())
}

fn the_channel_outlives_a_library_that_closes_it(channel: Channel) -> Outcome {
    emulator::rule_out("a thread with a descriptor table of its own")?;
    let (workshop, mut executor) = (Workshop::new(), Executor::start(channel));
    let library = workshop.shared_library("guest/calls.c")?;
    let library = executor.open(library.to_str().unwrap()).unwrap();
    let close_everything = executor.address_of(library, "close_everything");
    if executor.run(close_everything) != 0 {
        return Err(Missing::from_host("no close_range"));
    }
    executor.assert_works();
    assert_eq!(executor.run(close_everything), 0);
    executor.close_cleanly();
    Ok(())
}

fn signals_do_not_disturb_a_frame_in_tiny_pieces() -> Outcome {
    let mut executor = Executor::start(Channel::Pipes);
    let wrappers = executor.load_wrappers()?;
    executor.call_with_bytes(wrappers.toggle_interrupts, &[]);
    let mut random = fastrand::Rng::with_seed(21);
    let mut payload = vec![0; 4 << 20];
    random.fill(&mut payload);
    let call = executor.new_call(wrappers.echo, &payload);
    let mut rest = &call.to_bytes()[..];
    while let Some(piece) = rest.split_off(..random.usize(1..=7)) {
        executor.send_bytes(piece);
    }
    executor.send_bytes(rest);
    assert!(executor.receive() == call.result(&payload), "the payload changed");
    executor.call_with_bytes(wrappers.toggle_interrupts, &[]);
    executor.close_cleanly();
    Ok(())
}

/// JIT'd code gets the executor's `pthread_create`, which gives each thread a signal stack.
fn the_programs_threads_end_in_every_way_and_leave_nothing() -> Outcome {
    let mut executor = Executor::start(Channel::Pipes);
    let (habits, create) = (executor.load_habits()?, executor.exported("pthread_create"));
    executor.write(habits.argument, &encode(create));
    let before = executor.mappings().lines().count();
    assert_eq!(executor.run(habits.start_threads_with_argument), 100 * (5 + 5 + 1));
    assert!(executor.mappings().lines().count() < before + 30, "{}", executor.mappings());
    executor.close_cleanly();
    Ok(())
}

fn a_stuck_exit_handler_cannot_keep_it_alive() -> Outcome {
    let mut executor = Executor::start(Channel::Pipes);
    let habits = executor.load_habits()?;
    assert_eq!(executor.run(habits.linger_at_exit), 0);
    executor.close().assert_status(1).assert_complained_of("30s after the controller went");
    Ok(())
}

/// Reserves shared memory and leaves its name, as a controller that dies just then does.
fn unclaimed_name(executor: &mut Executor) -> (u64, String) {
    let reserved: Expected<(u64, String)> =
        executor.call(SHARED_RESERVE, (executor.symbol(MAPPER), PAGE));
    let (base, name) = reserved.unwrap();
    let path = format!("/dev/shm{name}");
    assert!(Path::new(&path).exists());
    (base, path)
}

#[track_caller]
fn assert_gone(path: &str) {
    assert!(std::fs::remove_file(path).is_err(), "{path} was left behind");
}

fn a_stuck_dealloc_action_cannot_keep_it_or_a_name_alive() -> Outcome {
    let mut executor = Executor::start(Channel::Pipes);
    let stuck: Action<'_> = (executor.load_wrappers()?.sleep_until_flag, b"");
    let (base, path) = unclaimed_name(&mut executor);
    let request = (executor.symbol(MAPPER), base, [(READ, base, PAGE)], [(NO_ACTION, stuck)]);
    assert_eq!(executor.call::<Expected<u64>>(SHARED_INITIALIZE, request), Ok(base));
    executor.close().assert_status(1).assert_complained_of("after the controller went");
    assert_gone(&path);
    Ok(())
}

fn a_death_on_a_second_worker_is_reported_and_leaves_no_name(way: &str) -> Outcome {
    let workshop = Workshop::new();
    let mut executor = Executor::start(Channel::Pipes);
    let faults = executor.open(workshop.shared_library("faults.c")?.to_str().unwrap()).unwrap();
    let (main, relay) = (executor.address_of(faults, "main"), executor.load_wrappers()?.relay);
    let (_, path) = unclaimed_name(&mut executor);
    executor.start_relay(relay, b"keeps the first worker");
    let call = executor.new_call(executor.symbol(RUN_AS_MAIN), &encode((main, [way])));
    executor.send([&call]);

    let finished = executor.wait();
    assert_gone(&path);
    let (signal, report) = match way {
        "store" => (Signal::SEGV, "jitport: SIGSEGV at address 0x8 in store+0x"),
        "give_up" => (Signal::ABORT, "jitport: SIGABRT in "),
        "trap" if cfg!(target_arch = "aarch64") => (Signal::TRAP, "jitport: SIGTRAP at address 0x"),
        "trap" => (Signal::ILL, "jitport: SIGILL at address 0x"),
        "overflow" => (Signal::SEGV, "jitport: stack overflow at address 0x"),
        _ => {
            finished.assert_status(3).assert_complained_of("called exit(3)");
            return Ok(());
        }
    };
    finished.assert_killed_by(signal).assert_complained_of(report);
    Ok(())
}
