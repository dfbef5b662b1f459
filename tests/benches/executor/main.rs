//! `jitport-executor` against `llvm-jitlink-executor`, both driven by `driver.cpp`.

use std::{
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use jitport_tests::{
    binaries,
    process::stdout_of,
    report::{self, Figure, Report, Target},
    tools::{LLVM_CONFIG, LLVM_EXECUTOR, Missing},
    workshop::Workshop,
};

/// The driver's name for the work, the row's name, and the ratio to reach on two cores or more.
const TIMED: [(&str, &str, f64); 5] = [
    ("spawn", "spawn, Setup, disconnect, exit", 2.5),
    ("call", "one call, round trip", 1.8),
    ("in-flight", "2,000 calls in flight, each", 6.0),
    ("load-small", "reserve, initialize 1 KiB, call, release", 2.0),
    ("load-large", "reserve, initialize 16 MiB, call, release", 1.1),
];

fn main() -> ExitCode {
    report::run(measure)
}

fn measure(report: &mut Report) -> Result<(), Missing> {
    let (ours, peer) = (binaries::executor(), LLVM_EXECUTOR.find()?);
    let workshop = Workshop::new();
    let driver = build_driver(&workshop)?;

    report.against("llvm-jitlink-executor 22");
    let mut row = |figure, arguments: &[&str]| {
        let cost = |executor: &Path| {
            let printed = stdout_of(Command::new(&driver).arg(executor).args(arguments));
            printed.trim().parse().expect("the driver prints a number")
        };
        report.compare(figure, || cost(ours), || cost(&peer));
    };
    for (work, name, ratio) in TIMED {
        row(Figure::seconds(name, Target::Ratio(ratio)), &[work]);
    }
    row(Figure::bytes("resident memory after Setup", Target::Ratio(1.5)), &["resident"]);
    row(Figure::seconds("CPU time in an idle second", Target::AtMost(0.0)), &["idle"]);
    for (work, name, _) in TIMED {
        row(Figure::seconds(format!("one core: {name}"), Target::Ratio(1.0)), &[work, "one-core"]);
    }
    Ok(())
}

fn build_driver(workshop: &Workshop) -> Result<PathBuf, Missing> {
    let config = |options: &[&str]| Ok(stdout_of(LLVM_CONFIG.command()?.args(options)));
    let headers = config(&["--includedir"])?;
    if !Path::new(headers.trim()).join("llvm/ExecutionEngine").is_dir() {
        return Err(Missing::new("LLVM's headers", "llvm-22-dev"));
    }
    let flags = config(&["--cxxflags", "--ldflags", "--libs"])?;
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/executor/driver.cpp");
    workshop.compile(source, "", flags.split_whitespace().chain(["-O2", "-pthread"]))
}
