//! The runtime's hot paths against what a JIT would otherwise be built on.

#![allow(unsafe_code, reason = "calls malloc and free")]

mod lookup;

use std::hint::black_box;
use std::process::ExitCode;
use std::time::Instant;

use jitport::runtime::{Assumption, Hold, Runtime};
use jitport_tests::report::{self, Figure, Report, Target};

fn main() -> ExitCode {
    report::run(|report| {
        lookup::measure(report);
        let runtime = Runtime::new(()).expect("a runtime");
        entering(report, &runtime);
        generators(report, &runtime);
        invalidation(report, &runtime);
        Ok(())
    })
}

/// The seconds that each of `count` steps takes.
#[inline(never)]
fn each(count: usize, step: impl FnMut(usize)) -> f64 {
    let start = Instant::now();
    (0..count).for_each(step);
    start.elapsed().as_secs_f64() / count as f64
}

fn entering(report: &mut Report, runtime: &Runtime) {
    const COUNT: usize = 5_000_000;
    report.against("crossbeam-epoch");
    report.compare(
        Figure::seconds("enter and leave", Target::Ratio(1.0)),
        || each(COUNT, |_| _ = black_box(&black_box(runtime).enter().expect("a guard"))),
        || each(COUNT, |_| _ = black_box(&crossbeam_epoch::pin())),
    );
}

fn generators(report: &mut Report, runtime: &Runtime) {
    const COUNT: usize = 2_000_000;
    const SPILL_LEN: usize = 208;
    const FRAME_LEN: usize = SPILL_LEN + size_of::<jitport::runtime::Footer>();
    let mut builder = runtime.builder("generator").expect("a builder");
    builder.generator(SPILL_LEN as u32, 0).expect("a generator");
    let function =
        builder.publish(runtime.heap().publish(&[0]).expect("code")).expect("a function");
    let guard = runtime.enter().expect("a guard");
    let make = || guard.generator(black_box(&function), None).expect("a frame");
    // SAFETY: `malloc` has no preconditions.
    let malloc = || unsafe { libc::malloc(black_box(FRAME_LEN)) };
    // SAFETY: each block is freed once.
    let free = |block| unsafe { libc::free(black_box(block)) };

    report.against("malloc and free");
    report.compare(
        Figure::seconds("a generator frame", Target::Ratio(2.0)),
        || each(COUNT, |_| guard.recycle(black_box(make()))),
        || each(COUNT, |_| free(malloc())),
    );
}

fn invalidation(report: &mut Report, runtime: &Runtime) {
    let dependent = |assumption: &Assumption| {
        let mut builder = runtime.builder("dependent").expect("a builder");
        builder.assume(assumption).expect("a subscription");
        builder.publish(runtime.heap().publish(&[0]).expect("code")).expect("a function")
    };
    // Both sides invalidate as many functions, so that they miss the caches alike.
    let per_function = |dependents: usize| {
        let assumption = |_| runtime.assumption().expect("an assumption");
        let all: Vec<_> = (0..100_000 / dependents).map(assumption).collect();
        let functions: Vec<Hold> =
            (0..100_000).map(|at| dependent(&all[at / dependents])).collect();
        let seconds = each(all.len(), |at| all[at].invalidate());
        assert!(functions.iter().all(|function| !function.is_valid()));
        seconds / dependents as f64
    };
    report.against("the same with 100 dependents");
    let figure = Figure::seconds("invalidate 100,000 dependents: each", Target::Ratio(0.5));
    report.compare(figure, || per_function(100_000), || per_function(100));
}
