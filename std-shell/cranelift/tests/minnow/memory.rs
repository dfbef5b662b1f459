//! A program that is compiled again and again.

use std::process::Command;
use std::{env, fs};

use jitport_tests::emulator::rounds;
use jitport_tests::process::run;
use jitport_tests::sanitizer;

use super::vm;

/// It keeps a suspended generator from one round to the next, and has a cache and an inlined call.
const SOURCE: &str = "
    (def x-of (point) (get x point))
    (def twice (point) (yield (x-of point)) (yield 0))
    (def main () (print (next kept)) (global kept (twice (new (x) 7))) (print (next kept)))";

const ALONE: &str = "MINNOW_TEST_IS_ALONE";

fn resident_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("Anonymous:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() * 1024
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "an emulator adds its own memory to the count")]
fn memory_levels_off() {
    if env::var_os(ALONE).is_none() {
        let mut this = Command::new(env::current_exe().unwrap());
        let finished = run(this.arg("memory_levels_off").env(ALONE, ""));
        assert!(finished.assert_status(0).stdout.contains("1 passed"));
        return;
    }
    let vm = vm(SOURCE, 1);
    let churn = |cycles| {
        for _ in 0..cycles {
            (0..3).for_each(|_| assert_eq!(vm.run().unwrap()[1], "7"));
            vm.globals.iter().for_each(|global| global.is_unchanged.invalidate());
        }
        // The suspended generator keeps its code, although that is no longer valid.
        assert_eq!(vm.runtime.reclaim().functions, 1);
        (vm.runtime.heap().stats(), resident_bytes())
    };
    let ((heap, resident), (later_heap, later_resident)) = (churn(rounds(200)), churn(rounds(600)));
    assert!(vm.events.borrow()["functions compiled"] >= rounds(800) as u64);
    assert_eq!((later_heap.blocks, later_heap.committed), (heap.blocks, heap.committed));
    // A sanitizer holds on to what is freed.
    let has_grown = later_resident >= resident + 64 * 1024 && !sanitizer::is_in_use();
    assert!(!has_grown, "{resident} grew to {later_resident}");
}
