//! What a heap takes of the machine's memory, as the kernel counts it.

use std::sync::Barrier;
use std::{fs, thread};

use jitport::heap::{Block, CodeHeap};
use jitport_tests::harness::Outcome;
use jitport_tests::tools::Missing;
use jitport_tests::{emulator, sanitizer};

use crate::host::*;
use crate::machine_code::*;

cases![
    one_function_takes_at_most_48_kib,
    code_counts_once_towards_the_resident_size,
    a_worker_that_replaces_a_hundredth_of_64_mib_owns_at_most_4,
    threads_that_follow_each_other_reuse_each_others_holes,
    threads_that_take_turns_reuse_each_others_holes,
];

fn needs_true_counts() -> Outcome {
    emulator::rule_out("a true count of its memory")?;
    sanitizer::rule_out("a true count of its memory")
}

/// The bytes in a line of `/proc` such as `Rss:  8 kB`, if it has this name.
fn bytes_in(line: &str, name: &str) -> Option<usize> {
    Some(line.strip_prefix(name)?.split_whitespace().next()?.parse::<usize>().ok()? * KIB)
}

/// The sum of a field over the mappings that `counts` picks by their first line.
fn sum_of(field: &str, counts: impl Fn(&str) -> bool) -> usize {
    let (smaps, mut is_counted) = (fs::read_to_string("/proc/self/smaps").unwrap(), false);
    let bytes = |line: &str| {
        if !line.split(' ').next()?.ends_with(':') {
            is_counted = counts(line);
        }
        bytes_in(line, field).filter(|_| is_counted)
    };
    smaps.lines().filter_map(bytes).sum()
}

fn is_shared(mapping: &str) -> bool {
    mapping.split(' ').nth(1).is_some_and(|access| access.ends_with('s'))
}

/// RSS without the program's and the libraries' own files. A page with two views counts twice.
fn resident_size() -> usize {
    let is_stack = |mapping: &str| mapping.ends_with("[stack]");
    sum_of("Anonymous:", |mapping| !is_stack(mapping)) + sum_of("Rss:", is_shared)
}

fn scattered(turn: usize) -> usize {
    ((turn as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize
}

fn one_function_takes_at_most_48_kib() -> Outcome {
    needs_true_counts()?;
    if rustix::param::page_size() > 4 * KIB {
        return Err(Missing::from_host("the pages are larger than 4 KiB"));
    }
    // The first count takes memory for the text that it reads.
    let before = resident_size().max(resident_size());
    let heap = CodeHeap::new().unwrap();
    let block = publish(&heap, 1);
    assert_eq!(call(&block), 1);
    let taken = resident_size() - before;
    assert!(taken <= 48 * KIB, "{} KiB", taken / KIB);
    Ok(())
}

fn code_counts_once_towards_the_resident_size() -> Outcome {
    needs_true_counts()?;
    let (before, heap) = (resident_size(), CodeHeap::new().unwrap());
    let check = || {
        let (code, handles) = (heap.stats().live, heap.stats().blocks * size_of::<Block>());
        let resident = resident_size() - before - handles;
        assert!(resident <= code + code / 4, "{resident} bytes for {code}");
    };
    let mut blocks = Vec::with_capacity(80_001);
    for index in 0..80_000 {
        blocks.push(heap.publish(&returning(index as u32, 64 + scattered(index) % 961)).unwrap());
        assert_eq!(call(&blocks[index]), index as u32);
        // From 20 MiB on, even a large page that is still empty is within the bound.
        if index >= 40_000 && index % 1000 == 0 {
            check();
        }
    }
    blocks.push(heap.publish(&returning(1, 16 * MIB)).unwrap());
    check();

    for turn in 0..10_000 {
        let index = scattered(turn) % 80_000;
        blocks[index] = heap.publish(&returning(1, blocks[index].span().len())).unwrap();
    }
    heap.trim().unwrap();
    check();
    Ok(())
}

fn a_worker_that_replaces_a_hundredth_of_64_mib_owns_at_most_4() -> Outcome {
    needs_true_counts()?;
    const COUNT: usize = 64 * KIB;
    let heap = CodeHeap::new().unwrap();
    let function = |value: usize| heap.publish(&returning(value as u32, KIB)).unwrap();
    let mut blocks: Vec<_> = (0..COUNT).map(function).collect();
    shared_bytes(heap.range())?;
    let memory =
        || sum_of("Private_Dirty:", |it| !is_shared(it)) + shared_bytes(heap.range()).unwrap();

    let worker = || {
        // This copies the test's own pages, so that they are not counted.
        blocks.reverse();
        blocks.reverse();
        let before = memory();
        for index in (0..COUNT / 100).map(|turn| scattered(turn) % COUNT) {
            blocks[index] = function(index);
        }
        assert!(blocks.iter().map(call).eq(0..COUNT as u32));
        let owned = memory() - before;
        assert!((COUNT / 100 * KIB..=4 * MIB).contains(&owned), "{} KiB", owned / KIB);
    };
    assert!(in_child(worker).success());
    Ok(())
}

/// Publishes 1 MiB, and keeps a few blocks that hold every chunk of it.
fn batch(heap: &CodeHeap) -> Vec<Block<'_>> {
    let blocks: Vec<_> = (0..1024).map(|_| heap.publish(&returning(1, KIB)).unwrap()).collect();
    blocks.into_iter().step_by(64).collect()
}

fn threads_that_follow_each_other_reuse_each_others_holes() -> Outcome {
    let (heap, mut kept) = (CodeHeap::new().unwrap(), Vec::new());
    for turn in 1..=16 {
        // No thread fits in the stack of an earlier one.
        let thread = thread::Builder::new().stack_size(turn * MIB);
        let run =
            thread::scope(|scope| thread.spawn_scoped(scope, || batch(&heap)).unwrap().join());
        kept.push(run.unwrap());
    }
    heap.trim().unwrap();
    assert!(heap.stats().committed < 3 * MIB, "{:?}", heap.stats());
    Ok(())
}

fn threads_that_take_turns_reuse_each_others_holes() -> Outcome {
    let (heap, turns) = (&CodeHeap::new().unwrap(), &Barrier::new(16));
    let work = |mine| {
        let turn = |turn| {
            turns.wait();
            (turn == mine).then(|| batch(heap))
        };
        (0..16).filter_map(turn).collect::<Vec<_>>()
    };
    let _kept: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..16).map(|mine| scope.spawn(move || work(mine))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    heap.trim().unwrap();
    assert!(heap.stats().committed < 3 * MIB, "{:?}", heap.stats());
    Ok(())
}
