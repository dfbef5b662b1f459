//! The files that are written for profilers.

use std::os::unix::fs::symlink;
use std::{fs, process};

use jitport::heap::CodeHeap;
use jitport::tools::{Listing, Observer, Tools};
use jitport_tests::habits::{OwnFiles, without_standard_streams};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::run;
use jitport_tests::tests;
use jitport_tests::workshop::Workshop;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::code::{Known, SPIN, caller, unwind_table};
use crate::unwinding::unwinder_knows;
use crate::{in_child, subject};

subjects![writes_maps, fails_to_write, has_no_room, closes_descriptors];

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        each_process_has_its_own_map_with_a_line_for_each_function,
        a_jitdump_that_cannot_be_started_leaves_no_file,
        the_files_are_opened_again_after_the_program_closes_them,
    ];
    tests.extend(tests![for ["map", "jitdump"] => a_failure_to_write_undoes_the_registration]);
    tests
}

const MAP: Tools = Tools::new().perf_map(true);

fn path_of_map(pid: u32) -> String {
    format!("/tmp/perf-{pid}.map")
}

fn take_map(pid: u32) -> String {
    let lines = fs::read_to_string(path_of_map(pid)).unwrap();
    fs::remove_file(path_of_map(pid)).unwrap();
    lines
}

fn writes_maps(_: &str) {
    let heap = CodeHeap::new().unwrap();
    let forger = Known::leaf(&heap, MAP, "é f\n1000 10 forged\x1b[2J", SPIN);
    let (start, len) = (forger.block.addr().get(), SPIN.len());
    let first = format!("{start:x} {len:x} é f\\n1000 10 forged\\u{{1b}}[2J\n");
    let child = in_child(|| drop(Known::leaf(&heap, MAP, "child", SPIN)));
    let start = Known::leaf(&heap, MAP, "", SPIN).block.addr().get();

    let (parents, childs) = (take_map(process::id()), take_map(child));
    assert_eq!(parents, format!("{first}{start:x} {len:x} function_{start:#x}\n"));
    let own = childs.strip_prefix(&first).expect("the inherited line");
    assert_eq!(own.split_once(' ').unwrap().1, format!("{len:x} child\n"));
}

fn each_process_has_its_own_map_with_a_line_for_each_function() -> Outcome {
    run(&mut subject("writes_maps", "")).assert_status(0);
    Ok(())
}

/// `$JITDUMPDIR` is a file, and so is what the map's path leads to.
fn fails_to_write(file: &str) {
    let heap = CodeHeap::new().unwrap();
    let block = heap.publish(&caller(1)).unwrap();
    let table = unwind_table(block.span(), 1);
    let tools = MAP.unwinder(true).gdb(true).jitdump(file == "jitdump");
    symlink(std::env::var_os("JITDUMPDIR").unwrap(), path_of_map(process::id())).unwrap();
    // SAFETY: the table is true, and is dropped before the block.
    let outcome = unsafe { tools.register(&Listing::new("f", block.span(), &table)) };
    assert_eq!(take_map(process::id()), "untouched");
    assert!(!unwinder_knows(block.addr()));
    print!("{}", outcome.unwrap_err());
}

fn a_failure_to_write_undoes_the_registration(file: &str) -> Outcome {
    let workshop = Workshop::new();
    let obstacle = workshop.write("obstacle", "untouched");
    let finished = run(subject("fails_to_write", file).env("JITDUMPDIR", obstacle));
    let code = if file == "map" { libc::ELOOP } else { libc::ENOTDIR };
    let error = &finished.assert_status(0).stdout;
    assert!(error.contains(file) && error.contains(&format!("error {code}")), "{error}");
    Ok(())
}

fn has_no_room(_: &str) {
    let heap = CodeHeap::new().unwrap();
    let block = heap.publish(SPIN).unwrap();
    setrlimit(Resource::Fsize, Rlimit { current: Some(10), maximum: Some(10) }).unwrap();
    for _ in 0..3 {
        // SAFETY: there is no table, and nothing is registered.
        let outcome =
            unsafe { Tools::new().jitdump(true).register(&Listing::new("f", block.span(), &[])) };
        assert_eq!(outcome.unwrap_err().code(), libc::EFBIG);
    }
}

fn a_jitdump_that_cannot_be_started_leaves_no_file() -> Outcome {
    let workshop = Workshop::new();
    run(subject("has_no_room", "").env("JITDUMPDIR", workshop.path())).assert_status(0);
    assert_eq!(fs::read_dir(workshop.path().join(".debug/jit")).unwrap().count(), 0);
    Ok(())
}

fn closes_descriptors(_: &str) {
    let heap = CodeHeap::new().unwrap();
    let register = |name| drop(Known::leaf(&heap, MAP.jitdump(true), name, SPIN));
    without_standard_streams(|| register("before"));
    // SAFETY: this process has opened nothing of its own.
    let files = unsafe { OwnFiles::after_closing_all() };
    register("after");
    files.assert_intact();
    let map = take_map(process::id());
    let names: Vec<_> = map.lines().filter_map(|line| line.rsplit(' ').next()).collect();
    assert_eq!(names, ["before", "after"]);
}

fn the_files_are_opened_again_after_the_program_closes_them() -> Outcome {
    let workshop = Workshop::new();
    run(subject("closes_descriptors", "").env("JITDUMPDIR", workshop.path())).assert_status(0);
    assert_eq!(fs::read_dir(workshop.path().join(".debug/jit")).unwrap().count(), 2);
    Ok(())
}
