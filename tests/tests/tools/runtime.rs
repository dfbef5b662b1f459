//! The same tools, told by a runtime.

use jitport::heap::CodeHeap;
use jitport::runtime::{Hold, Runtime};
use jitport::tools::Tools;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::perf::Profiler;
use jitport_tests::process::run;
use jitport_tests::tests;

use crate::code::{Caller, SPIN, caller, nothing, unwind_table};
use crate::gdb::{assert_called_by, debug, stop};
use crate::subject;
use crate::unwinding::{assert_a_panic_passes, unwinder_knows};

subjects![stops_in_a_runtime, spins_in_a_runtime];

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        a_table_stays_until_its_function_is_reclaimed,
        a_function_with_a_bad_table_is_not_published,
        gdb_knows_a_function_until_it_is_reclaimed,
        perf_names_a_function,
    ]
}

fn runtime(tools: Tools) -> Runtime {
    Runtime::observed(CodeHeap::new().unwrap(), (), tools).unwrap()
}

fn publish_caller(runtime: &Runtime) -> (Hold, Caller) {
    let mut builder = runtime.builder("jitted").unwrap();
    let block = runtime.heap().publish(&caller(5)).unwrap();
    // SAFETY: the table is true, the code is a `Caller`, and each test keeps it while it is called.
    unsafe {
        builder.unwind_table(&unwind_table(block.span(), 5)).unwrap();
        let function = builder.publish(block).unwrap();
        let entry = function.entry();
        (function, entry)
    }
}

fn a_table_stays_until_its_function_is_reclaimed() -> Outcome {
    let runtime = runtime(Tools::new().unwinder(true));
    let (guard, (function, entry)) = (runtime.enter().unwrap(), publish_caller(&runtime));
    let start = function.code().start();
    function.retire();
    drop(function);
    runtime.reclaim();
    assert_a_panic_passes(entry);
    drop(guard);
    runtime.reclaim();
    assert!(!unwinder_knows(start));
    Ok(())
}

fn a_function_with_a_bad_table_is_not_published() -> Outcome {
    let runtime = runtime(Tools::new().unwinder(true));
    let mut builder = runtime.builder("f").unwrap();
    // SAFETY: `Tools` refuses this before any unwinder sees it.
    unsafe { builder.unwind_table(b"text") }.unwrap();
    let error = builder.publish(runtime.heap().publish(SPIN).unwrap()).unwrap_err();
    assert!(error.to_string().contains("not an .eh_frame"), "{error}");
    assert_eq!(runtime.heap().stats().blocks, 0);
    Ok(())
}

fn stops_in_a_runtime(_: &str) {
    let runtime = runtime(Tools::new().gdb(true));
    let (function, entry) = publish_caller(&runtime);
    entry(stop);
    function.retire();
    drop(function);
    runtime.reclaim();
    stop();
}

fn gdb_knows_a_function_until_it_is_reclaimed() -> Outcome {
    let commands = ["run", "backtrace", "continue", "info address jitted"];
    let gdb = debug(subject("stops_in_a_runtime", ""), &commands)?;
    assert_called_by(&gdb, "jitted", "stops_in_a_runtime");
    gdb.assert_complained_of("No symbol \"jitted\"");
    Ok(())
}

fn spins_in_a_runtime(_: &str) {
    let runtime = runtime(Tools::new().jitdump(true));
    let block = runtime.heap().publish(SPIN).unwrap();
    let function = runtime.builder("hot loop").unwrap().publish(block).unwrap();
    // SAFETY: the code ignores its argument, and the hold outlasts the call.
    (unsafe { function.entry::<Caller>() })(nothing);
}

fn perf_names_a_function() -> Outcome {
    let profiler = Profiler::new()?;
    run(&mut profiler.record(&subject("spins_in_a_runtime", ""))?).assert_status(0);
    profiler.report().map(|report| assert!(report.contains(" hot loop"), "{report}"))
}
