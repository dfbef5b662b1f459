//! Programs that handle, block and inherit signals.

#![expect(unsafe_code, reason = "a child's signals are set before it starts")]

use std::{mem, process::Command, ptr};

use jitport_tests::{
    binaries,
    harness::{Outcome, Trial},
    process::run,
    sanitizer, tests,
    workshop::Workshop,
};
use rustix::process::Signal;

use crate::host::{Host, inheriting};

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![for Host::OURS =>
        a_handler_with_a_large_frame_has_room,
        no_thread_of_ours_takes_its_signals,
        its_children_die_of_sigpipe,
        it_starts_with_default_actions_and_nothing_blocked,
        an_inherited_mask_costs_no_report,
    ];
    tests.extend(tests![
        it_dies_of_sigpipe,
        it_finds_what_was_ignored_and_blocked_as_it_was,
        an_ignored_sigchld_hides_no_tool,
    ]);
    tests
}

fn block_everything() {
    // SAFETY: the set is filled before it is used.
    unsafe {
        let mut all = mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::sigprocmask(libc::SIG_BLOCK, &raw const all, ptr::null_mut());
    }
}

fn ignore_children_and_pipes() {
    // SAFETY: ignoring a signal is always sound.
    unsafe { _ = [libc::SIGCHLD, libc::SIGPIPE].map(|signal| libc::signal(signal, libc::SIG_IGN)) }
}

fn a_handler_with_a_large_frame_has_room(host: Host) -> Outcome {
    sanitizer::rule_out("its own signal stacks")?;
    for way in ["large_handler", "large_handler_on_thread"] {
        host.assert_as_native(way, || {})?.assert_stdout("1048576");
    }
    Ok(())
}

fn no_thread_of_ours_takes_its_signals(host: Host) -> Outcome {
    sanitizer::rule_out_thread("signals to arrive at once")?;
    host.assert_as_native("takes_its_signals", || {})?.assert_stdout("20");
    Ok(())
}

fn its_children_die_of_sigpipe(host: Host) -> Outcome {
    host.assert_as_native("pipeline", || {})?.assert_stdout("0");
    Ok(())
}

fn it_starts_with_default_actions_and_nothing_blocked(host: Host) -> Outcome {
    host.assert_as_native("dispositions", || {})?.assert_status(7);
    Ok(())
}

fn an_inherited_mask_costs_no_report(host: Host) -> Outcome {
    let workshop = Workshop::new();
    run(inheriting(&mut host.command(&workshop, "surroundings.c", "crash")?, block_everything))
        .assert_complained_of("jitport: SIGSEGV at address 0x8 in ");
    Ok(())
}

fn it_dies_of_sigpipe() -> Outcome {
    Host::Run.assert_as_native("broken_pipe", || {})?.assert_killed_by(Signal::PIPE);
    Ok(())
}

fn it_finds_what_was_ignored_and_blocked_as_it_was() -> Outcome {
    for inherit in [block_everything, ignore_children_and_pipes] {
        let native = Host::Run.assert_as_native("dispositions", inherit)?;
        assert!(native.stdout.contains('1'), "{native}");
    }
    Ok(())
}

fn an_ignored_sigchld_hides_no_tool() -> Outcome {
    jitport_tests::tools::orc_runtime()?;
    let mut doctor = Command::new(binaries::jitport());
    doctor.arg("doctor").env_remove("JITPORT_LLVM_BIN");
    let finished = run(inheriting(&mut doctor, ignore_children_and_pipes));
    assert!(finished.stdout.contains("jitport run uses"), "{finished}");
    Ok(())
}
