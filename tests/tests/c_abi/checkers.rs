//! C programs under the tools that watch them, with the library as its users get it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use jitport_tests::c_library::Library;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::{run, stdout_of};
use jitport_tests::tests;
use jitport_tests::tools::{CLANG, GCC, GDB, Missing, Tool, VALGRIND};
use jitport_tests::workshop::{Workshop, source};

use crate::manual::examples;

const QEMU: Tool = Tool::program("qemu-x86_64", "qemu-user").native();

const CHECKERS: [&str; 6] =
    ["valgrind", "qemu", "clang_address", "clang_undefined", "clang_thread", "gcc_thread"];

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests =
        tests![for CHECKERS => the_readme_program_passes, reused_memory_runs_its_new_code];
    tests.extend(tests![for ["clang_thread", "gcc_thread"] =>
        threads_that_share_handles_are_not_reported,
        a_race_in_the_program_is_still_reported,
    ]);
    tests.extend(tests![for ["gdb", "kernel"] => a_core_dump_is_small_and_holds_the_code]);
    tests
}

fn build(
    workshop: &Workshop,
    file: &Path,
    compiler: Tool,
    flags: &[&str],
) -> Result<PathBuf, Missing> {
    let (program, mut command) = (workshop.path().join("program"), compiler.command()?);
    command.args([
        "-std=gnu2x",
        "-D_GNU_SOURCE",
        "-DLAYOUT=2",
        "-pthread",
        "-g",
        "-Wall",
        "-Werror",
        "-o",
    ]);
    stdout_of(command.args([&program, file]).args(flags).args(Library::Plain.flags()?));
    Ok(program)
}

/// Runs a program under one of the [`CHECKERS`], which stops it at the first complaint.
fn checked(workshop: &Workshop, file: &Path, checker: &str) -> Result<Command, Missing> {
    let mut command = match checker.split_once('_') {
        Some((compiler, sanitizer)) => {
            let flags = [&format!("-fsanitize={sanitizer}"), "-fno-sanitize-recover=all"];
            let compiler = if compiler == "gcc" { GCC } else { CLANG };
            let mut command = Command::new(build(workshop, file, compiler, &flags)?);
            command.env("TSAN_OPTIONS", "halt_on_error=1");
            return Ok(command);
        }
        None if checker == "qemu" => QEMU.command()?,
        None => {
            let mut valgrind = VALGRIND.command()?;
            valgrind.args(["--quiet", "--error-exitcode=9", "--leak-check=full"]);
            valgrind.args(["--show-leak-kinds=all", "--errors-for-leak-kinds=all"]);
            valgrind
        }
    };
    // Valgrind 3.19 cannot read all of the DWARF 5 that clang writes.
    command.arg(build(workshop, file, GCC, &[])?);
    Ok(command)
}

fn the_readme_program_passes(checker: &str) -> Outcome {
    let workshop = Workshop::new();
    let file = workshop.write("answer.c", examples("c"));
    run(&mut checked(&workshop, &file, checker)?)
        .assert_status(0)
        .assert_stdout("42\n")
        .assert_quiet();
    Ok(())
}

fn reused_memory_runs_its_new_code(checker: &str) -> Outcome {
    let workshop = Workshop::new();
    run(&mut checked(&workshop, &source("c/reused.c"), checker)?).assert_status(0).assert_quiet();
    Ok(())
}

fn threads_that_share_handles_are_not_reported(checker: &str) -> Outcome {
    let workshop = Workshop::new();
    for name in ["threads", "heap", "ring_threads", "slabs", "device", "traps"] {
        let mut command = checked(&workshop, &source(format!("c/{name}.c")), checker)?;
        run(command.current_dir(workshop.path())).assert_status(0).assert_quiet();
    }
    Ok(())
}

fn a_race_in_the_program_is_still_reported(checker: &str) -> Outcome {
    let workshop = Workshop::new();
    run(checked(&workshop, &source("c/threads.c"), checker)?.arg("race"))
        .assert_complained_of("global 'counter'");
    Ok(())
}

fn a_core_dump_is_small_and_holds_the_code(writer: &str) -> Outcome {
    let workshop = Workshop::new();
    let program = build(&workshop, &source("c/dumped.c"), GCC, &[])?;
    let setting = |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
    let is_plain = setting("core_pattern") == "core\n" && setting("core_uses_pid") == "0\n";

    // The limits, of 128 MiB, keep a failure from filling the disk.
    let mut shell = Command::new("sh");
    if writer == "gdb" {
        shell.args([
            "-c",
            "ulimit -f 262144; exec \"$0\" -nx -batch -ex run -ex 'gcore core' \"$1\"",
        ]);
        shell.args([&GDB.find()?, &program]);
    } else if is_plain {
        shell.args(["-c", "ulimit -c 262144 && exec \"$0\""]).arg(&program);
    } else {
        return Err(Missing::from_host("the kernel writes its core dumps elsewhere"));
    }
    if run(shell.current_dir(workshop.path())).stderr.contains("ulimit") {
        return Err(Missing::from_host("core dumps are limited"));
    }

    let core = workshop.path().join("core");
    let len = fs::metadata(&core).unwrap().len();
    // gdb adds the library's own code, in which it has a breakpoint. A freed draft would add 32 MiB.
    assert!(len < if writer == "gdb" { 28 << 20 } else { 16 << 20 }, "{len} bytes");
    let mut gdb = GDB.command()?;
    for index in 0..5 {
        gdb.arg(format!("-ex=printf \"<%d>\", ((char *)entries[{index}])[1]"));
    }
    let printed = stdout_of(gdb.args(["-nx", "-batch"]).args([&program, &core]));
    assert!(printed.ends_with("<10><11><12><13><14>"), "{printed}");
    Ok(())
}
