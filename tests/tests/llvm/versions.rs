//! The controllers of LLVM 19 to 21, in every workflow that works with their own executors.

use std::{fmt, process::Command};

use jitport_tests::{
    binaries,
    harness::{Outcome, Trial},
    process::{run, run_with_input},
    tests,
    tools::{self, Missing, Tool},
    workshop::{Workshop, source},
};

use crate::controller::{assert_prints, in_our_executor, option};

#[derive(Clone, Copy)]
struct Controller {
    version: u32,
    shared_memory: bool,
}

impl fmt::Display for Controller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.version, if self.shared_memory { "-shared" } else { "" })
    }
}

impl Controller {
    fn all() -> impl Iterator<Item = Self> {
        (19..=21)
            .flat_map(|version| [false, true].map(|shared_memory| Self { version, shared_memory }))
    }

    fn start(self, name: &'static str, package: &'static str) -> Result<Command, Missing> {
        let mut command = Tool::llvm(name, self.version, package).command()?;
        command.arg(option("--oop-executor=", binaries::executor()));
        command.args(self.shared_memory.then_some("--use-shared-memory"));
        Ok(command)
    }

    fn jitlink(self) -> Result<Command, Missing> {
        self.start("llvm-jitlink", "llvm")
    }

    fn with_runtime(self, mut command: Command) -> Result<Command, Missing> {
        command.arg(option("--orc-runtime=", &tools::orc_runtime_of(self.version)?));
        Ok(command)
    }

    fn jitlink_with_runtime(self) -> Result<Command, Missing> {
        self.with_runtime(self.jitlink()?)
    }
}

pub(crate) fn tests() -> Vec<Trial> {
    let from = |version| Controller::all().filter(move |it| it.version >= version);
    // 19's runtime fails over shared memory, with LLVM's executor too.
    let with_runtime = || Controller::all().filter(|it| it.version > 19 || !it.shared_memory);
    let mut tests = tests![for Controller::all() =>
        objects_load_and_call_each_other_and_libraries,
        arguments_go_in_and_the_status_comes_out,
        exceptions_unwind,
        a_crash_is_reported_with_its_line,
        an_undefined_symbol_is_the_only_error,
    ];
    tests.extend(tests![for with_runtime() => the_runtime_works]);
    tests.extend(tests![for from(20) => exceptions_unwind_in_the_runtime, functions_link_lazily, a_program_ends_as_it_does_natively]);
    tests.extend(tests![for from(21) => clang_repl_works]);
    tests.extend(tests![for 19..=21 => lli_runs_a_module]);
    tests
}

const UNWOUND: &str = "unwound 3\nunwound 2\nunwound 1\ncaught the bottom\ncaught out_of_range\n";

fn objects_load_and_call_each_other_and_libraries(controller: Controller) -> Outcome {
    let workshop = Workshop::new();
    assert_prints(controller.jitlink()?.arg(workshop.object("sections.c")?), "total 42\n");
    // 19 may call `main` while it is still linking the second object, with LLVM's executor too.
    if controller.version > 19 {
        let objects = [workshop.object("calls_arithmetic.c")?, workshop.object("arithmetic.c")?];
        assert_prints(controller.jitlink()?.args(objects), "9 16 1.75\n");
    }
    let maths = workshop.object("maths.c")?;
    assert_prints(controller.jitlink()?.arg(maths), "-0.9900 15.5885 24.0000\n");
    Ok(())
}

fn arguments_go_in_and_the_status_comes_out(controller: Controller) -> Outcome {
    let workshop = Workshop::new();
    run(controller.jitlink()?.arg(workshop.object("arguments.c")?).args(["--args", "x", "y z"]))
        .assert_stdout(&in_our_executor("[x]\n[y z]\n"))
        .assert_status(2)
        .assert_quiet();
    Ok(())
}

fn exceptions_unwind(controller: Controller) -> Outcome {
    let workshop = Workshop::new();
    assert_prints(controller.jitlink()?.arg(workshop.object("exceptions.cpp")?), UNWOUND);
    Ok(())
}

/// These versions register debug objects through a function that they look up.
fn a_crash_is_reported_with_its_line(controller: Controller) -> Outcome {
    let workshop = Workshop::new();
    let program = workshop.compile("faults.c", "o", ["-c", "-g"])?;
    run(controller.jitlink()?.arg(program).args(["--args", "store"]))
        .assert_complained_of("SIGSEGV at address 0x8 in store+0x")
        .assert_complained_of(&crate::crashes::place_of("void store("));
    Ok(())
}

fn an_undefined_symbol_is_the_only_error(controller: Controller) -> Outcome {
    crate::plain::assert_only_the_link_fails(&mut controller.jitlink()?)
}

fn a_program_ends_as_it_does_natively(controller: Controller) -> Outcome {
    crate::endings::assert_objects_end_natively(|| controller.jitlink_with_runtime())
}

fn the_runtime_works(controller: Controller) -> Outcome {
    let workshop = Workshop::new();
    assert_prints(
        controller.jitlink_with_runtime()?.arg(workshop.object("lifetimes.cpp")?),
        "construct first\nconstruct second\nmain\ndestroy second\ndestroy first\n",
    );
    let program = workshop.object("thread_locals.c")?;
    assert_prints(controller.jitlink_with_runtime()?.arg(program), "main 7, thread 42\n");

    let mut jitlink = controller.jitlink_with_runtime()?;
    jitlink.arg(workshop.object("opens_plugin.c")?);
    jitlink.args(["-jd", "plugin"]).arg(workshop.object("plugin.c")?);
    assert_prints(&mut jitlink, "plugin loaded\nanswer 42\n");
    Ok(())
}

fn exceptions_unwind_in_the_runtime(controller: Controller) -> Outcome {
    let workshop = Workshop::new();
    let program = workshop.object("exceptions.cpp")?;
    assert_prints(controller.jitlink_with_runtime()?.arg(program), UNWOUND);
    Ok(())
}

fn functions_link_lazily(controller: Controller) -> Outcome {
    let workshop = Workshop::new();
    let mut jitlink = controller.jitlink_with_runtime()?;
    jitlink.arg(workshop.object("skips_unlinkable.c")?);
    for lazy in ["arithmetic.c", "unlinkable.c"] {
        jitlink.arg("-lazy").arg(workshop.object(lazy)?);
    }
    assert_prints(&mut jitlink, "1.75 81\n");
    Ok(())
}

fn clang_repl_works(controller: Controller) -> Outcome {
    let mut repl = controller.with_runtime(controller.start("clang-repl", "clang-tools")?)?;
    let finished =
        run_with_input(&mut repl, include_str!("../../programs/repl_without_headers.txt"));
    finished.assert_status(0).assert_quiet();
    assert_eq!(finished.stdout.replace("clang-repl> ", "").trim(), in_our_executor("twice 42"));
    Ok(())
}

fn lli_runs_a_module(version: u32) -> Outcome {
    let mut lli = Tool::llvm("lli", version, "llvm").command()?;
    lli.args(["--jit-kind=mcjit", "--remote-mcjit", "--disable-lazy-compilation"]);
    lli.arg(option("--mcjit-remote-process=", binaries::executor()));
    run(lli.arg(source("whereabouts.ll")))
        .assert_stdout(&in_our_executor("root 3.0\n"))
        .assert_status(7)
        .assert_quiet();
    Ok(())
}
