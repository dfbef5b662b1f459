//! gdb, perf, the log and LLVM's libunwind, with a stock controller.

use std::process::Command;

use jitport_tests::{
    binaries,
    harness::{Outcome, Trial},
    perf::Profiler,
    process::run,
    tests,
    tools::{self, GDB, Tool},
    workshop::Workshop,
};

use crate::controller::{MemoryManager, assert_prints, in_our_executor, jitlink_through, option};

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests =
        tests![for ["unstripped", "stripped"] => gdb_finds_a_function_until_its_release];
    tests.extend(tests![for MemoryManager::ALL => perf_names_a_function]);
    tests.extend(tests![for 19..=22 => the_log_decodes_every_message]);
    tests.extend(tests![exceptions_and_backtraces_work_with_llvms_libunwind]);
    tests.extend(tests![for ["preload", "preload-old", "environment-old"] =>
        exceptions_unwind_beside_a_second_unwinder,
    ]);
    tests
}

fn exceptions_unwind_beside_a_second_unwinder(way: &str) -> Outcome {
    let workshop = Workshop::new();
    let program = workshop.object("exceptions.cpp")?;
    let is_old = way.ends_with("old");
    let unwinder = if is_old { tools::old_llvm_libunwind() } else { tools::llvm_libunwind() }?;
    let manager = MemoryManager::DEFAULT;
    for mut jitlink in [manager.jitlink()?, manager.jitlink_with_runtime()?] {
        match way.starts_with("preload") {
            true => jitlink.arg(option("--preload=", &unwinder)),
            false => jitlink.env("LD_PRELOAD", &unwinder),
        };
        assert_prints(
            jitlink.arg(&program),
            "unwound 3\nunwound 2\nunwound 1\ncaught the bottom\ncaught out_of_range\n",
        );
    }
    Ok(())
}

fn gdb_finds_a_function_until_its_release(binary: &str) -> Outcome {
    let workshop = Workshop::new();
    let debuggable = |name| workshop.compile(name, "o", ["-c", "-g"]);
    let mut jitlink = jitlink_through("lists_gdb_entries.sh")?;
    if binary == "stripped" {
        jitlink.env("EXECUTOR", workshop.stripped(binaries::executor())?);
    }
    jitlink.args([debuggable("calls_arithmetic.c")?, debuggable("arithmetic.c")?]);
    let finished = run(jitlink.env("GDB", GDB.find()?));
    finished.assert_status(0).assert_complained_of("No symbol ");
    for line in ["#0  square (n=3) at ", "Symbol \"square\" is a function", "9 16 1.75"] {
        assert_eq!(finished.stdout.matches(line).count(), 1, "{line:?} from {finished}");
    }
    Ok(())
}

fn perf_names_a_function(manager: MemoryManager) -> Outcome {
    let (workshop, profiler) = (Workshop::new(), Profiler::new()?);
    let mut jitlink = manager.jitlink()?;
    jitlink.arg("--perf-support").arg(workshop.compile("hot.c", "o", ["-c", "-g"])?);
    run(&mut profiler.record(&jitlink)?).assert_status(0).assert_stdout(&in_our_executor(""));
    let report = profiler.report()?;
    assert!(report.contains(" hot_loop"), "{report}");
    Ok(())
}

fn the_log_decodes_every_message(version: u32) -> Outcome {
    let workshop = Workshop::new();
    let mut jitlink: Command = Tool::llvm("llvm-jitlink", version, "llvm").command()?;
    jitlink.arg(option("--oop-executor=", binaries::executor())).env("JITPORT_LOG", "debug");
    jitlink.arg(workshop.compile("arguments.c", "o", ["-c", "-g"])?).args(["--args", "a\nb"]);
    let finished = run(&mut jitlink);
    finished.assert_status(1).assert_stdout(&in_our_executor("[a\nb]\n"));

    for text in [
        &format!("-> Setup {}", std::env::consts::ARCH),
        "(\"printf\", false)",
        "run_as_main_wrapper (0x",
        "[\"a\\nb\"])\n",
    ] {
        finished.assert_complained_of(text);
    }
    // As actions or as calls, and from the Setup or a look-up, depending on the version.
    finished.assert_complained_of(" llvm_orc_registerEHFrame");
    finished.assert_complained_of(" llvm_orc_registerJITLoaderGDB");
    for line in finished.stderr.lines() {
        let words: Vec<_> = line.splitn(6, ' ').collect();
        let is_decoded = match words[..] {
            ["jitport:", "->", "Setup", ..] => true,
            ["jitport:", _, "Call" | "Result", _, name, value] => {
                name.contains("llvm_orc") && !value.starts_with('<')
            }
            _ => false,
        };
        assert!(is_decoded, "{line}");
    }
    Ok(())
}

fn exceptions_and_backtraces_work_with_llvms_libunwind() -> Outcome {
    let (workshop, libunwind) = (Workshop::new(), tools::llvm_libunwind()?);
    let jitlink = || {
        MemoryManager::DEFAULT.jitlink().map(|mut jitlink| {
            jitlink.env("LD_PRELOAD", &libunwind);
            jitlink
        })
    };
    assert_prints(
        jitlink()?.arg(workshop.object("exceptions.cpp")?),
        "unwound 3\nunwound 2\nunwound 1\ncaught the bottom\ncaught out_of_range\n",
    );
    run(jitlink()?.arg(workshop.compile("uncaught.cpp", "o", ["-c", "-g"])?))
        .assert_complained_of("what():  nobody catches this")
        .assert_complained_of(" main+0x");
    Ok(())
}
