//! The code heap and the buffers against asmjit's `JitAllocator` and plain system calls.
//!
//! Every round of either side is a fresh process, and has the default settings on ours.

mod work;

use std::env;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use jitport::buffer::DataBuffer;
use jitport_tests::process::stdout_of;
use jitport_tests::report::{self, Figure, Report, Target, Unit};
use jitport_tests::tools::{self, Missing};
use jitport_tests::workshop::Workshop;

/// asmjit's settings, by the driver's names. All but the last two keep W^X.
const ASMJIT: [&str; 6] =
    ["dual", "dual-fill", "dual-pools", "dual-pools-fill", "rwx", "rwx-pools"];

/// For rows that are only there to be read.
const ANY: Target = Target::Ratio(0.0);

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
    warm_up(if arguments[1].ends_with("million") { 768 << 20 } else { 128 << 20 });
    stdout_of(Command::new(program).args(arguments)).trim().parse().expect("a number is printed")
}

/// Touches and frees `len` bytes. A hypervisor takes idle memory away from its guest, and the next
/// touch then costs many times what either side does, at random.
fn warm_up(len: usize) {
    let mut memory = DataBuffer::new().expect("address space");
    black_box(memory.append_zeroed(len).expect("memory")).fill(1);
}

fn measure(report: &mut Report) -> Result<(), Missing> {
    if cfg!(not(target_arch = "x86_64")) {
        return Err(Missing::because("the benchmark's functions are x86-64 code"));
    }
    let workshop = Workshop::new();
    let (this, driver) = (env::current_exe().expect("a program"), build_driver(&workshop)?);
    let ours = |work: &str| cost(&this, ["--one-round", work]);
    let row = |report: &mut Report, figure, work: &str, peers: &[&str]| {
        let costs = || peers.iter().map(|peer| cost(&driver, [peer, work]));
        report.compare(figure, || ours(work), || costs().fold(f64::INFINITY, f64::min));
    };
    let time = |name: &str, ratio| Figure::seconds(name, Target::Ratio(ratio));

    report.against("asmjit");
    row(report, time("publish and call: dual mapping", 1.8), "publish", &["dual"]);
    row(report, time("publish and call: RWX", 1.0), "publish", &["rwx"]);
    row(report, time("churn: its best setting", 3.0), "churn", &ASMJIT);
    row(report, time("two threads: its best W^X setting", 3.0), "threads", &ASMJIT[..4]);
    let memory =
        Figure::bytes("memory for 20,000 functions", Target::AtMost(1.25 * work::code_len()));
    row(report, memory, "memory", &["dual"]);
    let mappings = |name| Figure::new(name, Unit::Count, Target::AtMost(31.0));
    row(report, mappings("mappings for them"), "mappings", &["dual"]);
    row(report, mappings("mappings with every other one freed"), "mappings-halved", &["dual"]);
    let one = Figure::bytes("memory for one function", Target::AtMost(255.0 * 1024.0));
    row(report, one, "one", &["dual"]);

    report.against("the same with 20,000 functions");
    for (name, work) in [("publish and call", "publish"), ("churn", "churn")] {
        let figure = time(&format!("a million functions: {name}"), 0.5);
        report.compare(figure, || ours(&format!("{work}-million")), || ours(work));
    }

    let works = [("publish and call", "publish"), ("churn", "churn"), ("two threads", "threads")];
    for (heading, peer, growth) in
        [("mmap and mprotect", "mmap", Target::Ratio(50.0)), ("the prefaulted limit", "limit", ANY)]
    {
        report.against(heading);
        for (name, work) in works {
            row(report, Figure::seconds(format!("{name}: {peer}"), ANY), work, &[peer]);
        }
        row(
            report,
            Figure::seconds(format!("grow to 64 MiB by 1 MiB: {peer}"), growth),
            "grow",
            &[peer],
        );
    }
    Ok(())
}

fn build_driver(workshop: &Workshop) -> Result<PathBuf, Missing> {
    tools::library("libasmjit.a", "libasmjit-dev")?;
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/memory/driver.cpp");
    workshop.compile(source, "", ["-O2", "-std=c++17", "-pthread", "-lasmjit"])
}
