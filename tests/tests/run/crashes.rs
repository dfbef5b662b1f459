//! Reports, gdb and perf name the program's functions with no flag, whichever linker has made it.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use jitport_tests::{
    harness::{Outcome, Trial},
    perf::Profiler,
    process::{Finished, run},
    tests,
    tools::{GDB, Missing},
    workshop::{Workshop, source},
};
use rustix::process::Signal;

use crate::jitport_run;

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        a_report_has_the_programs_frames_and_no_others,
        a_crash_in_a_constructor_or_on_a_thread,
        a_std_threads_stack_overflow,
        a_crash_while_another_thread_is_in_dlopen,
        the_timeout_holds,
        the_timeout_holds_when_no_one_reads_the_report,
        gdb_names_functions_and_lines,
        perf_names_functions,
    ]
}

/// A command for each linker.
fn both(program: &str, argument: &str) -> Result<[Command; 2], Missing> {
    let command = |flag| {
        let mut command = jitport_run([source(program)])?;
        command.args([flag, "--", argument]);
        Ok(command)
    };
    Ok([command("-v")?, command("--native")?])
}

/// Each frame as its function and, if it has one, its file's name and line.
fn frames(finished: &Finished) -> Vec<String> {
    let frame = |line: &str| {
        let (_address, frame) = line.strip_prefix("  #")?.split_once(" 0x")?.1.split_once(' ')?;
        let (function, rest) = frame.rsplit_once("+0x")?;
        Some(format!("{function} {}", rest.rsplit('/').next()?))
    };
    finished.stderr.lines().filter_map(frame).collect()
}

const INNER: [&str; 2] =
    ["innermost(int volatile*) faults_deep.cpp:6", "middle(int volatile*) faults_deep.cpp:9"];

fn a_report_has_the_programs_frames_and_no_others() -> Outcome {
    for mut command in both("native/faults_deep.cpp", "main")? {
        let finished = run(&mut command);
        finished.assert_killed_by(Signal::SEGV).assert_complained_of("SIGSEGV at address 0x0 in");
        assert_eq!(
            frames(&finished),
            [INNER[0], INNER[1], "main faults_deep.cpp:23"],
            "{finished}"
        );
    }
    Ok(())
}

fn a_crash_in_a_constructor_or_on_a_thread() -> Outcome {
    for mut command in both("native/faults_deep.cpp", "thread")? {
        for finished in [run(&mut command), run(command.env("EARLY", "1"))] {
            let frames = frames(finished.assert_killed_by(Signal::SEGV));
            assert_eq!(frames[..2], INNER, "{finished}");
            assert_eq!(frames.len(), 3, "{finished}");
        }
    }
    Ok(())
}

fn a_std_threads_stack_overflow() -> Outcome {
    for mut command in both("overflows_std_thread.cpp", "")? {
        let finished = run(&mut command);
        finished.assert_killed_by(Signal::SEGV).assert_complained_of("stack overflow");
        finished.assert_complained_of(" in recurse(int)+");
    }
    Ok(())
}

fn a_crash_while_another_thread_is_in_dlopen() -> Outcome {
    let workshop = Workshop::new();
    let plug_in = "#include <pthread.h>
        void *fail(void *place) { return *(void *volatile *)place; }
        __attribute__((constructor)) void start(void) {
          pthread_t thread;
          pthread_create(&thread, 0, fail, 0), pthread_join(thread, 0);
        }";
    let plug_in = workshop.shared_library(workshop.write("plug.c", plug_in).to_str().unwrap())?;
    let host = "#include <dlfcn.h>\nint main(int c, char **v) { return !dlopen(v[1], RTLD_NOW); }";
    let finished = run(jitport_run([workshop.write("host.c", host)])?.arg("--").arg(plug_in));
    finished.assert_killed_by(Signal::SEGV).assert_complained_of(" fail+");
    Ok(())
}

fn the_timeout_holds_when_no_one_reads_the_report() -> Outcome {
    let workshop = Workshop::new();
    let sleeps = "#include <unistd.h>\nint main(void) { return sleep(20); }";
    let mut command = jitport_run([workshop.write("sleeps.c", sleeps)])?;
    // With this flag the program has no handler, and the watchdog itself reports.
    command.arg("-static").env("JITPORT_CALL_TIMEOUT", "100ms").stderr(io::pipe().unwrap().1);
    assert_eq!(command.status().unwrap().signal(), Some(Signal::KILL.as_raw()));
    Ok(())
}

fn the_timeout_holds() -> Outcome {
    for mut command in both("native/faults_deep.cpp", "forever")? {
        let finished = run(command.env("JITPORT_CALL_TIMEOUT", "1s"));
        finished.assert_status(124).assert_complained_of("timeout of 1s in ");
        finished.assert_complained_of("faults_deep.cpp:22");
    }
    Ok(())
}

fn gdb_names_functions_and_lines() -> Outcome {
    for command in both("native/faults_deep.cpp", "main")? {
        let mut gdb = GDB.command()?;
        gdb.args(["-nx", "-batch", "-ex", "run", "-ex", "backtrace", "--args"]);
        gdb.arg(command.get_program()).args(command.get_args());
        let finished = run(gdb.env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR")));
        let names = |function, line| {
            finished.stdout.lines().any(|it| it.contains(function) && it.ends_with(line))
        };
        assert!(names("innermost", "faults_deep.cpp:6") && names("middle", ":9"), "{finished}");
    }
    Ok(())
}

fn perf_names_functions() -> Outcome {
    let ([command, _], profiler) = (both("native/faults_deep.cpp", "spin")?, Profiler::new()?);
    run(profiler.record(&command)?.env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR")))
        .assert_status(0);
    let report = profiler.report()?;
    assert!(report.contains("] spin"), "{report}");
    Ok(())
}
