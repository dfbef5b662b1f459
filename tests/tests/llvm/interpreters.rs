//! lli and clang-repl.

use std::process::Command;

use jitport_tests::{
    binaries,
    harness::{Outcome, Trial},
    process::{run, run_with_input},
    tests,
    tools::{self, CLANG_REPL, LLI, Missing},
    workshop::{Workshop, source},
};

use crate::controller::{assert_prints, in_our_executor, option};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        lli_runs_a_module,
        lli_resolves_libm,
        lli_returns_the_status_of_main,
        clang_repl_keeps_state_between_lines,
        clang_repl_works_over_shared_memory,
    ]
}

pub(crate) fn lli() -> Result<Command, Missing> {
    let mut command = LLI.command()?;
    // Without the first option, lli ignores the others and runs the program itself.
    command.args(["--jit-kind=mcjit", "--remote-mcjit", "--disable-lazy-compilation"]);
    command.arg(option("--mcjit-remote-process=", binaries::executor()));
    Ok(command)
}

fn lli_runs_a_module() -> Outcome {
    let workshop = Workshop::new();
    assert_prints(lli()?.arg(workshop.ir("sections.c")?), "total 42\n");
    Ok(())
}

fn lli_resolves_libm() -> Outcome {
    let workshop = Workshop::new();
    assert_prints(lli()?.arg(workshop.ir("maths.c")?), "-0.9900 15.5885 24.0000\n");
    Ok(())
}

fn lli_returns_the_status_of_main() -> Outcome {
    let workshop = Workshop::new();
    run(lli()?.arg(workshop.ir("returns_seven.c")?))
        .assert_stdout(&in_our_executor("returning"))
        .assert_status(7)
        .assert_quiet();
    Ok(())
}

fn clang_repl_keeps_state_between_lines() -> Outcome {
    assert_clang_repl_works(&[])
}

fn clang_repl_works_over_shared_memory() -> Outcome {
    assert_clang_repl_works(&["--use-shared-memory"])
}

pub(crate) fn clang_repl() -> Result<Command, Missing> {
    let mut repl = CLANG_REPL.command()?;
    repl.arg(option("--oop-executor=", binaries::executor()));
    repl.arg(option("--orc-runtime=", &tools::orc_runtime()?));
    repl.arg(option("--Xcc=-I", &source(".")));
    Ok(repl)
}

fn assert_clang_repl_works(options: &[&str]) -> Outcome {
    let finished =
        run_with_input(clang_repl()?.args(options), include_str!("../../programs/repl_input.txt"));
    finished.assert_status(0).assert_quiet();
    // The REPL adds an empty line of its own, before or after the executor's buffered output.
    assert_eq!(finished.stdout.trim(), in_our_executor("last 16\nprobe -1\nversion 2"));
    Ok(())
}
