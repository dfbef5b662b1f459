//! `JitModule` against cranelift-jit's `JITModule`, both with their defaults.
//!
//! Every round of either side is a fresh process.

#![allow(unsafe_code, reason = "runs the code that it compiles")]

mod isolated;
mod sides;
mod traps;
mod work;

use std::env;
use std::process::{Command, ExitCode};

use cranelift_jit::JITModule;
use jitport_cranelift::JitModule;
use jitport_tests::process::stdout_of;
use jitport_tests::report::{self, Figure, Target};

/// Where both sides run the same instructions from one page, only noise parts them.
const SAME: Target = Target::Ratio(0.97);

fn main() -> ExitCode {
    jitport::controller::serve_if_spawned();
    if let [_, side, work] = &env::args().collect::<Vec<_>>()[..] {
        let measure = match side.as_str() {
            "--ours" => Some(work::measure::<JitModule> as fn(&str) -> f64),
            "--peer" => Some(work::measure::<JITModule> as _),
            _ => None,
        };
        if let Some(measure) = measure {
            println!("{}", measure(work));
            return ExitCode::SUCCESS;
        }
    }
    report::run(|report| {
        report.against("cranelift-jit");
        for (figure, work) in [
            (Figure::seconds("define from bytes, finalize and call", Target::Ratio(6.0)), "define"),
            (Figure::seconds("the same with compilation", Target::None), "compile"),
            (Figure::bytes("memory for 20,000 functions", Target::Ratio(5.0)), "memory"),
            (
                Figure::seconds("100 to a finalize: from bytes", Target::Ratio(1.0)),
                "define-batched",
            ),
            (
                Figure::seconds("100 to a finalize: with compilation", Target::None),
                "compile-batched",
            ),
            (Figure::bytes("100 to a finalize: memory", Target::Ratio(0.91)), "memory-batched"),
            (Figure::seconds("run: each of them in turn", Target::Ratio(1.0)), "run-all"),
            (Figure::seconds("run: a recursive call", SAME), "run-recursive"),
            (Figure::seconds("run: a replaceable recursive call", Target::None), "run-replaceable"),
            (Figure::seconds("redefine and call", Target::None), "redefine"),
            (Figure::bytes("growth over 200,000 redefinitions", Target::AtMost(65536.0)), "growth"),
        ] {
            report.compare(figure, || cost("--ours", work), || cost("--peer", work));
        }
        traps::compare(report);
        isolated::compare(report);
        Ok(())
    })
}

fn cost(side: &str, work: &str) -> f64 {
    // A hypervisor takes idle memory away from its guest, and the next touch then costs many times
    // what either side does, at random.
    std::hint::black_box(vec![1u8; 128 << 20]);
    let mut this = Command::new(env::current_exe().expect("a program"));
    stdout_of(this.args([side, work])).trim().parse().expect("a number is printed")
}
