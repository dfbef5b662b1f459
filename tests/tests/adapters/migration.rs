//! The manual's pages on moving from a C allocator and from LLVM's executor.

use std::os::unix::fs::symlink;
use std::process::Command;

use jitport_tests::c_library::Library;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::page::{assert_shown, blocks, commands};
use jitport_tests::process::{run, stdout_of};
use jitport_tests::tools::{CLANG, LLVM_EXECUTOR, LLVM_JITLINK, Missing};
use jitport_tests::workshop::Workshop;
use jitport_tests::{binaries, tests};

const ALLOCATOR: &str = include_str!("../../../docs/from-c-allocator.md");
const EXECUTOR: &str = include_str!("../../../docs/from-llvm-executor.md");
const TRAPS: &str = include_str!("../../../docs/traps.md");

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        the_allocator_works_before_and_after_and_its_faults_are_caught,
        the_executors_print_what_the_page_shows,
    ]
}

fn printed_by(source: &[&str]) -> Result<String, Missing> {
    let workshop = Workshop::new();
    let source = workshop.write("page.c", source.concat());
    Ok(stdout_of(&mut Command::new(workshop.compile(source, "", Library::Plain.flags()?)?)))
}

fn the_allocator_works_before_and_after_and_its_faults_are_caught() -> Outcome {
    const CALLS: &str = r#"
        #include <stdio.h>
        int main(void) {
          const void *entry = install("\xb8\x2a\0\0\0\xc3", 6); // mov eax, 42; ret
          printf("%d\n", ((int (*)(void))entry)());
          return uninstall(entry, 6);
        }"#;
    const FAULTS: &str = r#"
        int main(void) {
          const jitport_heap *heap;
          jitport_heap_shared(&heap);
          run(heap, (void (*)(void *))install("\x0f\x0b", 2), NULL); // ud2
        }"#;
    const CALLS_A_HELPER: &str = r#"
        #include <stdio.h>
        #include <string.h>
        static int helper(void) { return 7; }
        static size_t jump_to_helper(void *to, const void *at) {
          int32_t distance = (intptr_t)helper - ((intptr_t)at + 5);
          *(uint8_t *)to = 0xe9, memcpy((char *)to + 1, &distance, 4);
          return 5;
        }
        int main(void) {
          jitport_heap_options options = {.size = sizeof options, .near_to = helper};
          jitport_heap *heap;
          jitport_heap_new(&options, &heap);
          printf("%d\n", ((int (*)(void))compile(heap, 100, jump_to_helper))());
          return compile(heap, (size_t)1 << 40, jump_to_helper) || jitport_heap_free(heap);
        }"#;
    let [before, after, draft] = blocks(ALLOCATOR, "c")[..] else { panic!("not three examples") };
    assert_eq!(printed_by(&[before, CALLS])?, "42\n");
    assert_eq!(printed_by(&[after, CALLS])?, "42\n");
    assert_eq!(printed_by(&[after, draft, CALLS_A_HELPER])?, "7\n");
    let caught = printed_by(&[after, blocks(TRAPS, "c")[0], FAULTS])?;
    assert!(caught.starts_with("illegal instruction"), "{caught}");
    Ok(())
}

fn the_executors_print_what_the_page_shows() -> Outcome {
    LLVM_EXECUTOR.find()?;
    let workshop = Workshop::new();
    workshop.write("crash.c", blocks(EXECUTOR, "c")[0]);
    let programs = [
        ("clang-22", CLANG.find()?),
        ("llvm-jitlink-22", LLVM_JITLINK.find()?),
        ("jitport-executor", binaries::executor().into()),
    ];
    for (name, program) in programs {
        symlink(program, workshop.path().join(name)).unwrap();
    }
    let sessions = blocks(EXECUTOR, "console");
    assert_eq!(sessions.len(), 2);
    for session in sessions {
        let lines = ["PATH=$PWD:$PATH", "ulimit -c 0"].into_iter().chain(commands(session, "$ "));
        let script = Vec::from_iter(lines).join("\n");
        let shell = run(Command::new("sh").args(["-c", &script]).current_dir(workshop.path()));
        assert_shown(session, "$ ", &shell.stderr);
    }
    Ok(())
}
