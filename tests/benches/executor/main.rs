//! `jitport-executor` against `llvm-jitlink-executor`, both driven by `driver.cpp`.

mod run;

use std::process::ExitCode;

use jitport_tests::{
    binaries,
    driver::Driver,
    report::{self, Figure, Report, Target},
    tools::{LLVM_EXECUTOR, Missing},
};

/// The driver's name for the work, the row's name, and the ratio to reach on two cores or more.
const TIMED: [(&str, &str, f64); 5] = [
    ("spawn", "start and end", 2.5),
    ("call", "one call", 1.8),
    ("in-flight", "2,000 calls in flight, each", 6.0),
    ("load-small", "load 1 KiB, call, release", 2.8),
    ("load-large", "load 16 MiB, call, release", 1.1),
];

fn main() -> ExitCode {
    report::run(measure)
}

fn measure(report: &mut Report) -> Result<(), Missing> {
    let (ours, peer) = (binaries::executor(), LLVM_EXECUTOR.find()?);
    let driver = Driver::build()?;

    report.against("llvm-jitlink-executor 22");
    let mut row = |figure, arguments: &[&str]| {
        report.compare(figure, || driver.cost(ours, arguments), || driver.cost(&peer, arguments));
    };
    for (work, name, ratio) in TIMED {
        row(Figure::seconds(name, Target::Ratio(ratio)), &[work]);
    }
    row(Figure::bytes("resident memory", Target::Ratio(1.5)), &["resident"]);
    row(Figure::seconds("CPU time in an idle second", Target::AtMost(0.0)), &["idle"]);
    for (work, name) in [("call", "one call"), ("load-small", "load 1 KiB, call, release")] {
        row(Figure::seconds(format!("one core: {name}"), Target::Ratio(1.0)), &[work, "one-core"]);
    }

    let on_ring = Driver::build_on_ring()?;
    report.against("the same, with our side on RingTransport");
    let mut row = |figure, arguments: &[&str]| {
        report.compare(figure, || on_ring.cost(ours, arguments), || driver.cost(&peer, arguments));
    };
    row(Figure::seconds("ring: one call", Target::Ratio(5.0)), &["call"]);
    row(Figure::seconds("ring: load 1 KiB, call, release", Target::Ratio(1.0)), &["load-small"]);

    run::measure(report)
}
