//! The program behaves as it would if it were compiled and started from a shell.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use jitport_tests::{
    harness::{Outcome, Trial},
    process::{run, run_with_input},
    tests,
    workshop::{Workshop, source},
};
use rustix::process::Signal;

use crate::{assert_printed, jitport_run};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        its_name_is_the_first_file_as_given,
        its_arguments_arrive_unchanged,
        an_argument_need_not_be_utf8,
        it_reads_standard_input,
        it_can_use_6_mib_of_stack,
        the_status_is_what_main_returns,
        the_status_is_what_exit_is_given,
        handlers_and_destructors_run_after_main,
        handlers_and_destructors_run_at_exit,
        signals_and_children_are_its_own,
        a_bad_pointer_kills_by_sigsegv,
        abort_kills_by_sigabrt,
    ]
}

const FAREWELLS: &str = "later handler\nearlier handler\nstatic destructor\n";

fn signals_and_children_are_its_own() -> Outcome {
    let finished = run(&mut jitport_run([source("owns_its_process.c")])?);
    let expected = "forked\ndestructor\nsignal 1, 1 child, sse2 1\ndestructor\n";
    assert_printed(&finished, expected).assert_status(0).assert_quiet();
    Ok(())
}

fn its_name_is_the_first_file_as_given() -> Outcome {
    let finished = run(jitport_run(["./arguments.c", "arithmetic.c"])?.current_dir(source(".")));
    assert_printed(&finished, "[./arguments.c]\n").assert_status(1).assert_quiet();
    Ok(())
}

fn its_arguments_arrive_unchanged() -> Outcome {
    let workshop = Workshop::new();
    workshop.write("file", "these words must not appear");
    let arguments =
        ["--help", "-lazy", "--args", "--", "@file", "", "two words", "$HOME\\\"", "a\nb", "x.c"];
    let program = source("arguments.c");

    let mut command = jitport_run([&program])?;
    let finished = run(command.arg("--").args(arguments).current_dir(workshop.path()));

    let listed = arguments.map(|argument| format!("[{argument}]\n")).concat();
    assert_printed(&finished, &format!("[{}]\n{listed}", program.display())).assert_status(11);
    Ok(())
}

fn an_argument_need_not_be_utf8() -> Outcome {
    let workshop = Workshop::new();
    let program = workshop.write(
        "first_byte.c",
        "int main(int argc, char **argv) { return (unsigned char)argv[1][0]; }",
    );
    run(jitport_run([program])?.arg("--").arg(OsStr::from_bytes(b"\xfe"))).assert_status(0xfe);
    Ok(())
}

fn it_reads_standard_input() -> Outcome {
    let finished = run_with_input(&mut jitport_run([source("shouts.c")])?, "one\ntwo");
    assert_printed(&finished, "ONE\nTWO").assert_status(0);
    Ok(())
}

fn it_can_use_6_mib_of_stack() -> Outcome {
    let workshop = Workshop::new();
    let finished = run(&mut jitport_run([workshop.object("deep_stack.c")?])?);
    assert_printed(&finished, "6144 KiB\n").assert_status(0);
    Ok(())
}

fn the_status_is_what_main_returns() -> Outcome {
    let finished = run(&mut jitport_run([source("returns_seven.c")])?);
    assert_printed(&finished, "returning").assert_status(7).assert_quiet();
    Ok(())
}

fn the_status_is_what_exit_is_given() -> Outcome {
    let finished = run(&mut jitport_run([source("exits_three.c")])?);
    assert_printed(&finished, "exiting").assert_status(3).assert_quiet();
    Ok(())
}

fn handlers_and_destructors_run_after_main() -> Outcome {
    let finished = run(&mut jitport_run([source("farewells.cpp")])?);
    assert_printed(&finished, FAREWELLS).assert_status(0).assert_quiet();
    Ok(())
}

fn handlers_and_destructors_run_at_exit() -> Outcome {
    let finished = run(jitport_run([source("farewells.cpp")])?.args(["--", "by exit"]));
    assert_printed(&finished, FAREWELLS).assert_status(0).assert_quiet();
    Ok(())
}

fn a_bad_pointer_kills_by_sigsegv() -> Outcome {
    let finished = run(jitport_run([source("crashes.c")])?.args(["--", "null"]));
    assert_printed(&finished, "").assert_killed_by(Signal::SEGV);
    Ok(())
}

fn abort_kills_by_sigabrt() -> Outcome {
    let finished = run(jitport_run([source("crashes.c")])?.args(["--", "abort"]));
    assert_printed(&finished, "").assert_killed_by(Signal::ABORT);
    Ok(())
}
