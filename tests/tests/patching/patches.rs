//! Patches of any length and alignment.

use std::thread;

use jitport::heap::{HeapError, Section};
use jitport_tests::harness::Outcome;

use crate::host::*;
use crate::machine_code::*;
use crate::rig::*;

cases![for HOSTS =>
    a_patch_changes_its_bytes_and_no_others,
    a_patch_that_does_not_fit_changes_nothing,
    patches_of_one_word_by_two_threads_are_both_kept,
];

fn a_patch_changes_its_bytes_and_no_others(host: &str) -> Outcome {
    let (heap, mut random) = (heap_on(host)?, fastrand::Rng::with_seed(16));
    for section in SECTIONS {
        let mut expected = vec![0xaa; 70 * KIB + 3];
        let [below, block, above] = [(); 3].map(|()| holding(&heap, section, &expected));
        let (total, short) = (expected.len(), (0..9).flat_map(|at| (0..10).map(move |n| (at, n))));
        let borders = [(4093, 6), (64 * KIB - 100, 5000), (total - 1, 1), (0, total), (1, 9000)];
        for (offset, len) in short.chain(borders) {
            random.fill(&mut expected[offset..][..len]);
            patch(&heap, at(&block, offset), &expected[offset..][..len]);
            assert!(read(block.addr(), total) == expected, "{len} bytes at {offset}");
        }
        assert!([below, above].iter().all(|it| read(it.addr(), total) == vec![0xaa; total]));
    }
    Ok(())
}

fn a_patch_that_does_not_fit_changes_nothing(host: &str) -> Outcome {
    let heap = heap_on(host)?;
    let blocks = [1, 2].map(|value| publish(&heap, value));
    // SAFETY: the block stays, and nothing runs it.
    let error = unsafe { heap.patch(at(&blocks[0], 1), &[0; 64]) }.unwrap_err();
    assert!(matches!(error, HeapError::PastTheEnd { end: 65, len: 64, .. }), "{error}");
    assert_eq!(blocks.each_ref().map(call), [1, 2]);
    Ok(())
}

fn patches_of_one_word_by_two_threads_are_both_kept(host: &str) -> Outcome {
    let heap = heap_on(host)?;
    let block = holding(&heap, Section::ReadOnly, &[0; 8]);
    let count = |offset| {
        for value in 1..=2000u16 {
            patch(&heap, at(&block, offset), &value.to_le_bytes());
            assert_eq!(read(at(&block, offset), 2), value.to_le_bytes());
        }
    };
    thread::scope(|scope| _ = [0, 2].map(|offset| scope.spawn(move || count(offset))));
    Ok(())
}
