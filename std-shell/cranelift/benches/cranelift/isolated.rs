//! An isolated call, against the controller's bare call of the same function in the same executor.

use std::time::{Duration, Instant};

use cranelift_codegen::Context;
use cranelift_codegen::data_value::DataValue;
use cranelift_module::{FuncId, Linkage, Module};
use jitport::Addr;
use jitport::controller::Launcher;
use jitport_cranelift::IsolatedModule;
use jitport_tests::report::{Figure, Report, Target};

const CALLS: i32 = 100_000;

const FUNCTIONS: &str = "
    function u0:0(i32) -> i32 system_v {
        block0(v0: i32): v1 = iconst.i32 1  v2 = iadd v0, v1  return v2 }
    function u0:1() -> i64 system_v {
        fn0 = u0:0(i32) -> i32 system_v  block0: v0 = func_addr.i64 fn0  return v0 }";

pub(crate) fn compare(report: &mut Report) {
    let mut module = IsolatedModule::new(Launcher::this_program()).unwrap();
    let define = |function: cranelift_codegen::ir::Function| {
        let name = function.name.to_string();
        let id = module.declare_function(&name, Linkage::Local, &function.signature).unwrap();
        module.define_function(id, &mut Context::for_function(function)).unwrap();
        id
    };
    let functions = cranelift_reader::parse_functions(FUNCTIONS).unwrap();
    let ids: Vec<FuncId> = functions.into_iter().map(define).collect();
    module.finalize_definitions().unwrap();
    let (increment, executor) = (module.function(ids[0]).unwrap(), module.executor().unwrap());
    let addr: i64 = module.call(ids[1], &[]).unwrap().remove(0).try_into().unwrap();
    let bare = || time(|number| executor.run_int(Addr::new(addr as u64), number).unwrap());

    let only = |mut results: Vec<DataValue>| results.remove(0).try_into().unwrap();
    let within_half_again = Target::Ratio(0.67);
    report.against("the controller's bare call");
    report.compare(
        Figure::seconds("an isolated call", within_half_again),
        || time(|number| only(increment.call(&[number.into()]).unwrap())),
        bare,
    );
    report.compare(
        Figure::seconds("the same through the module", within_half_again),
        || time(|number| only(module.call(ids[0], &[number.into()]).unwrap())),
        bare,
    );
    let start = |number: i32| increment.start(&[number.into()]).unwrap();
    report.compare(
        Figure::seconds("the same with a deadline", Target::None),
        || time(|number| only(start(number).timeout(Duration::from_secs(60)).wait().unwrap())),
        bare,
    );
}

/// The seconds for one call of `increment`.
fn time(increment: impl Fn(i32) -> i32) -> f64 {
    let start = Instant::now();
    assert_eq!((0..CALLS).fold(0, |number, _| increment(number)), CALLS);
    start.elapsed().as_secs_f64() / f64::from(CALLS)
}
