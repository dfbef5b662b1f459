//! What code leaves with the C library, in a session that outlives that code.

use jitport_tests::{
    emulator,
    harness::{Outcome, Trial},
    sanitizer, tests,
    tools::Missing,
    workshop::Workshop,
};

use crate::controller::{Channel, Executor, requests::*, sps::encode};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        handlers_run_at_each_release_and_nothing_grows,
        released_code_stays_until_its_thread_ends,
        a_thread_does_not_keep_what_is_loaded_after_it,
    ]
}

/// An executor that has opened `leftovers.c`, and that library's handle.
fn start() -> Result<(Executor, u64), Missing> {
    let (workshop, mut executor) = (Workshop::new(), Executor::start(Channel::Pipes));
    let library = executor.open(workshop.shared_library("leftovers.c")?.to_str().unwrap()).unwrap();
    let table = executor.address_of(library, "table");
    let names =
        ["__cxa_atexit", "at_quick_exit", "pthread_atfork", "pthread_key_create", "pthread_create"];
    let functions = names.map(|name| encode(executor.exported(name))).concat();
    executor.write(table + 8, &functions);
    Ok((executor, library))
}

/// Loads a function that returns 1, and writes its address to `table`.
fn load(executor: &mut Executor, table: u64) -> u64 {
    let base = executor.reserve(PAGE).unwrap();
    executor.initialize(&[(READ | EXECUTE, base, PAGE, &returning(1))], &[]).unwrap();
    executor.write(table, &encode(base));
    base
}

fn handlers_run_at_each_release_and_nothing_grows() -> Outcome {
    emulator::rule_out("a true count of its memory")?;
    sanitizer::rule_out("a true count of its memory")?;
    let (mut executor, library) = start()?;
    let [table, leave] = ["table", "leave_things"].map(|name| executor.address_of(library, name));
    let mut cycle = |programs: std::ops::Range<i32>| {
        for earlier in programs {
            let base = load(&mut executor, table);
            assert_eq!(executor.run(leave), earlier);
            executor.release(&[base]).unwrap();
        }
        executor.footprint()
    };
    let (early, late) = (cycle(0..1_000), cycle(1_000..13_000));
    // One of the C library's records left in each cycle would be 375 KiB.
    let allowed = 256 * late.threads.saturating_sub(early.threads) + 256;
    assert!(late.resident_kib <= early.resident_kib + allowed, "from {early:?} to {late:?}");
    executor.close_cleanly();
    Ok(())
}

fn released_code_stays_until_its_thread_ends() -> Outcome {
    let (mut executor, library) = start()?;
    let [table, start, end] =
        ["table", "start_thread", "end_thread"].map(|name| executor.address_of(library, name));
    let base = load(&mut executor, table);
    assert_eq!(executor.run(start), 0);
    executor.release(&[base]).unwrap();
    executor.assert_works();
    assert_eq!(executor.run(end), 1);
    executor.assert_works();
    assert!(!executor.access_at(base).contains('x'));
    executor.close_cleanly();
    Ok(())
}

fn a_thread_does_not_keep_what_is_loaded_after_it() -> Outcome {
    let (mut executor, library) = start()?;
    let [table, start] = ["table", "start_thread"].map(|name| executor.address_of(library, name));
    load(&mut executor, table);
    assert_eq!(executor.run(start), 0);
    let base = executor.reserve(PAGE).unwrap();
    for value in 1..=3 {
        executor.assert_runs_code_at(base, value);
        executor.deinitialize(&[base]).unwrap();
    }
    executor.release(&[base]).unwrap();
    executor.reserve(64 * PAGE).unwrap();
    assert!(!executor.access_at(base).contains('x'));
    executor.close_cleanly();
    Ok(())
}
