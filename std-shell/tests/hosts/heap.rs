//! The code heap, with each strategy that the host has.

use std::thread;

use jitport::Addr;
use jitport::heap::{Block, CodeHeap, HeapError, HeapOptions, Section, Strategy};

use crate::code::{BRANCH, call, jump, returning};
use crate::{MIB, page};

/// The strategies that every host of this kind has, best first.
const STRATEGIES: &[Strategy] = if cfg!(target_os = "macos") {
    &[Strategy::FlippedPages]
} else {
    &[Strategy::TwoViews, Strategy::FlippedPages]
};

pub(crate) fn heaps(options: HeapOptions) -> impl Iterator<Item = CodeHeap> {
    STRATEGIES.iter().map(move |&one| CodeHeap::with_options(options.strategy(one)).unwrap())
}

pub(crate) fn function(heap: &CodeHeap, value: u32) -> Block<'_> {
    heap.publish(&returning(value)).unwrap()
}

#[test]
fn the_default_is_the_best_that_the_host_has() {
    let heap = CodeHeap::new().unwrap();
    let is_linux_with_keys = cfg!(target_os = "linux") && heap.strategy() == Strategy::GuardedViews;
    assert!(is_linux_with_keys || heap.strategy() == STRATEGIES[0], "{}", heap.reason());
    assert_eq!(heap.range().len(), 1 << 30);
}

#[test]
fn functions_pack_unless_pages_flip() {
    for heap in heaps(HeapOptions::new()) {
        let blocks: Vec<_> = (0..1500).map(|value| function(&heap, value)).collect();
        assert!(blocks.iter().map(|block| call(block.addr())).eq(0..1500));
        let each = if heap.strategy() == Strategy::FlippedPages { page() } else { 64 };
        assert!((1500 * each..3000 * each).contains(&heap.stats().committed));
    }
}

#[test]
fn reused_memory_runs_the_new_code() {
    for heap in heaps(HeapOptions::new().size(16 * MIB)) {
        let neighbour = function(&heap, u32::MAX);
        let mut addresses: Vec<_> = (0..1000)
            .map(|value| {
                let block = function(&heap, value);
                assert_eq!((call(block.addr()), call(neighbour.addr())), (value, u32::MAX));
                block.addr()
            })
            .collect();
        addresses.sort();
        addresses.dedup();
        assert!(addresses.len() < 500, "hardly any address came twice");
    }
}

#[test]
fn reused_chunks_pass_from_section_to_section() {
    for heap in heaps(HeapOptions::new().size(MIB)) {
        // Each block takes all of the range.
        for (round, section) in (1..).zip([Section::Writable, Section::ReadOnly].repeat(2)) {
            let mut draft = heap.draft(section, MIB).unwrap();
            draft.write_at(MIB - 1, &[round]).unwrap();
            let data = draft.publish().unwrap();
            // SAFETY: the block is readable, and this long.
            let bytes = unsafe { &*data.addr().as_ptr::<[u8; MIB]>() };
            assert!(bytes[..MIB - 1] == [0; MIB - 1] && bytes[MIB - 1] == round);
            drop(data);

            let mut draft = heap.draft(Section::Code, MIB).unwrap();
            draft.write_at(0, &returning(round.into())).unwrap();
            assert_eq!(call(draft.publish().unwrap().addr()), round.into());
            heap.trim().unwrap();
            assert_eq!(heap.stats().committed, 0);
        }
    }
}

#[test]
fn reused_memory_is_right_on_other_threads() {
    for heap in heaps(HeapOptions::new()) {
        thread::scope(|scope| {
            for first in [0, 1000, 2000] {
                let (heap, (published, to_call)) = (&heap, std::sync::mpsc::sync_channel(8));
                scope.spawn(move || {
                    (first..first + 500).try_for_each(|it| published.send(function(heap, it)))
                });
                let values = to_call.into_iter().map(|block| call(block.addr()));
                scope.spawn(move || assert!(values.eq(first..first + 500)));
            }
        });
        assert_eq!(heap.stats().blocks, 0);
    }
}

#[test]
fn variables_can_be_written_in_place() {
    for heap in heaps(HeapOptions::new()) {
        let block = heap.draft(Section::Writable, 8).unwrap().publish().unwrap();
        let variable = block.addr().as_ptr::<u64>();
        // SAFETY: the block is writable, aligned, and this long.
        unsafe {
            variable.write_volatile(variable.read_volatile() + 5);
            assert_eq!(variable.read_volatile(), 5);
        }
    }
}

#[test]
fn code_near_the_program_jumps_straight_into_it() {
    extern "C" fn eleven() -> u32 {
        11
    }
    let target = Addr::from_ptr(eleven as *const ());
    // They are all kept, so the later ones find the nearest places taken.
    let options = HeapOptions::new().size(8 * MIB).reach(BRANCH).near(target);
    for heap in &heaps(options).chain(heaps(options)).collect::<Vec<_>>() {
        let mut draft = heap.draft(Section::Code, 16).unwrap();
        draft.write_at(0, &jump(BRANCH.displacement(draft.addr(), target).unwrap())).unwrap();
        assert_eq!(call(draft.publish().unwrap().addr()), 11);
    }
}

#[test]
fn no_heap_is_near_an_address_beyond_the_address_space() {
    let nowhere = Addr::new(1 << 62);
    for &strategy in STRATEGIES {
        let options = HeapOptions::new().size(MIB).near(nowhere).strategy(strategy);
        assert_eq!(CodeHeap::with_options(options).unwrap_err(), HeapError::NoRoomNear(nowhere));
    }
}

#[test]
fn a_full_heap_refuses_and_keeps_its_code() {
    for heap in heaps(HeapOptions::new().size(MIB)) {
        let kept = function(&heap, 3);
        assert!(matches!(heap.draft(Section::Code, MIB), Err(HeapError::OutOfReach { .. })));
        assert_eq!(call(kept.addr()), 3);
    }
}

#[test]
fn blocks_short_and_reserved_are_written_patched_and_found() {
    for heap in heaps(HeapOptions::new()) {
        for section in [Section::Code, Section::CodeInPlace] {
            for len in [128, 128 * MIB] {
                let block = heap.reserve(section, len, 1).unwrap();
                let (last, code) = (block.span().split_at(len - 64).1.start(), returning(1));
                // SAFETY: the block stays, the code fits, and nothing runs it meanwhile.
                unsafe {
                    heap.begin_write(last, 64).unwrap().copy_from(code.as_ptr(), code.len());
                    heap.end_write(last).unwrap();
                    heap.patch(block.addr(), &returning(2)).unwrap();
                }
                assert_eq!([call(last), call(block.addr())], [1, 2]);
                assert_eq!(heap.find(last).map(|found| found.span), Some(block.span()));
                assert!(heap.stats().committed < MIB);
                drop(block);
                assert_eq!(heap.find(last), None);
            }
        }
    }
}
