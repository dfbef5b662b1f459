//! `jitport_llvm.h`, in programs that embed LLJIT.

use jitport_tests::c_library::Library;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::policy::deny_write_execute;
use jitport_tests::process::{run, stdout_of};
use jitport_tests::tools::{LLVM_EXECUTOR, orc_runtime, orc_runtime_of};
use jitport_tests::workshop::Workshop;
use jitport_tests::{binaries, tests};

use crate::llvm::{UNWOUND, command, module, printed_in, program, versions};

const IN_PROCESS: &str = "lljit/in_process.cpp";
const REMOTE: &str = "lljit/remote.cpp";
const LIFETIMES: &str = "construct first\nconstruct second\nmain\ndestroy second\ndestroy first\n";

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![for versions() =>
        every_kind_of_section_is_loaded,
        exceptions_work_where_memory_may_not_become_executable,
        the_memory_manager_passes,
        exceptions_work_in_an_executor_without_the_orc_runtime,
        constructors_and_thread_locals_work_in_an_executor_with_it,
        the_executor_gets_its_options,
        the_transport_passes,
    ];
    tests.extend(tests![
        constructors_work_on_the_heap,
        twenty_thousand_modules_take_few_mappings_and_a_tenth_of_their_pages,
        a_program_runs_in_an_executor_in_c,
        an_executor_that_offers_no_ring_is_named,
    ]);
    tests
}

fn every_kind_of_section_is_loaded(llvm: u32) -> Outcome {
    let object = Workshop::new();
    let printed = stdout_of(
        command(IN_PROCESS, llvm)?.args(["heap", "run"]).arg(object.object("sections.c")?),
    );
    assert_eq!(printed, printed_in(&program(IN_PROCESS, llvm)?, "total 42\n"));
    Ok(())
}

/// LLJIT finds them only in IR, and only LLVM 22 reads clang 22's.
fn constructors_work_on_the_heap() -> Outcome {
    let workshop = Workshop::new();
    let printed = stdout_of(
        command(IN_PROCESS, 22)?.args(["heap", "run"]).arg(workshop.ir("lifetimes.cpp")?),
    );
    assert_eq!(printed, printed_in(&program(IN_PROCESS, 22)?, LIFETIMES));
    Ok(())
}

fn exceptions_work_where_memory_may_not_become_executable(llvm: u32) -> Outcome {
    let workshop = Workshop::new();
    let object = workshop.object("exceptions.cpp")?;
    let run_with = |manager| {
        let mut command = command(IN_PROCESS, llvm)?;
        deny_write_execute(&mut command)?;
        Ok(run(command.args([manager, "run"]).arg(&object)))
    };
    let expected = printed_in(&program(IN_PROCESS, llvm)?, UNWOUND);
    run_with("heap")?.assert_status(0).assert_stdout(&expected);
    run_with("default")?.assert_status(1).assert_complained_of("Permission denied");
    Ok(())
}

fn twenty_thousand_modules_take_few_mappings_and_a_tenth_of_their_pages() -> Outcome {
    let workshop = Workshop::new();
    let printed =
        stdout_of(command(IN_PROCESS, 22)?.args(["heap", "modules"]).arg(module(&workshop)?));
    let figures: Vec<f64> = printed.split_whitespace().map(|it| it.parse().unwrap()).collect();
    // LLVM's default takes a page for the code and another for the unwind table.
    assert!(figures[0] < 20_000.0 * 2.0 * 4096.0 / 10.0 && figures[1] < 100.0, "{printed}");
    Ok(())
}

fn the_memory_manager_passes(llvm: u32) -> Outcome {
    let workshop = Workshop::new();
    let module = module(&workshop)?;
    for act in ["removal", "layout", "refusals", "laziness"] {
        let mut command = command(IN_PROCESS, llvm)?;
        run(command.args(["heap", act]).arg(&module)).assert_status(0).assert_quiet();
    }
    Ok(())
}

fn exceptions_work_in_an_executor_without_the_orc_runtime(llvm: u32) -> Outcome {
    let (workshop, executor) = (Workshop::new(), binaries::executor());
    run(command(REMOTE, llvm)?.arg(executor).arg("run").arg(workshop.object("exceptions.cpp")?))
        .assert_status(0)
        .assert_stdout(&printed_in(executor, UNWOUND))
        .assert_quiet();
    Ok(())
}

fn constructors_and_thread_locals_work_in_an_executor_with_it(llvm: u32) -> Outcome {
    let (workshop, executor) = (Workshop::new(), binaries::executor());
    let runtime = if llvm == 22 { orc_runtime()? } else { orc_runtime_of(llvm)? };
    for (source, text) in [
        ("lifetimes.cpp", LIFETIMES),
        ("thread_locals.c", "main 7, thread 42\n"),
        ("exceptions.cpp", UNWOUND),
    ] {
        let mut command = command(REMOTE, llvm)?;
        run(command.arg(executor).arg("run").arg(&runtime).arg(workshop.object(source)?))
            .assert_status(0)
            .assert_stdout(&printed_in(executor, text))
            .assert_quiet();
    }
    Ok(())
}

fn the_executor_gets_its_options(llvm: u32) -> Outcome {
    run(command(REMOTE, llvm)?.arg(binaries::executor()).arg("timeout"))
        .assert_status(0)
        .assert_complained_of("call timeout");
    Ok(())
}

fn a_program_runs_in_an_executor_in_c() -> Outcome {
    let workshop = Workshop::new();
    let own = ["-std=gnu2x", "-D_GNU_SOURCE", "-pthread", "-fsanitize=address"].map(String::from);
    let flags = own.into_iter().chain(Library::Plain.flags()?);
    let executor = workshop.compile("c/executor.c", "", flags)?;
    run(command(REMOTE, 22)?.arg(&executor).arg("run").arg(workshop.ir("returns_seven.c")?))
        .assert_status(7)
        .assert_stdout(&printed_in(&executor, "returning"))
        .assert_quiet();
    Ok(())
}

fn an_executor_that_offers_no_ring_is_named() -> Outcome {
    run(command(REMOTE, 22)?.arg(LLVM_EXECUTOR.find()?).args(["run", "unread.o"]))
        .assert_status(1)
        .assert_complained_of("does not speak jitport's ring protocol");
    Ok(())
}

fn the_transport_passes(llvm: u32) -> Outcome {
    for act in ["starts", "traffic", "death", "disconnection", "frames", "deafness"] {
        run(command(REMOTE, llvm)?.arg(binaries::executor()).arg(act))
            .assert_status(0)
            .assert_quiet();
    }
    Ok(())
}
