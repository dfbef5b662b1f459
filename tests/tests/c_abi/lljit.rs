//! `jitport_llvm.h`, in programs that embed LLJIT 22.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use jitport_tests::c_library::Library;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::policy::deny_write_execute;
use jitport_tests::process::{run, stdout_of};
use jitport_tests::tools::{LLVM_EXECUTOR, Missing, llvm_flags};
use jitport_tests::workshop::Workshop;
use jitport_tests::{binaries, tests};

use crate::sanitized;

const UNWOUND: &str = "unwound 3\nunwound 2\nunwound 1\ncaught the bottom\ncaught out_of_range\n";

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        every_kind_of_section_is_loaded,
        exceptions_work_where_memory_may_not_become_executable,
        twenty_thousand_modules_take_few_mappings_and_a_tenth_of_their_pages,
        a_program_runs_in_jitport_executor,
        a_program_runs_in_an_executor_in_c,
        an_executor_that_offers_no_ring_is_named,
    ];
    tests.extend(tests![for ["removal", "layout", "refusals"] => the_memory_manager_passes]);
    tests.extend(tests![
        for ["traffic", "death", "disconnection", "frames", "deafness"] => the_transport_passes
    ]);
    tests
}

type Program = LazyLock<Result<PathBuf, Missing>>;

/// LLVM's headers are slow to compile, so the tests share these.
static IN_PROCESS: Program = LazyLock::new(|| compile("in_process"));
static REMOTE: Program = LazyLock::new(|| compile("remote"));

fn compile(name: &str) -> Result<PathBuf, Missing> {
    let (workshop, kept) = (Workshop::new(), Path::new(env!("CARGO_TARGET_TMPDIR")).join(name));
    let flags = [llvm_flags()?, Library::Plain.flags()?].concat();
    fs::copy(workshop.compile(format!("lljit/{name}.cpp"), "", flags)?, &kept).unwrap();
    Ok(kept)
}

fn command(program: &Program) -> Result<Command, Missing> {
    Result::clone(program).map(Command::new)
}

fn printed_in(program: &Path, rest: &str) -> String {
    format!("in {}\n{rest}", program.canonicalize().unwrap().display())
}

fn module(workshop: &Workshop) -> Result<PathBuf, Missing> {
    workshop.compile("lljit/module.c", "o", ["-c", "-O2"])
}

fn every_kind_of_section_is_loaded() -> Outcome {
    let workshop = Workshop::new();
    let lifetimes = "construct first\nconstruct second\nmain\ndestroy second\ndestroy first\n";
    for (source, text) in
        [("sections.c", "total 42\n"), ("lifetimes.cpp", lifetimes), ("exceptions.cpp", UNWOUND)]
    {
        let printed =
            stdout_of(command(&IN_PROCESS)?.args(["heap", "run"]).arg(workshop.ir(source)?));
        assert_eq!(printed, printed_in(&IN_PROCESS.clone()?, text));
    }
    Ok(())
}

fn exceptions_work_where_memory_may_not_become_executable() -> Outcome {
    let workshop = Workshop::new();
    let program = workshop.ir("exceptions.cpp")?;
    let run_with = |manager| {
        let mut command = command(&IN_PROCESS)?;
        deny_write_execute(&mut command)?;
        Ok(run(command.args([manager, "run"]).arg(&program)))
    };
    run_with("heap")?.assert_status(0).assert_stdout(&printed_in(&IN_PROCESS.clone()?, UNWOUND));
    run_with("default")?.assert_status(1).assert_complained_of("Permission denied");
    Ok(())
}

fn twenty_thousand_modules_take_few_mappings_and_a_tenth_of_their_pages() -> Outcome {
    let workshop = Workshop::new();
    let printed =
        stdout_of(command(&IN_PROCESS)?.args(["heap", "modules"]).arg(module(&workshop)?));
    let figures: Vec<f64> = printed.split_whitespace().map(|it| it.parse().unwrap()).collect();
    // LLVM's default takes a page for the code and another for the unwind table.
    assert!(figures[0] < 20_000.0 * 2.0 * 4096.0 / 10.0 && figures[1] < 100.0, "{printed}");
    Ok(())
}

fn the_memory_manager_passes(act: &str) -> Outcome {
    let workshop = Workshop::new();
    run(command(&IN_PROCESS)?.args(["heap", act]).arg(module(&workshop)?))
        .assert_status(0)
        .assert_quiet();
    Ok(())
}

fn a_program_runs_in_jitport_executor() -> Outcome {
    let (workshop, executor) = (Workshop::new(), binaries::executor());
    run(command(&REMOTE)?.arg(executor).arg("run").arg(workshop.ir("exceptions.cpp")?))
        .assert_status(0)
        .assert_stdout(&printed_in(executor, UNWOUND))
        .assert_quiet();
    Ok(())
}

fn a_program_runs_in_an_executor_in_c() -> Outcome {
    let workshop = Workshop::new();
    let executor = sanitized(&workshop, "executor", Library::Sanitized)?;
    run(command(&REMOTE)?.arg(&executor).arg("run").arg(workshop.ir("returns_seven.c")?))
        .assert_status(7)
        .assert_stdout(&printed_in(&executor, "returning"))
        .assert_quiet();
    Ok(())
}

fn an_executor_that_offers_no_ring_is_named() -> Outcome {
    run(command(&REMOTE)?.arg(LLVM_EXECUTOR.find()?).arg("disconnection"))
        .assert_status(1)
        .assert_complained_of("does not speak jitport's ring protocol");
    Ok(())
}

fn the_transport_passes(act: &str) -> Outcome {
    run(command(&REMOTE)?.arg(binaries::executor()).arg(act)).assert_status(0).assert_quiet();
    Ok(())
}
