//! The adapters for assemblers, and the manual's recipe for a JIT with an allocator of its own.

use std::process::Command;

use jitport_tests::c_library::Library;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::policy::deny_write_execute;
use jitport_tests::process::{run, stdout_of};
use jitport_tests::tests;
use jitport_tests::tools::{GCC, Missing, header};
use jitport_tests::workshop::Workshop;

const PAGE: &str = include_str!("../../../docs/adapters.md");

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        asmjit_adds_and_releases,
        the_manuals_functions_serve_a_jit_that_maps_and_protects,
        the_manuals_cpp_examples_run,
        the_header_for_sljit_is_c99,
    ];
    tests.extend(tests![for ["EXCEPTIONS", "XBYAK_NO_EXCEPTION"] => xbyak_generates_with]);
    tests.extend(tests![for ["SHARED_HEAP", "OWN_HEAP"] => the_hooks_serve_sljit_on]);
    tests
}

/// The code of the manual's section `title`.
fn example(title: &str) -> &'static str {
    let (_, section) = PAGE.split_once(&format!("\n## {title}\n")).unwrap();
    section.split("```").nth(1).unwrap().split_once('\n').unwrap().1
}

fn build(workshop: &Workshop, source: &str, flags: &[&str]) -> Result<Command, Missing> {
    let flags = flags.iter().chain(&["-pthread"]).map(|it| it.to_string());
    workshop.compile(source, "", flags.chain(Library::Plain.flags()?)).map(Command::new)
}

fn passes(mut program: Command) -> Outcome {
    run(&mut program).assert_status(0).assert_quiet();
    Ok(())
}

fn asmjit_adds_and_releases() -> Outcome {
    header("asmjit/core.h", "libasmjit-dev")?;
    let flags = ["-std=c++17", "-fno-exceptions", "-fno-rtti", "-lasmjit"];
    passes(build(&Workshop::new(), "adapters/asmjit.cpp", &flags)?)
}

fn xbyak_generates_with(setting: &str) -> Outcome {
    header("xbyak/xbyak.h", "libxbyak-dev")?;
    passes(build(&Workshop::new(), "adapters/xbyak.cpp", &["-std=c++11", "-D", setting])?)
}

fn the_hooks_serve_sljit_on(heap: &str) -> Outcome {
    let workshop = Workshop::new();
    let mut program = build(&workshop, "adapters/sljit.c", &["-D", heap])?;
    run(&mut program).assert_status(0).assert_quiet();
    if heap == "SHARED_HEAP" {
        deny_write_execute(&mut program)?;
        passes(program)?;
    }
    Ok(())
}

fn the_header_for_sljit_is_c99() -> Outcome {
    let (mut cc, headers) = (GCC.command()?, Library::Plain.prefix().join("include"));
    cc.args(["-fsyntax-only", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wconversion"]);
    cc.args(["-Wshadow", "-Wdeclaration-after-statement", "-Werror", "-xc", "-I"]).arg(&headers);
    stdout_of(cc.arg(headers.join("jitport_sljit.h")));
    Ok(())
}

fn the_manuals_functions_serve_a_jit_that_maps_and_protects() -> Outcome {
    let workshop = Workshop::new();
    workshop.write("manual.c", example("An allocator of your own"));
    passes(build(&workshop, "adapters/pages.c", &["-I", workshop.path().to_str().unwrap()])?)
}

fn the_manuals_cpp_examples_run() -> Outcome {
    header("asmjit/core.h", "libasmjit-dev")?;
    header("xbyak/xbyak.h", "libxbyak-dev")?;
    let workshop = Workshop::new();
    let main = "int main() { return withAsmjit() != 42 || withXbyak() != 42; }";
    let source = workshop.write("both.cpp", [example("asmjit"), example("Xbyak"), main].concat());
    passes(build(&workshop, source.to_str().unwrap(), &["-lasmjit"])?)
}
