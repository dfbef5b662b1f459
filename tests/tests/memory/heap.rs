//! Reach, density, threads and counters.

use std::os::unix::process::ExitStatusExt;
use std::sync::mpsc;
use std::thread;

use jitport::Addr;
use jitport::buffer::DataBuffer;
use jitport::heap::{CodeHeap, HeapOptions, Reach, Section, Strategy};
use jitport_tests::harness::Outcome;
use jitport_tests::tools::Missing;
use jitport_tests::{emulator, sanitizer};

use crate::host::*;
use crate::machine_code::*;

cases![
    blocks_stay_in_reach_when_the_address_space_around_them_is_taken,
    a_heap_near_the_host_jumps_straight_into_it,
    any_size_and_alignment_runs,
    code_and_data_make_few_mappings_even_with_holes,
    small_functions_pack_while_their_neighbours_run,
    functions_run_and_are_freed_on_other_threads,
    freed_code_traps,
    counters_agree_with_the_kernel,
    counters_agree_with_the_kernel_on_memory_files,
    memory_goes_back_although_it_is_locked,
    a_large_heap_has_large_pages_where_the_kernel_gives_them,
    publishing_and_freeing_for_long_leaves_memory_flat,
];

fn blocks_stay_in_reach_when_the_address_space_around_them_is_taken() -> Outcome {
    for reach in [Reach::REL32, Reach::AARCH64_BRANCH] {
        let heap =
            CodeHeap::with_options(HeapOptions::new().size(usize::MAX).reach(reach)).unwrap();
        let first = publish(&heap, 1);
        let _obstacle = DataBuffer::with_reservation(8 << 30).unwrap();
        let sections = [Section::Code, Section::ReadOnly, Section::Writable];
        let drafts = sections.map(|section| heap.draft(section, 5 * MIB).unwrap());
        for addr in drafts.iter().flat_map(|draft| [draft.addr(), draft.span().end()]) {
            assert!(reach.displacement(first.addr(), addr).is_some());
        }
        assert_eq!(reach.displacement(heap.range().start(), heap.range().end()), None);
    }
    Ok(())
}

fn a_heap_near_the_host_jumps_straight_into_it() -> Outcome {
    extern "C" fn seven() -> u32 {
        7
    }
    let (in_program, in_library) = (seven as *const (), libc::getpid as *const ());
    for (target, value) in [(in_program, 7), (in_library, std::process::id())] {
        let target = Addr::from_ptr(target);
        // The later heaps find the best places taken.
        let heaps = [Reach::AARCH64_BRANCH, BRANCH].map(|reach| {
            (reach, CodeHeap::with_options(HeapOptions::new().near(target).reach(reach)).unwrap())
        });
        for (reach, heap) in &heaps {
            let ends = [heap.range().start(), heap.range().end()];
            assert!(ends.iter().all(|&end| reach.displacement(end, target).is_some()));
            let mut draft = heap.draft(Section::Code, 16).unwrap();
            draft.write_at(0, &jumping(draft.addr(), target)).unwrap();
            assert_eq!(call(&draft.publish().unwrap()), value);
        }
    }
    Ok(())
}

fn any_size_and_alignment_runs() -> Outcome {
    with_each_strategy(|heap| {
        let large = emulator::rounds(3 * MIB).max(64 * KIB) + 1;
        let shapes = [(12, 1), (65, 256), (5000, 4 * KIB), (large, 64), (64, 32 * MIB)];
        let blocks = shapes.map(|(len, align)| {
            let mut draft = heap.draft_aligned(Section::Code, len, align).unwrap();
            assert!(draft.addr().get().is_multiple_of(align as u64));
            draft.write_at(0, &returning(len as u32, len)).unwrap();
            draft.publish().unwrap()
        });
        assert_eq!(blocks.each_ref().map(call), shapes.map(|(len, _)| len as u32));
    });
    Ok(())
}

