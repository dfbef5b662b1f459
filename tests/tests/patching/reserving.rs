//! Large blocks that take memory as they fill.

use jitport::heap::{HeapError, HeapOptions, Section};
use jitport_tests::harness::Outcome;
use jitport_tests::{emulator, sanitizer};

use crate::host::*;
use crate::machine_code::*;
use crate::rig::*;

cases![for HOSTS =>
    only_what_is_written_takes_memory,
    opening_all_of_a_block_in_place_touches_none_of_it,
    the_budget_is_charged_as_a_block_fills,
    freed_addresses_serve_other_blocks,
];

const LARGE: usize = 128 * MIB;

fn can_count_memory() -> Outcome {
    sanitizer::rule_out("a count of memory").and_then(|()| emulator::rule_out("a count of memory"))
}

fn only_what_is_written_takes_memory(host: &str) -> Outcome {
    can_count_memory()?;
    let heap = heap_on(host)?;
    for section in SECTIONS {
        let before = resident_bytes();
        let block = heap.reserve(section, LARGE, 1).unwrap();
        assert_eq!((heap.stats().live, heap.stats().committed), (LARGE, 0));
        let offsets = (0..128 * KIB).step_by(KIB).chain([LARGE - 12]);
        for (value, offset) in (0..).zip(offsets.clone()) {
            store(begin(&heap, at(&block, offset), 12), &returning(value, 12));
            end(&heap, block.addr());
        }
        for (value, addr) in (0..).zip(offsets.map(|offset| at(&block, offset))) {
            assert_eq!(read(addr, 12), returning(value, 12));
            assert!(!section.is_code() || call_at(addr) == value);
        }
        assert_eq!(heap.stats().committed, 3 * 64 * KIB);
        // A host that gives huge pages unasked may spend one on the side tables.
        assert!(resident_bytes().saturating_sub(before) < 3 * MIB);
        drop(block);
        assert_eq!((heap.stats().committed, provided_bytes(heap.range())), (0, 0));
    }
    Ok(())
}

fn opening_all_of_a_block_in_place_touches_none_of_it(host: &str) -> Outcome {
    can_count_memory()?;
    let (heap, before) = (heap_on(host)?, resident_bytes());
    let block = heap.reserve(Section::CodeInPlace, LARGE, 1).unwrap();
    for value in 0..3 {
        let start = begin(&heap, block.addr(), LARGE);
        store(start.wrapping_add(value as usize * 64), &returning(value, 12));
        end(&heap, block.addr());
    }
    assert_eq!([0, 64, 128].map(|offset| call_at(at(&block, offset))), [0, 1, 2]);
    // Under that policy, closing pages copies them.
    assert!(host == "mdwe" || resident_bytes().saturating_sub(before) < 5 * MIB);
    Ok(())
}

fn the_budget_is_charged_as_a_block_fills(host: &str) -> Outcome {
    let heap = heap_with(host, HeapOptions::new().budget(MIB))?;
    for section in CODE {
        let block = heap.reserve(section, LARGE, 1).unwrap();
        patch(&heap, block.addr(), &returning(1, MIB));
        // SAFETY: the block stays, and nothing runs it.
        let errors = unsafe {
            [heap.begin_write(at(&block, MIB), 1).map(drop), heap.patch(at(&block, 1), &[2; MIB])]
        };
        assert!(errors.iter().all(|it| matches!(it, Err(HeapError::OverBudget { .. }))));
        assert_eq!(call(&block), 1);
    }
    Ok(())
}

fn freed_addresses_serve_other_blocks(host: &str) -> Outcome {
    let heap = heap_with(host, HeapOptions::new().size(16 * MIB))?;
    for (value, section) in (0..).zip(CODE.repeat(2)) {
        let block = heap.reserve(section, 16 * MIB, 2 * MIB).unwrap();
        assert!(matches!(heap.publish(&[1]), Err(HeapError::OutOfReach { .. })));
        patch(&heap, block.addr(), &returning(value, 12));
        assert_eq!(call(&block), value);
        drop(block);
        assert_eq!(call(&publish(&heap, 77)), 77);
    }
    assert!(matches!(heap.reserve(CODE[0], usize::MAX, 1), Err(HeapError::OutOfReach { .. })));
    assert_eq!(heap.reserve(CODE[0], 2 * MIB, 3).unwrap_err(), HeapError::BadAlignment(3));
    Ok(())
}
