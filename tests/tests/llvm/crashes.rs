//! What the user of a stock controller is told when the program dies.

use std::{fmt, process::Command};

use jitport_tests::{
    harness::{Outcome, Trial},
    process::{Finished, run},
    sanitizer, tests,
    tools::{self, Missing},
    workshop::Workshop,
};

use crate::controller::{in_our_executor, jitlink_through, option};

#[derive(Clone, Copy)]
struct Fault {
    /// What `faults.c` calls it.
    way: &'static str,
    report: &'static str,
    function: &'static str,
    signal: i32,
}

const FAULTS: [Fault; 5] = [
    Fault::new("store", "SIGSEGV at address 0x8 in ", libc::SIGSEGV),
    Fault::new("give_up", "SIGABRT in ", libc::SIGABRT),
    if cfg!(target_arch = "aarch64") {
        Fault::new("trap", "SIGTRAP at address 0x", libc::SIGTRAP)
    } else {
        Fault::new("trap", "SIGILL at address 0x", libc::SIGILL)
    },
    Fault::new("call_wildly", "SIGSEGV at address 0x1230 in ", libc::SIGSEGV),
    Fault {
        function: "recurse",
        ..Fault::new("overflow", "stack overflow at address 0x", libc::SIGSEGV)
    },
];

impl Fault {
    const fn new(way: &'static str, report: &'static str, signal: i32) -> Self {
        Self { way, report, function: way, signal }
    }

    /// Runs it on the thread of the call and on one of the program's own.
    fn provoke(self, flags: &[&str]) -> Result<[Finished; 2], Missing> {
        let workshop = Workshop::new();
        let program = workshop.compile("faults.c", "o", flags)?;
        let provoke = |thread: Option<&str>| {
            let finished = run(jitlink()?.arg(&program).args(["--args", self.way]).args(thread));
            assert_ended(&finished, "", 128 + self.signal);
            assert!(headline(&finished).starts_with(self.report), "{finished}");
            Ok(finished)
        };
        Ok([provoke(None)?, provoke(Some("thread"))?])
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.way)
    }
}

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![for FAULTS =>
        a_debug_object_gives_function_and_line,
        without_one_the_allocation_is_named,
    ];
    tests.extend(tests![
        a_corrupt_heap_is_reported,
        a_crash_that_holds_mallocs_only_lock_is_reported_briefly,
        the_programs_own_handler_may_recover,
        the_programs_own_handler_may_pass_the_signal_on,
        exit_is_reported_with_its_status,
        exit_can_be_quiet,
        an_uncaught_exception_says_what_it_is,
        a_stack_overflow_on_a_std_thread_is_reported,
        an_endless_call_is_ended_and_located,
        a_hoarder_is_ended,
        a_forked_child_may_return_from_main,
        a_forked_child_stays_off_the_connection,
    ]);
    tests
}

fn jitlink() -> Result<Command, Missing> {
    jitlink_through("tells_status.sh")
}

fn faults(workshop: &Workshop, way: &str) -> Result<Command, Missing> {
    let mut command = jitlink()?;
    command.arg(workshop.compile("faults.c", "o", ["-c", "-g"])?).args(["--args", way]);
    Ok(command)
}

/// The file and line of `text` in `faults.c`.
pub(crate) fn place_of(text: &str) -> String {
    let index = include_str!("../../programs/faults.c").lines().position(|it| it.contains(text));
    format!("faults.c:{}\n", index.unwrap() + 1)
}

#[track_caller]
fn headline(finished: &Finished) -> &str {
    let mut lines = finished.stderr.split_inclusive('\n');
    let line = lines.find_map(|line| line.strip_prefix("jitport: "));
    line.unwrap_or_else(|| panic!("no report from {finished}"))
}

/// The program's buffered output must survive its death.
#[track_caller]
fn assert_ended(finished: &Finished, output: &str, status: i32) {
    finished.assert_stdout(&in_our_executor(&format!("{output}status {status}\n")));
}

#[track_caller]
fn assert_blames(finished: &Finished, function: &str, line: &str) {
    let headline = headline(finished);
    assert!(headline.contains(&format!(" in {function}+0x")), "{finished}");
    assert!(headline.ends_with(&place_of(line)), "{finished}");
}

fn a_debug_object_gives_function_and_line(fault: Fault) -> Outcome {
    for finished in fault.provoke(&["-c", "-g"])? {
        assert_blames(&finished, fault.function, &format!(" {}(", fault.function));
        let caller = match fault.function {
            "recurse" => place_of("int recurse("),
            _ => place_of("WAYS[i].function()"),
        };
        let (_, backtrace) = finished.stderr.split_once("  #1 ").expect("a backtrace");
        assert!(backtrace.contains(&caller), "{finished}");
    }
    Ok(())
}

fn without_one_the_allocation_is_named(fault: Fault) -> Outcome {
    let hex = |text: &str| u64::from_str_radix(text.trim().trim_start_matches("0x"), 16).unwrap();
    for finished in fault.provoke(&["-c"])? {
        let (_, place) = headline(&finished).split_once(" in allocation ").expect("an allocation");
        let (start, offset) = place.split_once('+').unwrap();
        assert!(hex(start) % 4096 == 0 && hex(offset) < 4096, "{finished}");
        let frame = format!("{:#014x} allocation {place}", hex(start) + hex(offset));
        finished.assert_complained_of(&frame);
    }
    Ok(())
}