fn code_and_data_make_few_mappings_even_with_holes() -> Outcome {
    sanitizer::rule_out("a true count of its mappings")?;
    let before = mappings().len();
    let heap = CodeHeap::new().unwrap();
    let data = |index: u32| {
        let section = if index % 4 < 2 { Section::ReadOnly } else { Section::Writable };
        heap.draft(section, 24).unwrap().publish().unwrap()
    };
    let count = emulator::rounds(100_000);
    let mut objects: Vec<_> =
        (0..count as u32).map(|index| (publish(&heap, index), data(index))).collect();
    assert!(mappings().len() - before < 40);

    objects.retain(|(code, _)| call(code).is_multiple_of(2));
    assert_eq!(heap.stats().blocks, count);
    assert!(mappings().len() - before < 40);
    Ok(())
}

fn small_functions_pack_while_their_neighbours_run() -> Outcome {
    let heap = CodeHeap::new().unwrap();
    let (published, to_call) = mpsc::channel();
    // At least a chunk's worth.
    let count = emulator::rounds(10_000).max(1024);
    let blocks = thread::scope(|scope| {
        let caller = scope.spawn(move || {
            let mut blocks = Vec::new();
            while blocks.len() < count {
                blocks.extend(to_call.try_iter());
                let mut latest = blocks.iter().enumerate().rev().take(64);
                assert!(latest.all(|(index, block)| call(block) == index as u32));
            }
            blocks
        });
        (0..count as u32).for_each(|index| published.send(publish(&heap, index)).unwrap());
        caller.join().unwrap()
    });
    assert!(heap.stats().committed < 2 * 64 * blocks.len());
    Ok(())
}

fn functions_run_and_are_freed_on_other_threads() -> Outcome {
    with_each_strategy(|heap| {
        thread::scope(|scope| {
            // That makes more threads than shards.
            for pair in 0..10 {
                let (heap, (published, to_call)) = (&heap, mpsc::sync_channel(50));
                let values = pair * 1000..pair * 1000 + emulator::rounds(600) as u32;
                let expected = values.clone();
                scope.spawn(move || {
                    let code = values.map(|value| returning(value, 12 + value as usize * 37 % 900));
                    code.for_each(|code| published.send(heap.publish(&code).unwrap()).unwrap());
                });
                scope.spawn(move || assert!(to_call.iter().map(|block| call(&block)).eq(expected)));
            }
        });
        heap.trim().unwrap();
        assert_eq!((heap.stats().blocks, heap.stats().committed), (0, 0));
    });
    Ok(())
}

fn freed_code_traps() -> Outcome {
    let heap = CodeHeap::new().unwrap();
    let (_neighbour, block) = (publish(&heap, 1), publish(&heap, 2));
    // SAFETY: that is the function's type. Calling it too late is the point, in a child.
    let function = unsafe { block.entry::<extern "C" fn() -> u32>() };
    assert_eq!(function(), 2);
    drop(block);
    let trap = if cfg!(target_arch = "x86_64") { libc::SIGTRAP } else { libc::SIGILL };
    assert_eq!(in_child(|| _ = function()).signal(), Some(trap));
    Ok(())
}

fn counters_agree_with_the_kernel() -> Outcome {
    emulator::rule_out("the kernel to back pages ahead of their use")?;
    let descriptors = open_descriptors();
    with_each_strategy(|heap| {
        let check = |blocks: usize, private: usize| {
            let stats = heap.stats();
            assert_eq!((stats.blocks, stats.live), (blocks, blocks * 3000));
            assert_eq!(stats.reserved, heap.range().len());
            assert_eq!(stats.committed, provided_bytes(heap.range()));
            if let Ok(bytes) = shared_bytes(heap.range())
                && heap.strategy() != Strategy::FlippedPages
            {
                assert_eq!(bytes, stats.committed - private);
            }
            assert_eq!(open_descriptors(), descriptors);
        };
        check(0, 0);
        let mut code: Vec<_> = (0..2000).map(|_| heap.publish(&[1; 3000]).unwrap()).collect();
        let variable = heap.draft(Section::Writable, 3000).unwrap();
        check(2001, 64 * KIB);

        code.drain(100..1900).for_each(drop);
        check(201, 64 * KIB);
        // The blocks that are left lie in two large pages.
        assert!(heap.stats().committed <= 4 * MIB + 64 * KIB);

        drop((code, variable));
        heap.trim().unwrap();
        check(0, 0);
        assert_eq!(heap.stats().committed, 0);
    });
    assert!(!mappings().iter().any(|mapping| mapping.access == "rw-s"));
    // Without the right to measure it, the test has not checked the shared memory.
    let heap = CodeHeap::new().unwrap();
    shared_bytes(publish(&heap, 1).span()).map(drop)
}

