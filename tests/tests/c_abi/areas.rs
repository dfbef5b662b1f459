//! A C program for each area, with both it and the library under AddressSanitizer.

use std::process::Command;

use jitport_tests::c_library::Library;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::run;
use jitport_tests::tests;
use jitport_tests::tools::LLVM_JITLINK;
use jitport_tests::workshop::Workshop;

use crate::sanitized;

pub(crate) fn tests() -> Vec<Trial> {
    let areas = [
        "heap", "shared", "tools", "buffers", "slabs", "orc_rt", "executor", "rings", "device",
        "traps", "nulls",
    ];
    let mut tests = tests![for areas => the_program_passes];
    tests.extend(tests![for ["descriptors", "callbacks"] => llvm_jitlink_is_served_over]);
    tests.extend(tests![
        the_sanitizer_sees_inside_the_library,
        traps_pass_with_only_the_program_sanitized
    ]);
    tests
}

fn the_program_passes(area: &str) -> Outcome {
    let workshop = Workshop::new();
    let program = sanitized(&workshop, area, Library::Sanitized)?;
    let finished = run(Command::new(program).current_dir(workshop.path()));
    finished.assert_status(0).assert_quiet();
    finished.assert_stdout(if area == "device" { "from the device\n" } else { "" });
    Ok(())
}

fn traps_pass_with_only_the_program_sanitized() -> Outcome {
    let workshop = Workshop::new();
    let program = sanitized(&workshop, "traps", Library::Plain)?;
    run(&mut Command::new(program)).assert_status(0).assert_quiet();
    Ok(())
}

fn llvm_jitlink_is_served_over(channel: &str) -> Outcome {
    let workshop = Workshop::new();
    let executor = sanitized(&workshop, "executor", Library::Sanitized)?;
    let mut jitlink = LLVM_JITLINK.command()?;
    jitlink.arg(format!("--oop-executor={}", executor.display()));
    jitlink.envs((channel == "callbacks").then_some(("THROUGH_CALLBACKS", "1")));
    run(jitlink.arg(workshop.object("returns_seven.c")?))
        .assert_status(7)
        .assert_stdout(&format!("in {}\nreturning", executor.display()))
        .assert_quiet();
    Ok(())
}

fn the_sanitizer_sees_inside_the_library() -> Outcome {
    let workshop = Workshop::new();
    let source = workshop.write(
        "misuse.c",
        "#include <jitport.h>
         int main(void) {
           jitport_heap *heap;
           jitport_heap_new(NULL, &heap), jitport_heap_free(heap), jitport_heap_trim(heap);
         }",
    );
    let program = workshop.compile(source, "", Library::Sanitized.flags()?)?;
    run(Command::new(program).env("ASAN_OPTIONS", "symbolize=0"))
        .assert_complained_of("heap-use-after-free");
    Ok(())
}
