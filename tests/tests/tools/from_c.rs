//! Code that C and C++ programs put in a heap.

use std::fs;
use std::process::Command;

use jitport_tests::c_library::Library;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::{run, stdout_of};
use jitport_tests::tools::{Missing, llvm_flags};
use jitport_tests::workshop::Workshop;
use jitport_tests::{emulator, sanitizer, tests};

use crate::gdb::{assert_called_by, debug};
use crate::unwinding::path_of;

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![for ["libgcc", "libunwind"] => a_block_unwinds_until_its_release_with];
    tests.extend(tests![gdb_breaks_in_a_block_by_its_name, perf_gets_both_files]);
    tests.extend(tests![gdb_steps_through_the_lines_that_lljit_links_into_a_heap]);
    tests
}

/// The C library, where this program can use it.
pub(crate) fn library() -> Result<Library, Missing> {
    emulator::rule_out("the C library")?;
    sanitizer::rule_out("the plain C library").map(|()| Library::Plain)
}

fn program(workshop: &Workshop) -> Result<Command, Missing> {
    let own = ["-std=gnu2x", "-D_GNU_SOURCE", "-g"].map(String::from);
    let flags = own.into_iter().chain(library()?.flags()?);
    workshop.compile("c/tools.c", "", flags).map(Command::new)
}

fn a_block_unwinds_until_its_release_with(unwinder: &str) -> Outcome {
    let workshop = Workshop::new();
    run(program(&workshop)?.env("LD_PRELOAD", path_of(unwinder)?)).assert_status(0).assert_quiet();
    Ok(())
}

fn gdb_breaks_in_a_block_by_its_name() -> Outcome {
    let workshop = Workshop::new();
    let commands =
        ["set breakpoint pending on", "break second_from_c", "run", "backtrace", "continue"];
    let gdb = debug(program(&workshop)?, &commands)?;
    assert_called_by(&gdb, "second_from_c", "check_unwinds");
    assert!(gdb.stdout.contains("exited normally"), "{gdb}");
    Ok(())
}

fn perf_gets_both_files() -> Outcome {
    let workshop = Workshop::new();
    let pid = stdout_of(program(&workshop)?.arg("perf").env("JITDUMPDIR", workshop.path()));
    let path = format!("/tmp/perf-{pid}.map");
    let map = fs::read_to_string(&path).unwrap();
    fs::remove_file(path).unwrap();
    assert!(map.contains("0 10 first_from_c\n") && map.contains("0 10 second_from_c\n"), "{map}");
    assert!(workshop.path().join(".debug/jit").is_dir());
    Ok(())
}

fn gdb_steps_through_the_lines_that_lljit_links_into_a_heap() -> Outcome {
    const FIRST: &str = "int once(int n) { return n + 1; }
        int twice(int n) {
          n = once(n);
          return once(n);
        }";
    let (workshop, flags) = (Workshop::new(), [library()?.flags()?, llvm_flags()?].concat());
    let mut lljit = Command::new(workshop.compile("lljit/debugged.cpp", "", flags)?);
    for (name, source) in [("first.c", FIRST), ("second.c", "int beside(int n) { return -n; }")] {
        lljit.arg(workshop.compile(workshop.write(name, source), "o", ["-c", "-g"])?);
    }
    let start = ["set breakpoint pending on", "break twice", "run"];
    let steps = ["next", "step", "finish", "continue", "continue"];
    let gdb = debug(lljit, &[&start[..], &steps].concat())?;
    for text in
        ["twice (n=1)", "once (n=2)", "returned is $1 = 3", "twice (n=2)", "exited normally"]
    {
        assert!(gdb.stdout.contains(text), "{text} from {gdb}");
    }
    Ok(())
}
