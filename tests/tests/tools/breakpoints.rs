//! gdb's breakpoints in a heap's code.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fs, thread};

use jitport::heap::{CodeHeap, Section, Strategy};
use jitport::tools::Tools;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::policy::deny_write_execute;
use jitport_tests::process::{Finished, Process, run, wait_until};
use jitport_tests::tools::Missing;
use jitport_tests::workshop::Workshop;
use jitport_tests::{sanitizer, tests};

use crate::code::{Known, heap_of};
use crate::gdb::{assert_called_by, debug, debugger, gdb};
use crate::{in_child, subject};

subjects![calls_back, changes_code, reuses_a_place, patches_running_code, waits_for_gdb];

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![for ["default", "views", "flipped"] => gdb_breaks_steps_and_finishes];
    tests.extend(tests![for ["default", "views", "without-write-execute", "without-proc"] =>
        code_changes_beside_a_breakpoint]);
    tests.extend(tests![for ["call", "registration"] => gdb_attaches_later_and_breaks_after_a]);
    tests.extend(tests![a_breakpoint_goes_with_its_function, a_patch_is_whole_under_gdb]);
    tests
}

const GDB: Tools = Tools::new().gdb(true);
const PENDING: &str = "set breakpoint pending on";

fn check_host() -> Result<(), Missing> {
    sanitizer::rule_out("a program that ends under gdb")?;
    cfg!(target_arch = "x86_64").then_some(()).ok_or(Missing::from_host("the code is for x86-64"))
}

/// `mov eax, value; ret`
fn returning(value: u32) -> Vec<u8> {
    [&[0xb8][..], &value.to_le_bytes(), &[0xc3]].concat()
}

fn value_of(function: &Known<'_>) -> u32 {
    // SAFETY: it is code from `returning`.
    unsafe { function.block.entry::<extern "C" fn() -> u32>()() }
}

fn assert_stops(gdb: &Finished, count: usize) {
    assert!(gdb.stdout.contains(&format!("already hit {count} time")), "{gdb}");
    assert!(gdb.stdout.contains("exited normally"), "{gdb}");
}

#[inline(never)]
extern "C-unwind" fn called_back() {
    println!("called back");
}

fn calls_back(memory: &str) {
    let heap = heap_of(memory);
    let function = Known::caller(&heap, GDB, "jitted", 1);
    function.entry()(called_back);
    function.entry()(called_back);
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    assert!(!maps.contains(" rwx"), "{maps}");
}

/// The function is a push, a call, an addition and a return.
fn gdb_breaks_steps_and_finishes(memory: &str) -> Outcome {
    check_host()?;
    let place = "info symbol $pc";
    let over_the_call = [PENDING, "break jitted", "run", "backtrace", "nexti 2", place];
    let out_of_it = ["continue", "stepi 2", "finish", place, "next", place, "continue"];
    let gdb = debug(subject("calls_back", memory), &[&over_the_call[..], &out_of_it].concat())?;
    assert_called_by(&gdb, "jitted", "calls_back");
    let places: Vec<_> = gdb.stdout.lines().filter(|line| line.contains(" in section ")).collect();
    assert!(places.len() == 3 && places[2].contains("calls_back"), "{gdb}");
    assert!(places[..2].iter().all(|place| place.starts_with("jitted + 4 ")), "{gdb}");
    assert!(gdb.stdout.contains("exited normally"), "{gdb}");
    Ok(())
}

/// Calls `watched` seven times in this process, and changes the code around it in between.
fn changes_code(mode: &str) {
    let heap = heap_of(mode);
    assert_ne!(heap.strategy(), Strategy::FlippedPages);
    let watched = Known::leaf(&heap, GDB, "watched", &returning(1));
    if mode == "without-proc" {
        let none = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
        rustix::process::setrlimit(rustix::process::Resource::Nofile, none).unwrap();
    }
    let beside = |value| {
        let function = Known::leaf(&heap, Tools::new(), "", &returning(value));
        assert_eq!(value_of(&function), value);
        function
    };
    let (page, early) = (watched.block.addr().get() / 4096, beside(2));
    assert_eq!((value_of(&watched), early.block.addr().get() / 4096), (1, page));

    // Enough to use freed places again, and to take new chunks.
    (0..3000).for_each(|value| _ = beside(value));
    let _many: Vec<_> = (0..5000).map(beside).collect();
    assert_eq!(value_of(&watched), 1);

    let (start, operand) = (watched.block.addr(), watched.block.span().split_at(1).1.start());
    // SAFETY: no thread runs the function, and these change only its operand.
    unsafe {
        heap.patch(operand, &3u32.to_le_bytes()).unwrap();
        assert_eq!(value_of(&watched), 3);
        heap.begin_write(start, 6).unwrap().add(1).write(4);
        heap.end_write(start).unwrap();
    }
    assert_eq!(value_of(&watched), 4);

    let mut draft = heap.draft(Section::Code, 6).unwrap();
    draft.write_at(0, &returning(5)).unwrap();
    in_child(|| {
        // SAFETY: the same.
        unsafe { heap.patch(operand, &6u32.to_le_bytes()) }.unwrap();
        assert_eq!((value_of(&watched), value_of(&beside(7))), (6, 7));
    });
    assert_eq!(value_of(&watched), 4);
    // SAFETY: the same.
    unsafe { heap.patch(operand, &8u32.to_le_bytes()) }.unwrap();
    assert_eq!((value_of(&watched), value_of(&early)), (8, 2));
    let late = draft.publish().unwrap();
    // SAFETY: it is code from `returning`.
    assert_eq!(unsafe { late.entry::<extern "C" fn() -> u32>() }(), 5);
    assert_eq!(value_of(&watched), 8);
}

