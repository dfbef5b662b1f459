//! Enough unwind tables that libgcc 12 gets them as one.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{iter, ptr, thread};

use jitport::heap::{Block, CodeHeap};
use jitport::tools::{RegisteredBlock, Tools};
use jitport::{Addr, Span};
use jitport_tests::emulator::rounds;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::run;
use jitport_tests::{tests, tools};

use crate::code::{caller, unwind_table};
use crate::unwinding::{assert_a_panic_passes, path_of, unwinder_knows};
use crate::{in_child, subject};

subjects![counts_records, throws_while_others_change, registers_beside_us];

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![libgccs_list_is_no_longer_for_100_000_functions_than_for_10_000];
    tests.extend(tests![for ["libgcc", "libunwind"] => panics_pass_while_tables_come_and_go_with]);
    tests.extend(tests![for ["first", "later"] => ours_work_beside_a_table_that_libgcc_is_given]);
    tests
}

unsafe extern "C" {
    fn __register_frame(section: *const u8);
    fn __deregister_frame(section: *const u8);
    fn __register_frame_info(section: *const u8, record: *mut Record);
    fn __deregister_frame_info(section: *const u8) -> *mut c_void;
}

/// libgcc 12's record of a table.
#[repr(C)]
struct Record([usize; 5], *const Record);

/// Neighbours have different frames, so the wrong table would not unwind one.
fn function(heap: &CodeHeap, number: usize) -> RegisteredBlock<'_> {
    let words = 1 + (number % 7) as u8 * 2;
    let block = heap.publish(&caller(words)).unwrap();
    let table = unwind_table(block.span(), words);
    // SAFETY: the table is true.
    unsafe { Tools::new().unwinder(true).register_block(block, "f", &table) }.unwrap()
}

fn throw_through(function: &Block<'_>) {
    // SAFETY: it is a `caller`.
    assert_a_panic_passes(unsafe { function.entry() });
}

fn terminated_table(code: Span) -> Vec<u8> {
    [unwind_table(code, 1), vec![0; 4]].concat()
}

/// How many records libgcc may walk to throw, to add a table or to remove one.
fn records() -> usize {
    let highest = terminated_table(Span::new(Addr::new(u64::MAX - 64), 8).unwrap());
    let mut first = Record([0; 5], ptr::null());
    let first = &raw mut first;
    // SAFETY: the table is removed again, and no other thread changes the list. A failed look-up
    // sorts every record into it, by falling address.
    unsafe {
        __register_frame_info(highest.as_ptr(), first);
        assert!(!unwinder_knows(Addr::new(1)));
        let count = iter::successors((*first).1.as_ref(), |record| record.1.as_ref()).count();
        __deregister_frame_info(highest.as_ptr());
        count
    }
}

fn counts_records(_: &str) {
    let (heap, mut random) = (CodeHeap::new().unwrap(), fastrand::Rng::with_seed(16));
    let mut live = Vec::new();
    for (count, expected) in [(100, 100), (10_000, 1), (rounds(100_000).max(10_000), 1)] {
        live.extend((live.len()..count).map(|number| function(&heap, number)));
        assert_eq!(records(), expected);
    }
    random.shuffle(&mut live);
    while let Some(function) = live.pop() {
        let addr = function.addr();
        assert!(unwinder_knows(addr));
        if live.len() % 1000 == 1 {
            throw_through(&function);
            assert_eq!(records(), 1);
        }
        drop(function);
        assert!(!unwinder_knows(addr));
    }
    assert_eq!(records(), 0);
}

/// The rest of the work is that on the one table's array, which a unit test counts.
fn libgccs_list_is_no_longer_for_100_000_functions_than_for_10_000() -> Outcome {
    tools::libgcc_with_a_list()?;
    run(&mut subject("counts_records", "")).assert_status(0);
    Ok(())
}

fn throws_while_others_change(_: &str) {
    let mut random = fastrand::Rng::with_seed(17);
    for _ in 0..rounds(5) {
        let (heap, done) = (CodeHeap::new().unwrap(), AtomicBool::new(false));
        let (kept, mut live): (Vec<_>, Vec<_>) =
            (0..400).map(|number| function(&heap, number)).partition(|_| random.bool());
        thread::scope(|scope| {
            scope.spawn(|| {
                let until_done = kept.iter().cycle().take_while(|_| !done.load(Relaxed));
                until_done.for_each(|function| throw_through(function));
            });
            for number in 0..2000 {
                live.push(function(&heap, number));
                throw_through(&live[random.usize(..live.len())]);
                if random.bool() {
                    drop(live.swap_remove(random.usize(..live.len())));
                }
            }
            live.clear();
            done.store(true, Relaxed);
        });
        in_child(|| kept.iter().chain([&function(&heap, 0)]).for_each(|it| throw_through(it)));
    }
}

fn panics_pass_while_tables_come_and_go_with(unwinder: &str) -> Outcome {
    let mut subject = subject("throws_while_others_change", "");
    if unwinder != "libgcc" {
        subject.env("LD_PRELOAD", path_of(unwinder)?);
    }
    run(&mut subject).assert_status(0);
    Ok(())
}

/// Another JIT library has a function in the middle of the heap.
fn registers_beside_us(when: &str) {
    let heap = CodeHeap::new().unwrap();
    let mut ours: Vec<_> = (0..100).map(|number| function(&heap, number)).collect();
    let theirs = heap.publish(&caller(1)).unwrap();
    let table = terminated_table(theirs.span());
    let before = if when == "first" { 0 } else { 1000 };
    for number in 0..=1000 {
        if number == before {
            // SAFETY: the table is true, and is removed below.
            unsafe { __register_frame(table.as_ptr()) };
        }
        ours.push(function(&heap, number));
        throw_through(&ours[ours.len() - 1]);
    }
    ours.iter().for_each(|function| throw_through(function));
    while ours.pop().is_some() {
        throw_through(&theirs);
    }
    // SAFETY: it is registered.
    unsafe { __deregister_frame(table.as_ptr()) };
}

fn ours_work_beside_a_table_that_libgcc_is_given(when: &str) -> Outcome {
    run(&mut subject("registers_beside_us", when)).assert_status(0);
    Ok(())
}
