//! What perf makes of registered code.

use std::{fs, process};

use jitport::heap::CodeHeap;
use jitport::tools::Tools;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::perf::Profiler;
use jitport_tests::process::run;
use jitport_tests::tests;

use crate::code::{Known, SPIN, heap_of, nothing};
use crate::{in_child, subject};

subjects![spins_in_the_oldest, spins_in_turn];

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests =
        tests![for ["views", "flipped", "map"] => perf_names_a_function_in_a_grown_heap];
    tests.extend(tests![perf_tells_apart_functions_at_one_address_and_in_a_child]);
    tests
}

const JITDUMP: Tools = Tools::new().jitdump(true);

fn spins_in_the_oldest(mode: &str) {
    let heap = heap_of(mode);
    let tools = if mode == "map" { Tools::new().perf_map(true) } else { JITDUMP };
    let hot = Known::leaf(&heap, tools, "hot loop", SPIN);
    let _later: Vec<_> = (0..100).map(|_| Known::leaf(&heap, tools, "cold", &[0; 9000])).collect();
    hot.entry()(nothing);
    print!("{}", process::id());
}

fn perf_names_a_function_in_a_grown_heap(mode: &str) -> Outcome {
    let profiler = Profiler::new()?;
    let finished = run(&mut profiler.record(&subject("spins_in_the_oldest", mode))?);
    let report = profiler.report();
    if mode == "map" {
        fs::remove_file(format!("/tmp/perf-{}.map", finished.stdout)).unwrap();
    }
    finished.assert_status(0);
    report.map(|report| assert!(report.contains(" hot loop"), "{report}"))
}

fn spins_in_turn(_: &str) {
    let heap = CodeHeap::new().unwrap();
    let spin = |name| {
        // Freed code of this size is reused at once.
        let function = Known::leaf(&heap, JITDUMP, name, &[SPIN, &[0; 200_000]].concat());
        function.entry()(nothing);
        function.block.addr()
    };
    assert_eq!(spin("first_tenant"), spin("second_tenant"));
    in_child(|| _ = spin("in_the_child"));
}

fn perf_tells_apart_functions_at_one_address_and_in_a_child() -> Outcome {
    let profiler = Profiler::new()?;
    run(&mut profiler.record(&subject("spins_in_turn", ""))?).assert_status(0);
    let report = profiler.report()?;
    for name in [" first_tenant", " second_tenant", " in_the_child"] {
        assert!(report.contains(name), "{report}");
    }
    Ok(())
}