/// gdb leaves its breakpoints in place throughout, so one that the heap erased would stay lost.
fn code_changes_beside_a_breakpoint(mode: &str) -> Outcome {
    check_host()?;
    let commands = ["set breakpoint always-inserted on", PENDING, "break watched", "ignore 1 100"];
    let commands = [&commands[..], &["run", "info breakpoints"]].concat();
    let mut gdb = debugger(&subject("changes_code", mode), &commands)?;
    if mode == "without-write-execute" {
        deny_write_execute(&mut gdb)?;
    }
    assert_stops(&run(&mut gdb), 7);
    Ok(())
}

fn reuses_a_place(_: &str) {
    // Freed code of this size is reused at once.
    let (heap, padding) = (CodeHeap::new().unwrap(), vec![0; 200_000]);
    let run = |name, start: &[u8], value| {
        let function =
            Known::leaf(&heap, GDB, name, &[start, &returning(value), &padding].concat());
        assert_eq!(value_of(&function), value);
        function.block.addr()
    };
    const NOP: u8 = 0x90;
    assert_eq!(run("watched", &[], 1), run("successor", &[NOP], 2));
    run("watched", &[NOP, NOP], 3);
}

fn a_breakpoint_goes_with_its_function() -> Outcome {
    check_host()?;
    let commands = [PENDING, "break watched", "run", "continue", "continue", "info breakpoints"];
    assert_stops(&debug(subject("reuses_a_place", ""), &commands)?, 2);
    Ok(())
}

fn patches_running_code(_: &str) {
    let (heap, done) = (CodeHeap::new().unwrap(), AtomicBool::new(false));
    let function = Known::leaf(&heap, GDB, "watched", &returning(0));
    let operand = function.block.span().split_at(1).1.start();
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                assert!(matches!(value_of(&function), 0 | 0xff00_00ff));
            }
        });
        for value in [0xff00_00ff_u32, 0].repeat(10_000) {
            // SAFETY: the operand lies in one aligned word.
            unsafe { heap.patch(operand, &value.to_le_bytes()) }.unwrap();
        }
        done.store(true, Relaxed);
    });
}

fn a_patch_is_whole_under_gdb() -> Outcome {
    check_host()?;
    let gdb = debug(subject("patches_running_code", ""), &["run"])?;
    assert!(gdb.stdout.contains("exited normally"), "{gdb}");
    Ok(())
}

/// It goes on once gdb has made the file.
fn waits_for_gdb(file: &str) {
    let heap = CodeHeap::new().unwrap();
    let early = Known::leaf(&heap, GDB, "early", &returning(1));
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    assert!(maps.contains(" r-xs "), "{maps}");
    // SAFETY: this only lets a process attach that is not an ancestor.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY) };
    fs::write(format!("{file}.ready"), "").unwrap();
    wait_until("gdb attaches", || fs::exists(file).unwrap());
    let late = Known::leaf(&heap, GDB, "late", &returning(2));
    assert_eq!((value_of(&early), value_of(&late)), (1, 2));
}

fn gdb_attaches_later_and_breaks_after_a(way: &str) -> Outcome {
    check_host()?;
    let workshop = Workshop::new();
    let file = workshop.path().join("attached");
    let touch = format!("shell touch '{}'", file.display());
    let setting = match way {
        "call" => ["with language c -- call (int) jitport_allow_breakpoints()", "break early"],
        _ => [PENDING, "break late"],
    };
    let rest = [&touch, "continue", "continue", "info breakpoints"];
    let mut gdb = gdb(&[&setting[..], &rest].concat())?;
    let process = Process::spawn(&mut subject("waits_for_gdb", file.to_str().unwrap()));
    wait_until("the heap has code", || file.with_extension("ready").exists());
    assert_stops(&run(gdb.arg(format!("--pid={}", process.id()))), 1);
    process.finish().assert_status(0);
    Ok(())
}
