//! Stock controllers that are further away, or that die.

use std::{
    path::Path,
    process::{Command, Stdio},
};

use jitport_tests::{
    binaries,
    harness::{Outcome, Trial},
    process::{Process, run, wait_until},
    tests,
    tools::{self, LLVM_JITLINK},
    transcript::Transcript,
    workshop::Workshop,
};
use rustix::process::{Pid, Signal, kill_process};

use crate::controller::{MemoryManager, in_our_executor, jitlink_through, option};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        a_program_runs_over_standard_input_and_output,
        a_program_runs_over_tcp,
        a_controller_killed_at_any_moment_leaves_nothing,
    ]
}

fn a_program_runs_over_standard_input_and_output() -> Outcome {
    let workshop = Workshop::new();
    let mut jitlink = jitlink_through("over_stdio.sh")?;
    jitlink.arg(option("--orc-runtime=", &tools::orc_runtime()?));
    let finished = run(jitlink.arg(workshop.object("returns_seven.c")?));
    finished.assert_status(7).assert_stdout("");
    assert_eq!(finished.stderr, in_our_executor("returning"));
    Ok(())
}

/// llvm-jitlink up to 22 hangs after the program, whatever the executor, so it is killed.
fn a_program_runs_over_tcp() -> Outcome {
    let workshop = Workshop::new();
    let (mut jitlink, program) = (LLVM_JITLINK.command()?, workshop.object("sections.c")?);
    let mut executor = Command::new(binaries::executor());
    let output = Transcript::of_stdout(executor.arg("listen=127.0.0.1:0"));
    let executor = Process::spawn(&mut executor);
    let address = output.line_after("listening on ");

    let jitlink =
        Process::spawn(jitlink.arg(format!("--oop-executor-connect={address}")).arg(program));
    output.line_after("total ");
    drop(jitlink);
    executor.finish();
    assert!(output.text().ends_with(&in_our_executor("total 42\n")), "{}", output.text());
    Ok(())
}

/// A moment is a number of messages, so that a slow machine covers the same ground.
fn a_controller_killed_at_any_moment_leaves_nothing() -> Outcome {
    let workshop = Workshop::new();
    let [program, lazy] =
        [workshop.object("calls_arithmetic.c")?, workshop.object("arithmetic.c")?];
    let runtime = option("--orc-runtime=", &tools::orc_runtime()?);
    let start = || {
        let mut jitlink = MemoryManager::SHARED.jitlink()?;
        jitlink.args([&*runtime, program.as_ref(), "-lazy".as_ref(), lazy.as_ref()]);
        let log = Transcript::of_stderr(jitlink.env("JITPORT_LOG", "debug").stdin(Stdio::null()));
        Ok((Process::spawn(&mut jitlink), log))
    };
    let (whole_run, log) = start()?;
    whole_run.finish().assert_status(0);
    let messages = log.text().lines().count();

    let mut random = fastrand::Rng::with_seed(5);
    let (mut cut_short, mut names) = (0, 0);
    for _ in 0..100 {
        // Runs differ a little in their number of messages.
        let moment = random.usize(1..messages * 9 / 10);
        let (controller, log) = start()?;
        wait_until("the moment comes", || log.text().lines().count() >= moment);
        kill_process(Pid::from_raw(controller.id() as i32).unwrap(), Signal::KILL).unwrap();
        // This waits for the executor too, which holds the same standard output.
        cut_short += usize::from(!controller.finish().status.success());

        let log = log.text();
        assert!(!log.contains("panicked") && !log.contains("SIGSEGV"), "at {moment}:\n{log}");
        for name in log.split('"').filter(|text| text.starts_with("/jitlink_")) {
            assert!(!Path::new(&format!("/dev/shm{name}")).exists(), "at {moment}:\n{log}");
            names += 1;
        }
    }
    assert!(cut_short > 0 && names > 0, "{cut_short} runs were cut short, with {names} names");
    Ok(())
}
