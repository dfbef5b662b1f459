//! Many objects, and many lives of objects.

use std::process::Command;

use jitport_tests::{
    binaries, emulator,
    harness::{Outcome, Trial},
    sanitizer, tests, tools,
    workshop::Workshop,
};

use crate::controller::{
    Channel, Executor,
    requests::*,
    sps::{Error, Expected, decode, encode},
    unwind::throwing_page,
};

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![nothing_grows_in_200_000_cycles];
    tests.extend(tests![for ["newest-first", "oldest-first", "shuffled"] =>
        libgcc_hears_of_few_removals_among_many_objects,
    ]);
    tests.extend(tests![for ["__register_frame", "__unw_add_dynamic_eh_frame_section"] =>
        many_objects_unwind_beside_a_table_that_is_given_to,
    ]);
    tests
}

/// So many calls and results fit a pipe, so they are sent in one write.
const BATCH: usize = 100;

/// Where in an object the function lies that an exception can pass.
const THROWING: u64 = 16;

/// What the function at the start of an object returns.
fn number_of(base: u64) -> i32 {
    (base / PAGE) as i32
}

/// Loads a batch of objects, each with an unwind table and, if asked, a debug object.
fn load(executor: &mut Executor, debuggable: bool) -> Vec<u64> {
    let manager = executor.symbol(MEMORY_MANAGER);
    let reserved: Vec<Expected<u64>> =
        executor.call_all(RESERVE, (0..BATCH).map(|_| encode((manager, PAGE))));
    let bases: Vec<_> = reserved.into_iter().map(Result::unwrap).collect();

    let [register, deregister, announce] =
        [REGISTER_TABLE, DEREGISTER_TABLE, "llvm_orc_registerJITLoaderGDBAllocAction"]
            .map(|name| executor.symbol(name));
    let (mut page, table) = throwing_page(THROWING as _);
    let requests = bases.iter().map(|&base| {
        page[..12].copy_from_slice(&returning(number_of(base)));
        let range = &encode((base + table.start, base + table.end))[..];
        let actions = [((register, range), (deregister, range)), ((announce, range), NO_ACTION)];
        let segment = (READ | EXECUTE, base, PAGE, &page[..]);
        encode((manager, [segment], &actions[..1 + usize::from(debuggable)]))
    });
    let keys: Vec<Expected<u64>> = executor.call_all(INITIALIZE, requests);
    assert!(keys.into_iter().eq(bases.iter().copied().map(Ok)));
    bases
}

fn nothing_grows_in_200_000_cycles() -> Outcome {
    emulator::rule_out("a true count of its memory")?;
    sanitizer::rule_out("a true count of its memory")?;
    let mut executor = Executor::start(Channel::Pipes);
    let manager = executor.symbol(MEMORY_MANAGER);
    let mut cycle = |count: usize| {
        for round in 0..count / BATCH {
            let bases = load(&mut executor, round % 2 == 0);
            let results: Vec<i32> = executor.call_all(RUN_AS_VOID, bases.iter().map(encode));
            assert!(results.into_iter().eq(bases.iter().copied().map(number_of)));
            let errors: Vec<Error> =
                executor.call_all(RELEASE, bases.iter().map(|&base| encode((manager, [base]))));
            assert!(errors.iter().all(Option::is_none), "{errors:?}");
        }
        executor.footprint()
    };
    let (early, late) = (cycle(20_000), cycle(180_000));
    // A busy machine stalls a call now and then, which may start another worker. Each brings a
    // stack, a signal stack and an arena of malloc's.
    let workers = late.threads.saturating_sub(early.threads);
    let grown = format!("from {early:?} to {late:?}");
    assert!(late.threads <= BATCH + 3, "{grown}");
    assert!(late.mappings <= early.mappings + 8 * workers + 8, "{grown}");
    // A leak of the smallest block in each cycle would be 2.7 MiB.
    assert!(late.resident_kib <= early.resident_kib + 256 * workers + 1024, "{grown}");
    assert_eq!(late.descriptors, early.descriptors);
    if !cfg!(debug_assertions) {
        println!("{grown}");
    }
    executor.close_cleanly();
    Ok(())
}

/// libgcc 12 searches a list for each removal, so it gets only the first 512 tables one by one.
fn libgcc_hears_of_few_removals_among_many_objects(order: &str) -> Outcome {
    tools::libgcc_with_a_list()?;
    let workshop = Workshop::new();
    let mut command = Command::new(binaries::executor());
    emulator::preload(&mut command, &workshop.shared_library("unwinder_spy.c")?);
    let mut executor = Executor::start_from(command, Channel::Pipes);
    let habits = executor.load_habits()?;
    let mut bases: Vec<_> = (0..50).flat_map(|_| load(&mut executor, false)).collect();
    match order {
        "newest-first" => bases.reverse(),
        "shuffled" => fastrand::Rng::with_seed(13).shuffle(&mut bases),
        _ => {}
    }
    for batch in bases.chunks(BATCH) {
        assert_eq!(executor.catch_through(&habits, batch[0] + THROWING), 42);
        executor.release(batch).unwrap();
    }
    let removals = executor.exported("unwinder_removals");
    let removals: u64 = decode(&executor.read(removals, 8));
    assert!((512..600).contains(&removals), "{removals}");
    executor.close_cleanly();
    Ok(())
}

/// A table that is not joined would hide, from libgcc 12, the joined functions above it.
fn many_objects_unwind_beside_a_table_that_is_given_to(registrar: &str) -> Outcome {
    let mut executor = Executor::start(Channel::Pipes);
    let habits = executor.load_habits()?;
    let mut bases: Vec<_> = (0..6).flat_map(|_| load(&mut executor, false)).collect();
    let (lowest, (page, table)) = (executor.reserve(PAGE).unwrap(), throwing_page(THROWING as _));
    executor.initialize(&[(READ | EXECUTE, lowest, PAGE, &page)], &[]).unwrap();
    let registrar = executor.exported(registrar);
    executor.write(habits.pending_call, &encode((registrar, lowest + table.start)));
    executor.run(habits.make_pending_call);
    bases.push(lowest);
    for base in bases.into_iter().step_by(BATCH) {
        assert_eq!(executor.catch_through(&habits, base + THROWING), 42);
    }
    Ok(())
}
