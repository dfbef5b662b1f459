//! The executor under the limits and policies of a hardened host.

#![expect(unsafe_code, reason = "a limit is set between fork and exec")]

use std::{os::unix::process::CommandExt, process::Command};

use jitport_tests::{
    binaries, emulator,
    harness::{Outcome, Trial},
    policy::deny_write_execute,
    sanitizer, tests,
};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::controller::{Channel, Executor, requests::*};

pub(crate) fn tests() -> Vec<Trial> {
    tests![for Channel::ALL =>
        it_works_in_256_mib_of_address_space,
        it_works_where_memory_may_not_become_executable,
    ]
}

fn it_works_in_256_mib_of_address_space(channel: Channel) -> Outcome {
    emulator::rule_out("a limit on address space")?;
    sanitizer::rule_out("a limit on address space")?;
    const LIMIT: Rlimit = Rlimit { current: Some(256 << 20), maximum: Some(256 << 20) };
    let mut command = Command::new(binaries::executor());
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(setrlimit(Resource::As, LIMIT)?)) };
    let mut executor = Executor::start_from(command, channel);

    executor.reserve(1 << 30).unwrap_err();
    for value in 0..100 {
        let base = executor.reserve(16 * PAGE).unwrap();
        executor.assert_runs_code_at(base, value);
    }
    // There is still room for libraries, and for the stacks of calls that overlap.
    let process = executor.open("").unwrap();
    executor.address_of(process, "__cxa_throw");
    let wrappers = executor.load_wrappers()?;
    let pending = [b"1", b"2", b"3"].map(|message| executor.start_relay(wrappers.relay, message));
    executor.assert_works();
    for relay in pending.iter().rev() {
        executor.finish_relay(relay, b"done");
    }
    executor.close_cleanly();
    Ok(())
}

fn it_works_where_memory_may_not_become_executable(channel: Channel) -> Outcome {
    let mut command = Command::new(binaries::executor());
    deny_write_execute(&mut command)?;
    let mut executor = Executor::start_from(command, channel);

    let code = executor.reserve(2 * PAGE).unwrap();
    let data = code + PAGE;
    for value in 1..=3 {
        let segments: [Segment<'_>; 2] =
            [(READ | EXECUTE, code, 12, &returning(value)), (READ | WRITE, data, 8, b"data")];
        assert_eq!(executor.initialize(&segments, &[]), Ok(code));
        assert_eq!(executor.run(code), value);
        executor.write(data, b"D");
        assert_eq!(executor.read(data, 4), b"Data");
        assert_eq!(executor.access_at(code), "r-x");
        assert!(!executor.mappings().contains(" rwx"));
        executor.deinitialize(&[code]).unwrap();
    }
    executor.release(&[code]).unwrap();
    executor.assert_works();
    executor.close_cleanly();
    Ok(())
}
