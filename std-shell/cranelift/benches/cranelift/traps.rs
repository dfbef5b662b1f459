//! `catch_traps`, beside a plain call of the same function.

use std::hint::black_box;
use std::time::{Duration, Instant};

use cranelift_codegen::Context;
use cranelift_codegen::ir::TrapCode;
use cranelift_module::{Linkage, Module, default_libcall_names};
use jitport::Addr;
use jitport_cranelift::{JitBuilder, JitModule, Limits, catch_traps, catch_traps_with};
use jitport_tests::report::{Figure, Report, Target};

type Add = unsafe extern "C" fn(i64, i64) -> i64;

/// It adds, since a division would hide the cost of `catch_traps`.
const FUNCTION: &str = "function %f(i64, i64) -> i64 system_v {
    block0(v0: i64, v1: i64): trapz v1, user1  v2 = iadd v0, v1  return v2 }";

pub(crate) fn compare(report: &mut Report) {
    let mut module = JitModule::new(JitBuilder::new(default_libcall_names()).unwrap()).unwrap();
    let ir = cranelift_reader::parse_functions(FUNCTION).unwrap().remove(0);
    let id = module.declare_function("add", Linkage::Local, &ir.signature).unwrap();
    module.define_function(id, &mut Context::for_function(ir)).unwrap();
    module.finalize_definitions().unwrap();
    // A thread that has entered a runtime has guards to count.
    let _guard = module.runtime().enter().unwrap();

    // SAFETY: that is its signature, and the closures have nothing to drop.
    unsafe {
        let add: Add = Addr::from_ptr(module.get_finalized_function(id)).as_function();
        let plain = || seconds_each(2_000_000, |at| add(at, 1));
        let caught = || seconds_each(2_000_000, |at| catch_traps(|| add(at, 1)).unwrap());
        let limited = |at| {
            let limits = Limits::new().timeout(Duration::from_secs(60));
            catch_traps_with(limits, || add(at, 1)).unwrap()
        };
        let trapped = |at| {
            assert_eq!(catch_traps(|| add(at, 0)).unwrap_err().code, TrapCode::user(1));
            at + 1
        };
        report.against("a plain call");
        let figure = Figure::seconds("catch_traps: what it adds", Target::AtMost(10e-9));
        report.compare(figure, || caught() - plain(), plain);
        let figure = Figure::seconds("catch_traps: a call with a deadline", Target::None);
        report.compare(figure, || seconds_each(20_000, limited), plain);
        let figure = Figure::seconds("catch_traps: a caught trap", Target::None);
        report.compare(figure, || seconds_each(5_000, trapped), plain);
    }
}

/// `increment` adds one.
fn seconds_each(count: i64, increment: impl Fn(i64) -> i64) -> f64 {
    let start = Instant::now();
    (0..count).for_each(|at| assert_eq!(increment(black_box(at)), at + 1));
    start.elapsed().as_secs_f64() / count as f64
}
