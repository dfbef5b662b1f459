//! The examples in `docs/c-abi.md`, built as it says.

use std::process::Command;

use jitport_tests::c_library::{Library, pkg_config};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::stdout_of;
use jitport_tests::tools::{GCC, llvm_flags, orc_runtime};
use jitport_tests::workshop::Workshop;
use jitport_tests::{binaries, tests};

const PAGE: &str = include_str!("../../../docs/c-abi.md");

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![for ["shared", "static"] => the_c_example_runs];
    tests.extend(tests![the_readme_shows_the_same_c_example, the_lljit_examples_run]);
    tests
}

pub(crate) fn examples(language: &str) -> String {
    let blocks = PAGE.split("```").skip(1).step_by(2);
    blocks.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

fn the_c_example_runs(linking: &str) -> Outcome {
    let workshop = Workshop::new();
    let (source, program) = (workshop.write("answer.c", examples("c")), workshop.path().join("a"));
    let flags = match linking {
        "shared" => Library::Plain.flags()?,
        _ => pkg_config(Library::Plain.prefix(), &["--static", "--cflags", "--libs"])?,
    };
    let mut cc = GCC.command()?;
    cc.args(["-std=c11", "-Wall", "-Werror", "-o"]).args([&program, &source]);
    let archive = |flag: String| flag.replace("-ljitport_ffi", "-l:libjitport_ffi.a");
    stdout_of(
        cc.args(flags.into_iter().map(|it| if linking == "static" { archive(it) } else { it })),
    );
    assert_eq!(stdout_of(Command::new(program).env_remove("LD_LIBRARY_PATH")), "42\n");
    Ok(())
}

fn the_readme_shows_the_same_c_example() -> Outcome {
    assert!(include_str!("../../../README.md").contains(&format!("```c\n{}```", examples("c"))));
    Ok(())
}

fn the_lljit_examples_run() -> Outcome {
    const MAIN: &str = r#"
        #include <llvm/Support/TargetSelect.h>

        int main(int, char **argv) {
          llvm::InitializeNativeTarget();
          llvm::InitializeNativeTargetAsmPrinter();
          for (auto &jit : {orExit(jitOnTheHeap()), orExit(jitInAnExecutor(argv[1]))}) {
            orExit(jit->initialize(jit->getMainJITDylib()));
            auto function = orExit(jit->lookup(*jit->getProcessSymbolsJITDylib(), "abs"));
            auto &control = jit->getExecutionSession().getExecutorProcessControl();
            printf("%d\n", orExit(control.runAsIntFunction(function, -42)));
          }
        }"#;
    let workshop = Workshop::new();
    let code = [&examples("cpp"), "const llvm::ExitOnError orExit;", MAIN].concat();
    let flags = [llvm_flags()?, Library::Plain.flags()?].concat();
    let program = workshop.compile(workshop.write("examples.cpp", code), "", flags)?;
    let mut command = Command::new(program);
    command.env("PATH", binaries::executor().parent().unwrap()).arg(orc_runtime()?);
    assert_eq!(stdout_of(&mut command), "42\n42\n");
    Ok(())
}