fn counters_agree_with_the_kernel_on_memory_files() -> Outcome {
    refuse_to_duplicate_mappings()?;
    counters_agree_with_the_kernel()
}

fn memory_goes_back_although_it_is_locked() -> Outcome {
    emulator::rule_out("the kernel to back pages ahead of their use")?;
    let heap = CodeHeap::new().unwrap();
    let mut blocks: Vec<_> = (0..64).map(|_| heap.publish(&[1; 64 * KIB]).unwrap()).collect();
    for mapping in mappings().iter().filter(|mapping| mapping.access.ends_with('s')) {
        // SAFETY: locking changes no contents, and on fault it reads none.
        let status = unsafe { libc::mlock2(mapping.span.start().as_ptr(), mapping.span.len(), 1) };
        if status != 0 {
            return Err(Missing::from_host("8 MiB of memory may not be locked"));
        }
    }
    blocks.drain(..63).for_each(drop);
    heap.trim().unwrap();
    assert_eq!(shared_bytes(heap.range())?, 64 * KIB);
    Ok(())
}

fn a_large_heap_has_large_pages_where_the_kernel_gives_them() -> Outcome {
    emulator::rule_out("large pages")?;
    let large_kib = || {
        let rollup = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
        let rest = rollup.split("ShmemPmdMapped:").nth(1).unwrap_or("0");
        rest.split_whitespace().next().unwrap().parse::<usize>().unwrap()
    };
    let heap = CodeHeap::new().unwrap();
    let _first = publish(&heap, 1);
    let _unaligned = heap.draft(Section::Code, 8 * MIB).unwrap();
    if large_kib() > 0 {
        // Three lie wholly inside it.
        assert!(large_kib() >= 6 * KIB, "{} KiB", large_kib());
        return Ok(());
    }
    let aligned = heap.draft_aligned(Section::Code, 2 * MIB, 2 * MIB).unwrap();
    // SAFETY: `MADV_COLLAPSE` changes no contents.
    assert_ne!(unsafe { libc::madvise(aligned.addr().as_ptr(), 2 * MIB, 25) }, 0);
    Err(Missing::from_host("the kernel gives shared memory no large pages"))
}

fn publishing_and_freeing_for_long_leaves_memory_flat() -> Outcome {
    emulator::rule_out("a true count of its memory")?;
    sanitizer::rule_out("a true count of its memory")?;
    let heap = CodeHeap::new().unwrap();
    let mut live: Vec<_> = (0..500).map(|_| publish(&heap, 0)).collect();
    let mut churn = |turns: u32| {
        for turn in 0..turns {
            let random = turn.wrapping_mul(0x9e37_79b9) as usize >> 8;
            let block = heap.publish(&returning(turn, 12 + random % 1000)).unwrap();
            assert_eq!(call(&block), turn);
            live[random / 1000 % 500] = block;
        }
        (resident_bytes(), mappings().len())
    };
    let (early, late) = (churn(20_000), churn(180_000));
    assert!(late.0 < early.0 + 256 * KIB && late.1 < early.1 + 8, "from {early:?} to {late:?}");
    Ok(())
}
