//! A heap near an address, where little is free.

use jitport::heap::{CodeHeap, HeapError, HeapOptions, Reach};
use jitport::{Os, Span};
use jitport_core::platform::Pages;
use jitport_tests::cases;
use jitport_tests::harness::Outcome;

use crate::host::{KIB, MIB};

cases![a_small_heap_finds_the_only_gap];

fn a_small_heap_finds_the_only_gap() -> Outcome {
    let (page, reach) = (Os.page_size(), Reach::new(64 * MIB as u64));
    let least = 16 * page;
    // The heap also takes one page below its range.
    for (offset, gap_len, size, expected) in [
        (10 * MIB + 3 * page, least + page, least, Some(least)),
        (120 * MIB + 5 * page, least + page, least + 9 * page, Some(least)),
        (65 * MIB + page, 1024 * KIB + page, 1024 * MIB, Some(1024 * KIB)),
        (10 * MIB + 3 * page, least, least, None),
    ] {
        // Whatever else the heap maps lands in this, which is too far away.
        let decoy = Os.reserve(16 * MIB).unwrap();
        let crowd = Os.reserve(128 * MIB).unwrap();
        let gap: Span = crowd.split_at(offset).1.split_at(gap_len).0;
        // SAFETY: nothing uses them, and Linux unmaps any whole pages.
        unsafe { Os.release(gap).and(Os.release(decoy)) }.unwrap();
        let target = crowd.split_at(64 * MIB).1.start();
        match CodeHeap::with_options(HeapOptions::new().reach(reach).near(target).size(size)) {
            Ok(heap) => {
                assert_eq!(Some(heap.range().len()), expected);
                assert!(gap.contains(heap.publish(&[0; 16]).unwrap().addr()));
            }
            Err(error) => assert_eq!((error, expected), (HeapError::NoRoomNear(target), None)),
        }
        // SAFETY: the heap has gone.
        unsafe { Os.release(crowd) }.unwrap();
    }
    Ok(())
}