fn a_corrupt_heap_is_reported() -> Outcome {
    sanitizer::rule_out("the C library's own `malloc`")?;
    let finished = run(&mut faults(&Workshop::new(), "corrupt_heap")?);
    assert_ended(&finished, "", 128 + libc::SIGABRT);
    assert_blames(&finished, "corrupt_heap", "    block = malloc");
    Ok(())
}

fn a_crash_that_holds_mallocs_only_lock_is_reported_briefly() -> Outcome {
    sanitizer::rule_out("the C library's own `malloc`")?;
    let finished = run(faults(&Workshop::new(), "free_twice")?.env("MALLOC_ARENA_MAX", "1"));
    assert_ended(&finished, "", 128 + libc::SIGABRT);
    finished.assert_complained_of("jitport: SIGABRT in code at 0x");
    Ok(())
}

fn the_programs_own_handler_may_recover() -> Outcome {
    let workshop = Workshop::new();
    assert_ended(run(&mut faults(&workshop, "survive")?).assert_quiet(), "recovered\n", 0);

    let finished = run(&mut faults(&workshop, "survive_once")?);
    assert_ended(&finished, "recovered\n", 128 + libc::SIGSEGV);
    assert_blames(&finished, "store", "void store(");
    Ok(())
}

fn the_programs_own_handler_may_pass_the_signal_on() -> Outcome {
    let finished = run(&mut faults(&Workshop::new(), "chain")?);
    assert_ended(&finished, "passing it on\n", 128 + libc::SIGSEGV);
    assert_blames(&finished, "store", "void store(");
    Ok(())
}

fn exit_is_reported_with_its_status() -> Outcome {
    for thread in [None, Some("thread")] {
        let finished = run(faults(&Workshop::new(), "leave")?.args(thread));
        assert_ended(&finished, "", 3);
        assert_eq!(headline(&finished), "JIT'd code called exit(3)\n");
    }
    Ok(())
}

fn exit_can_be_quiet() -> Outcome {
    let finished = run(faults(&Workshop::new(), "leave")?.env("JITPORT_QUIET_EXIT", "1"));
    assert_ended(&finished, "", 3);
    assert!(!finished.stderr.contains("jitport:"), "{finished}");
    Ok(())
}

fn a_stack_overflow_on_a_std_thread_is_reported() -> Outcome {
    let workshop = Workshop::new();
    let program = workshop.compile("overflows_std_thread.cpp", "o", ["-c", "-g"])?;
    run(jitlink()?.arg(&program))
        .assert_complained_of("jitport: stack overflow at address 0x")
        .assert_complained_of(" in recurse(int)+0x");
    Ok(())
}

fn an_uncaught_exception_says_what_it_is() -> Outcome {
    let workshop = Workshop::new();
    let program = workshop.compile("uncaught.cpp", "o", ["-c", "-g"])?;
    for runtime in [None, Some(option("--orc-runtime=", &tools::orc_runtime()?))] {
        let finished = run(jitlink()?.args(&runtime).arg(&program));
        assert_ended(&finished, "", 128 + libc::SIGABRT);
        finished.assert_complained_of("what():  nobody catches this");
        // With the runtime, llvm-jitlink registers no debug objects.
        let thrower = if runtime.is_some() { "allocation 0x" } else { "complain(int)+0x" };
        finished.assert_complained_of(&format!("SIGABRT in {thrower}"));
        finished.assert_complained_of(" std::terminate()+0x");
    }
    Ok(())
}

fn an_endless_call_is_ended_and_located() -> Outcome {
    sanitizer::rule_out_thread("a signal to reach a loop at once")?;
    let finished = run(faults(&Workshop::new(), "spin")?.env("JITPORT_CALL_TIMEOUT", "1500ms"));
    assert_ended(&finished, "", 124);
    finished.assert_complained_of("a call ran past the call timeout of 1.5s");
    assert_blames(&finished, "spin", "/* spins */");
    Ok(())
}

fn a_hoarder_is_ended() -> Outcome {
    let finished = run(faults(&Workshop::new(), "hoard")?.env("JITPORT_MAX_MEMORY", "64MiB"));
    assert_ended(&finished, "", 125);
    finished.assert_complained_of("resident memory grew past the memory limit of 67108864 bytes");
    Ok(())
}

fn a_forked_child_may_return_from_main() -> Outcome {
    let workshop = Workshop::new();
    let objects = [workshop.object("forks.c")?, workshop.object("arithmetic.c")?];
    for runtime in [None, Some(option("--orc-runtime=", &tools::orc_runtime()?))] {
        let finished = run(jitlink()?.args(runtime).args(&objects));
        finished.assert_status(0).assert_quiet();
        assert_ended(&finished, "child;child gave 5, parent has 16\n", 0);
    }
    Ok(())
}

fn a_forked_child_stays_off_the_connection() -> Outcome {
    let workshop = Workshop::new();
    let mut jitlink = jitlink()?;
    jitlink.arg(option("--orc-runtime=", &tools::orc_runtime()?)).arg(workshop.object("forks.c")?);
    let finished =
        run(jitlink.arg("-lazy").arg(workshop.object("arithmetic.c")?).args(["--args", "x"]));
    finished.assert_status(0).assert_complained_of("belongs to the parent of this forked process");
    assert_ended(&finished, "child gave -1, parent has 16\n", 0);
    Ok(())
}
