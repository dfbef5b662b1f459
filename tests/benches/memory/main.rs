//! The code heap and the buffers against asmjit's `JitAllocator` and plain system calls.
//!
//! Every round of either side is a fresh process, and has the default settings on ours.

mod lljit;
mod work;

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use jitport_tests::c_library::Library;
use jitport_tests::process::stdout_of;
use jitport_tests::report::{self, Figure, Report, Target, Unit};
use jitport_tests::tools::{self, Missing};
use jitport_tests::workshop::Workshop;

/// asmjit's settings, by the driver's names. All but the last two keep W^X.
const ASMJIT: [&str; 6] =
    ["dual", "dual-fill", "dual-pools", "dual-pools-fill", "rwx", "rwx-pools"];

fn main() -> ExitCode {
    if let [_, flag, work] = &env::args().collect::<Vec<_>>()[..]
        && flag == "--one-round"
    {
        println!("{}", work::measure(work));
        return ExitCode::SUCCESS;
    }
    report::run(measure)
}

/// Runs one round. The last argument names the work.
fn cost(program: &Path, arguments: [&str; 2]) -> f64 {
    stdout_of(Command::new(program).args(arguments)).trim().parse().expect("a number is printed")
}

fn measure(report: &mut Report) -> Result<(), Missing> {
    if cfg!(not(target_arch = "x86_64")) {
        return Err(Missing::because("the benchmark's functions are x86-64 code"));
    }
    let workshop = Workshop::new();
    let (this, driver) = (env::current_exe().expect("a program"), build_driver(&workshop)?);
    let ours = |work: &str| cost(&this, ["--one-round", work]);
    let from_c = |work: &str| cost(&driver, ["c", work]);
    let best = |work: &str, peers: &[&str]| {
        peers.iter().map(|peer| cost(&driver, [peer, work])).fold(f64::INFINITY, f64::min)
    };
    let row = |report: &mut Report, figure, work: &str, peers: &[&str]| {
        report.compare(figure, || ours(work), || best(work, peers));
    };
    let time = |name: &str, ratio| Figure::seconds(name, Target::Ratio(ratio));

    report.against("asmjit");
    for (figure, work, peers) in asmjit_rows("") {
        row(report, figure, work, peers);
    }
    report.against("asmjit, through our C library");
    for (figure, work, peers) in asmjit_rows("from C: ") {
        if !["publish", "churn", "threads", "one"].contains(&work) {
            continue;
        }
        report.compare(figure, || from_c(work), || best(work, peers));
    }
    report.against("asmjit's JitRuntime, through our adapter");
    for (figure, work) in [
        (time("JitRuntime: assemble, add, call, release", 1.0), "life"),
        (Figure::seconds("JitRuntime: the release alone", Target::None), "life-release"),
    ] {
        report.compare(figure, || from_c(work), || best(work, &["rwx"]));
    }

    report.against("the same with 20,000 functions");
    for (name, work) in [("publish and call", "publish"), ("churn", "churn")] {
        let figure = time(&format!("a million functions: {name}"), 0.5);
        report.compare(figure, || ours(&format!("{work}-million")), || ours(work));
    }

    report.against("mmap and mprotect");
    row(report, Figure::seconds("publish and call: mmap", Target::None), "publish", &["mmap"]);
    row(report, Figure::seconds("patch and call: mmap", Target::None), "patch", &["mmap"]);
    row(report, time("grow a buffer to 64 MiB by 1 MiB", 50.0), "grow", &["mmap"]);
    lljit::measure(report)
}

/// Each row's figure, its work, and the settings of asmjit whose best it is held against.
fn asmjit_rows(prefix: &str) -> [(Figure, &'static str, &'static [&'static str]); 9] {
    let figure = |name: &str, unit, target| Figure::new(format!("{prefix}{name}"), unit, target);
    let time = |name, ratio| figure(name, Unit::Seconds, Target::Ratio(ratio));
    let memory = |name, most| figure(name, Unit::Bytes, Target::AtMost(most));
    let mappings = |name| figure(name, Unit::Count, Target::AtMost(31.0));
    [
        (time("publish and call: dual mapping", 2.5), "publish", &["dual"]),
        (time("publish and call: RWX", 1.5), "publish", &["rwx"]),
        (time("churn: its best setting", 4.0), "churn", &ASMJIT),
        (time("two threads: its best W^X setting", 3.0), "threads", &ASMJIT[..4]),
        (time("run 20 MB in random order: RWX", 1.0), "run", &["rwx"]),
        (figure("patch and call: RWX", Unit::Seconds, Target::None), "patch", &["rwx"]),
        (memory("resident for 20,000 functions", 1.25 * work::code_len()), "memory", &["dual"]),
        (mappings("mappings, with every other one freed"), "mappings", &["dual"]),
        (memory("resident for one function", 48.0 * 1024.0), "one", &["dual"]),
    ]
}

fn build_driver(workshop: &Workshop) -> Result<PathBuf, Missing> {
    tools::library("libasmjit.a", "libasmjit-dev")?;
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/memory/driver.cpp");
    let flags = ["-O2", "-std=c++17", "-pthread", "-lasmjit"].map(String::from);
    workshop.compile(source, "", flags.into_iter().chain(Library::Plain.flags()?))
}
