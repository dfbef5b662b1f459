//! Programs that close, replace and count descriptors.

#![expect(unsafe_code, reason = "a child's descriptors are closed before it starts")]

use std::{fs, process::Command};

use jitport_tests::{
    harness::{Outcome, Trial},
    process::{Finished, run},
    tests,
    tools::Missing,
    workshop::Workshop,
};

use crate::host::Host;

const WAYS: [&str; 8] = [
    "closefrom",
    "close_range",
    "loop",
    "listed",
    "small_dup2",
    "every_dup2",
    "raw",
    "raw_with_stderr",
];

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![for WAYS => it_finishes_with_its_status, its_crash_is_reported];
    tests.extend(tests![for Host::OURS =>
        the_limits_still_hold,
        a_daemon_holds_nothing_up,
        its_files_get_the_numbers_that_they_get_natively,
    ]);
    tests.extend(tests![a_message_never_goes_to_a_file_that_took_the_place_of_standard_error,]);
    tests
}

/// Runs `closes.c`, and asserts that its files hold what it wrote and no more.
fn closing(host: Host, way: &str, configure: fn(&mut Command)) -> Result<Finished, Missing> {
    require_close_range()?;
    let workshop = Workshop::new();
    let mut command = host.command(&workshop, "closes.c", way)?;
    configure(&mut command);
    let finished = run(&mut command);
    finished.assert_stdout("5 5 5 5 5 5 5 5 ");
    for index in 0..8 {
        let content = fs::read(workshop.path().join(format!("file{index}"))).unwrap();
        let content = String::from_utf8_lossy(&content);
        assert!(content == "mine\n", "file {index} holds {content:?} after {finished}");
    }
    Ok(finished)
}

pub(crate) fn require_close_range() -> Outcome {
    // SAFETY: no descriptor has that number.
    let status = unsafe { libc::syscall(libc::SYS_close_range, u32::MAX, u32::MAX, 0) };
    (status == 0).then_some(()).ok_or_else(|| Missing::from_host("no close_range"))
}

fn it_finishes_with_its_status(way: &str) -> Outcome {
    for host in [Host::Native, Host::Jitlink, Host::Run] {
        closing(host, way, |_| {})?.assert_status(7).assert_quiet();
    }
    Ok(())
}

fn its_crash_is_reported(way: &str) -> Outcome {
    for host in Host::OURS {
        let finished = closing(host, way, |command| _ = command.env("END", "crash"))?;
        // The program is linked natively for its `syscall`, and so has the only standard error.
        if matches!((host, way), (Host::Run, "raw_with_stderr")) {
            finished.assert_quiet();
            continue;
        }
        finished
            .assert_complained_of("jitport: SIGSEGV at address 0x8 in ")
            .assert_complained_of("\nbacktrace:");
    }
    Ok(())
}

fn the_limits_still_hold(host: Host) -> Outcome {
    closing(host, "raw", |it| _ = it.env("END", "hang").env("JITPORT_CALL_TIMEOUT", "2s"))?
        .assert_complained_of("call timeout of 2s");
    closing(host, "raw", |it| _ = it.env("END", "hoard").env("JITPORT_MAX_MEMORY", "128MiB"))?
        .assert_complained_of("memory limit");
    Ok(())
}

fn a_message_never_goes_to_a_file_that_took_the_place_of_standard_error() -> Outcome {
    closing(Host::Jitlink, "raw_with_stderr", |command| _ = command.env("END", "exit"))?
        .assert_complained_of("called exit(5)");
    Ok(())
}

fn its_files_get_the_numbers_that_they_get_natively(host: Host) -> Outcome {
    host.assert_as_native("numbers", || {})?;
    // SAFETY: the child does not need them.
    let close_two_streams = || unsafe { _ = (libc::close(0), libc::close(2)) };
    let native = host.assert_as_native("numbers", close_two_streams)?;
    assert!(native.stdout.starts_with("0 2 "), "{native}");
    Ok(())
}

/// The child lives until the test kills its group, so the run ends only if nothing waits for it.
fn a_daemon_holds_nothing_up(host: Host) -> Outcome {
    run(&mut host.command(&Workshop::new(), "surroundings.c", "daemon_child")?).assert_status(7);
    Ok(())
}
