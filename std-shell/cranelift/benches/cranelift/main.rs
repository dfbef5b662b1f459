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

/// How many functions are finalized together, and the targets for time and memory.
const BATCHES: [(usize, Target, Target); 4] = [
    (1, Target::Ratio(6.0), Target::Ratio(8.0)),
    (10, Target::Ratio(1.5), Target::Ratio(1.0)),
    (100, Target::Ratio(1.0), Target::Ratio(0.91)),
    (20_000, Target::Ratio(1.0), Target::Ratio(0.91)),
];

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
        for (batch, time, memory) in BATCHES {
            for (figure, work) in [
                (Figure::seconds(format!("{batch} to a finalize: from bytes"), time), "define"),
                (Figure::bytes(format!("{batch} to a finalize: memory"), memory), "memory"),
            ] {
                let work = &format!("{work}/{batch}");
                report.compare(figure, || cost("--ours", work), || cost("--peer", work));
            }
        }
        for (figure, work) in [
            (Figure::seconds("1 to a finalize: with compilation", Target::None), "compile/1"),
            (Figure::seconds("100 to a finalize: with compilation", Target::None), "compile/100"),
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
    let mut this = Command::new(env::current_exe().expect("a program"));
    stdout_of(this.args([side, work])).trim().parse().expect("a number is printed")
}
