//! llvm-jitlink without the ORC runtime.

use std::process::Command;

use jitport_tests::{
    binaries,
    harness::{Outcome, Trial},
    process::run,
    tests,
    tools::{self, GDB, LLVM_JITLINK},
    workshop::{Workshop, source},
};

use crate::controller::{MemoryManager, assert_prints, in_our_executor, option};

const DEFAULT: MemoryManager = MemoryManager::DEFAULT;

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        arguments_arrive_with_no_program_name_added,
        the_status_of_main_becomes_the_controllers,
        a_program_can_use_6_mib_of_stack,
        libm_resolves,
        libstdcxx_resolves,
        gdb_stops_in_a_jitted_function,
    ];
    tests.extend(tests![for MemoryManager::ALL =>
        code_constants_data_and_zeros_are_loaded,
        objects_call_each_other,
        exceptions_unwind_through_tables_that_the_executor_registered,
        sqlite_answers_a_query,
        an_undefined_symbol_is_the_only_error,
    ]);
    tests
}

fn code_constants_data_and_zeros_are_loaded(manager: MemoryManager) -> Outcome {
    let workshop = Workshop::new();
    assert_prints(manager.jitlink()?.arg(workshop.object("sections.c")?), "total 42\n");
    Ok(())
}

fn objects_call_each_other(manager: MemoryManager) -> Outcome {
    let workshop = Workshop::new();
    let objects = [workshop.object("calls_arithmetic.c")?, workshop.object("arithmetic.c")?];
    assert_prints(manager.jitlink()?.args(objects), "9 16 1.75\n");
    Ok(())
}

fn exceptions_unwind_through_tables_that_the_executor_registered(
    manager: MemoryManager,
) -> Outcome {
    let workshop = Workshop::new();
    assert_prints(
        manager.jitlink()?.arg(workshop.object("exceptions.cpp")?),
        "unwound 3\nunwound 2\nunwound 1\ncaught the bottom\ncaught out_of_range\n",
    );
    Ok(())
}

fn sqlite_answers_a_query(manager: MemoryManager) -> Outcome {
    let sqlite = tools::library("libsqlite3.a", "libsqlite3-dev")?;
    let workshop = Workshop::new();
    let files = [workshop.object("query.c")?, sqlite];
    assert_prints(manager.jitlink()?.args(files), "start=871;terms=179;");
    Ok(())
}

fn arguments_arrive_with_no_program_name_added() -> Outcome {
    let workshop = Workshop::new();
    let program = workshop.object("arguments.c")?;
    run(DEFAULT.jitlink()?.arg(program).args(["--args", "x", "two words", "naïve"]))
        .assert_stdout(&in_our_executor("[x]\n[two words]\n[naïve]\n"))
        .assert_status(3);
    Ok(())
}

fn the_status_of_main_becomes_the_controllers() -> Outcome {
    let workshop = Workshop::new();
    run(DEFAULT.jitlink()?.arg(workshop.object("returns_seven.c")?))
        .assert_stdout(&in_our_executor("returning"))
        .assert_status(7)
        .assert_quiet();
    Ok(())
}

fn a_program_can_use_6_mib_of_stack() -> Outcome {
    let workshop = Workshop::new();
    assert_prints(DEFAULT.jitlink()?.arg(workshop.object("deep_stack.c")?), "6144 KiB\n");
    Ok(())
}

fn libm_resolves() -> Outcome {
    let workshop = Workshop::new();
    assert_prints(DEFAULT.jitlink()?.arg(workshop.object("maths.c")?), "-0.9900 15.5885 24.0000\n");
    Ok(())
}

fn libstdcxx_resolves() -> Outcome {
    let workshop = Workshop::new();
    assert_prints(
        DEFAULT.jitlink()?.arg(workshop.object("containers.cpp")?),
        "be=2;not=1;or=1;to=2;",
    );
    Ok(())
}

fn an_undefined_symbol_is_the_only_error(manager: MemoryManager) -> Outcome {
    assert_only_the_link_fails(&mut manager.jitlink()?)
}

pub(crate) fn assert_only_the_link_fails(jitlink: &mut Command) -> Outcome {
    let workshop = Workshop::new();
    let finished = run(jitlink.arg(workshop.object("calls_arithmetic.c")?));
    finished.assert_failure().assert_complained_of("square").assert_stdout("");
    let is_ours = ["no region", "no slab", "jitport: "].map(|text| finished.stderr.contains(text));
    assert_eq!(is_ours, [false; 3], "{finished}");
    Ok(())
}

fn gdb_stops_in_a_jitted_function() -> Outcome {
    let workshop = Workshop::new();
    let debuggable = |name| workshop.compile(name, "o", ["-c", "-g"]);
    let finished = run(LLVM_JITLINK
        .command()?
        .arg(option("--oop-executor=", &source("under_gdb.sh")))
        .args([debuggable("calls_arithmetic.c")?, debuggable("arithmetic.c")?])
        .env("GDB", GDB.find()?)
        .env("EXECUTOR", binaries::executor()));

    finished.assert_status(0);
    for line in ["#0  square (n=3) at ", " in main () at ", &in_our_executor("9 16 1.75\n")] {
        assert!(finished.stdout.contains(line), "expected {line:?} from {finished}");
    }
    Ok(())
}
