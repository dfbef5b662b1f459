//! A program's end gives the output and the files that its native build gives.

use std::{collections::BTreeMap, ffi::OsString, fs, process::Command};

use jitport_tests::{
    emulator,
    harness::{Outcome, Trial},
    process::{Finished, run, run_with_input},
    tests,
    tools::Missing,
    workshop::Workshop,
};

use crate::{
    controller::{MemoryManager, option},
    interpreters::{clang_repl, lli},
};

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        lli_runs_exit_handlers,
        a_librarys_slow_destructor_finishes,
        cout_works_without_the_runtime,
        a_crash_in_an_exit_handler_is_no_success,
        unsynchronized_streams_are_flushed,
        clang_repl_ends_its_cells_in_order,
        a_std_thread_that_exits_destroys_its_captures,
    ];
    tests.extend(tests![for MemoryManager::ALL =>
        c_handlers_run_and_files_are_flushed,
        objects_end_in_order,
        threads_keep_their_code,
        a_library_may_call_the_program_until_the_process_exits,
    ]);
    tests
}

/// What a run has printed and written.
#[derive(Debug, PartialEq)]
struct Traces {
    stdout: String,
    files: BTreeMap<OsString, String>,
}

fn traces_of(command: &mut Command) -> (Traces, Finished) {
    let folder = Workshop::new();
    let finished = run(command.current_dir(folder.path()));
    let files = fs::read_dir(folder.path()).unwrap().map(Result::unwrap);
    let files = files.map(|file| (file.file_name(), fs::read_to_string(file.path()).unwrap()));
    (Traces { stdout: finished.stdout.clone(), files: files.collect() }, finished)
}

/// Compares `command`, which runs `program` with the argument `way`, with a native run.
#[track_caller]
pub(crate) fn assert_native(program: &str, way: &str, command: &mut Command) -> Outcome {
    emulator::rule_out("a native build to compare with")?;
    let workshop = Workshop::new();
    let (expected, native) =
        traces_of(Command::new(workshop.compile(program, "exe", ["-pthread"])?).arg(way));
    assert!(!expected.stdout.is_empty(), "{native}");
    let (traces, finished) = traces_of(command);
    assert_eq!(traces, expected, "{finished}");
    // LLVM's controllers cannot learn the status of a call of `exit`.
    if way != "exit" {
        assert_eq!(finished.status, native.status, "{finished}");
        assert_eq!(finished.stderr.trim(), native.stderr.trim(), "{finished}");
    }
    Ok(())
}

fn c_handlers_run_and_files_are_flushed(manager: MemoryManager) -> Outcome {
    const PROGRAM: &str = "endings/handlers.c";
    let workshop = Workshop::new();
    let object = workshop.object(PROGRAM)?;
    for way in ["return", "exit"] {
        for mut jitlink in [manager.jitlink()?, manager.jitlink_with_runtime()?] {
            assert_native(PROGRAM, way, jitlink.arg(&object).args(["--args", way]))?;
        }
    }
    Ok(())
}

fn lli_runs_exit_handlers() -> Outcome {
    let workshop = Workshop::new();
    assert_native("endings/handlers.c", "return", lli()?.arg(workshop.ir("endings/handlers.c")?))
}

fn a_crash_in_an_exit_handler_is_no_success() -> Outcome {
    let workshop = Workshop::new();
    let object = workshop.object("endings/handlers.c")?;
    let manager = MemoryManager::DEFAULT;
    for mut jitlink in [manager.jitlink()?, manager.jitlink_with_runtime()?] {
        let (_, finished) = traces_of(jitlink.arg(&object).args(["--args", "crash"]));
        finished.assert_status(1).assert_complained_of("SIGSEGV");
    }
    Ok(())
}

fn objects_end_in_order(manager: MemoryManager) -> Outcome {
    assert_objects_end_natively(|| manager.jitlink_with_runtime())
}

pub(crate) fn assert_objects_end_natively(
    jitlink: impl Fn() -> Result<Command, Missing>,
) -> Outcome {
    const PROGRAM: &str = "endings/objects.cpp";
    let workshop = Workshop::new();
    let object = workshop.compile(PROGRAM, "o", ["-c", "-femulated-tls"])?;
    ["return", "exit"].into_iter().try_for_each(|way| {
        assert_native(PROGRAM, way, jitlink()?.arg(&object).args(["--args", way]))
    })
}

fn unsynchronized_streams_are_flushed() -> Outcome {
    const PROGRAM: &str = "endings/unsynced.cpp";
    let workshop = Workshop::new();
    let mut jitlink = MemoryManager::DEFAULT.jitlink()?;
    assert_native(PROGRAM, "return", jitlink.arg(workshop.object(PROGRAM)?))
}

fn threads_keep_their_code(manager: MemoryManager) -> Outcome {
    let workshop = Workshop::new();
    let object = workshop.object("endings/threads.cpp")?;
    for kind in ["posix", "c11", "std"] {
        for mut jitlink in [manager.jitlink()?, manager.jitlink_with_runtime()?] {
            let finished = run(jitlink.arg(&object).args(["--args", kind]));
            finished.assert_status(0).assert_stdout("running\n").assert_quiet();
        }
    }
    Ok(())
}

fn clang_repl_ends_its_cells_in_order() -> Outcome {
    let cells = r#"extern "C" int puts(const char *); extern "C" int atexit(void (*)());
struct Loud { const char *name; ~Loud() { puts(name); } };
Loud early{"early"};
int registered = atexit([] { puts("handler"); });
Loud late{"late"};
Loud undone{"undone"};
%undo
%quit
"#;
    let finished = run_with_input(&mut clang_repl()?, cells);
    finished.assert_status(0).assert_quiet();
    assert_eq!(finished.stdout.trim(), "undone\nlate\nhandler\nearly");
    Ok(())
}

fn a_std_thread_that_exits_destroys_its_captures() -> Outcome {
    const PROGRAM: &str = "endings/thread_exit.cpp";
    let workshop = Workshop::new();
    let mut jitlink = MemoryManager::DEFAULT.jitlink()?;
    assert_native(PROGRAM, "return", jitlink.arg(workshop.object(PROGRAM)?))
}

fn cout_works_without_the_runtime() -> Outcome {
    const PROGRAM: &str = "endings/hello.cpp";
    let workshop = Workshop::new();
    let mut jitlink = MemoryManager::DEFAULT.jitlink()?;
    assert_native(PROGRAM, "return", jitlink.arg(workshop.object(PROGRAM)?))
}

fn a_library_may_call_the_program_until_the_process_exits(manager: MemoryManager) -> Outcome {
    const PROGRAM: &str = "endings/is_called_back.c";
    let workshop = Workshop::new();
    let object = workshop.object(PROGRAM)?;
    let library = workshop.shared_library("endings/calls_back.c")?;
    let library = library.to_str().unwrap();
    for mut jitlink in [manager.jitlink()?, manager.jitlink_with_runtime()?] {
        assert_native(PROGRAM, library, jitlink.arg(&object).args(["--args", library]))?;
    }
    Ok(())
}

fn a_librarys_slow_destructor_finishes() -> Outcome {
    let workshop = Workshop::new();
    let library = workshop.shared_library("endings/slow_to_close.c")?;
    let mut jitlink = MemoryManager::DEFAULT.jitlink()?;
    jitlink.arg(option("--preload=", &library)).arg(workshop.object("endings/hello.cpp")?);
    run(&mut jitlink).assert_status(0).assert_stdout("hello\nsaved\n").assert_quiet();
    Ok(())
}
