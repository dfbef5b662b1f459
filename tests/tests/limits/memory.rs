//! Heaps, buffers and slabs.

use jitport::Os;
use jitport::buffer::{CodeBuffer, DataBuffer};
use jitport::heap::{CodeHeap, HeapOptions, Section};
use jitport::slab::{Action, ActionRunner, SlabMap};
use jitport_tests::cases;
use jitport_tests::harness::Outcome;
use rustix::param::page_size;

use crate::cap::*;
use crate::host::{KIB, MIB};

cases![
    a_range_has_from_a_page_to_2_gib,
    a_budget_counts_whole_chunks,
    a_block_may_fill_the_range,
    beside_data_a_block_may_fill_three_quarters,
    a_code_buffer_ends_with_its_reservation_and_a_data_buffer_does_not,
    a_code_buffer_reserves_1_gib,
    a_data_size_limit_is_an_error_and_leaves_room_for_malloc,
    eight_slabs_of_192_mib_fill_the_range_and_a_larger_one_lies_outside,
];

fn heap_of(size: usize) -> CodeHeap {
    CodeHeap::with_options(HeapOptions::new().size(size)).unwrap()
}

fn no_gap(len: usize, range: usize) -> String {
    format!("out of reach: no gap of {len} bytes is left in the heap's range of {range} bytes")
}

fn a_range_has_from_a_page_to_2_gib() -> Outcome {
    cap_address_space(5 * GIB)?;
    let page = page_size();
    let too_small = || CodeHeap::with_options(HeapOptions::new().size(page - 1));
    assert_eq!(refusal(too_small), no_gap(page, page - 1));
    let ranges = [page, 2 * GIB, 2 * GIB + MIB, usize::MAX].map(|size| {
        let heap = heap_of(size);
        let _block = heap.publish(&[0; 64]).unwrap();
        heap.range().len()
    });
    assert_eq!(ranges, [page, 2 * GIB, 2 * GIB, 2 * GIB]);
    Ok(())
}

fn a_budget_counts_whole_chunks() -> Outcome {
    const CHUNK: usize = 64 * KIB;
    let [short, exact] = [CHUNK - 1, CHUNK]
        .map(|budget| CodeHeap::with_options(HeapOptions::new().budget(budget)).unwrap());
    cap_data(4 * MIB)?;
    assert_eq!(
        refusal(|| short.publish(&[0; 6])),
        "over budget: 64 more bytes, in whole chunks of 65536, would take the heap past its budget \
         of 65535 bytes"
    );
    for len in [CHUNK + 1, GIB] {
        assert!(refusal(|| exact.draft(Section::Code, len)).starts_with("over budget"));
    }
    let _all = exact.draft(Section::Code, CHUNK).unwrap();
    assert!(refusal(|| exact.draft(Section::Code, 1)).starts_with("over budget"));
    assert_eq!([&short, &exact].map(|heap| heap.stats().committed), [0, CHUNK]);
    Ok(())
}

fn a_block_may_fill_the_range() -> Outcome {
    let heap = heap_of(32 * MIB);
    cap_data(40 * MIB)?;
    assert_eq!(refusal(|| heap.draft(Section::Code, 32 * MIB + 1)), no_gap(32 * MIB + 1, 32 * MIB));
    assert_eq!(heap.draft(Section::Code, 32 * MIB).unwrap().addr(), heap.range().start());
    Ok(())
}

fn beside_data_a_block_may_fill_three_quarters() -> Outcome {
    let heap = heap_of(32 * MIB);
    cap_data(32 * MIB)?;
    let _data = [Section::ReadOnly, Section::Writable].map(|it| heap.draft(it, 1).unwrap());
    assert!(refusal(|| heap.draft(Section::Code, 24 * MIB + 1)).starts_with("out of reach"));
    assert_eq!(heap.draft(Section::Code, 24 * MIB).unwrap().addr(), heap.range().start());
    Ok(())
}

fn a_code_buffer_ends_with_its_reservation_and_a_data_buffer_does_not() -> Outcome {
    cap_data(8 * MIB)?;
    let mut code = CodeBuffer::with_reservation(MIB).unwrap();
    code.append_zeroed(MIB).unwrap();
    assert_eq!(
        refusal(|| code.append(&[0])),
        "1048577 bytes of code do not fit the buffer's reservation of 1048576"
    );
    assert_eq!(code.seal().unwrap().len(), MIB);

    let mut data = DataBuffer::with_reservation(MIB).unwrap();
    data.append(&vec![7; MIB]).unwrap();
    data.append(&[8]).unwrap();
    assert!(refusal(|| data.reserve(GIB)).contains("data-size limit"));
    assert_eq!(data.seal().unwrap()[MIB - 1..], [7, 8]);
    Ok(())
}

fn a_code_buffer_reserves_1_gib() -> Outcome {
    cap_address_space(GIB + 16 * MIB)?;
    let mut code = CodeBuffer::new().unwrap();
    assert_eq!(
        refusal(|| code.reserve(GIB + 1)),
        "1073741825 bytes of code do not fit the buffer's reservation of 1073741824"
    );
    code.reserve(GIB).unwrap();
    Ok(())
}

fn a_data_size_limit_is_an_error_and_leaves_room_for_malloc() -> Outcome {
    cap_data(32 * MIB)?;
    let (heap, map) = (CodeHeap::new().unwrap(), SlabMap::new(&Os, NoActions));
    let mut buffer = CodeBuffer::new().unwrap();
    for why in [
        refusal(|| heap.draft(Section::Writable, 32 * MIB)),
        refusal(|| map.reserve(32 * MIB)),
        refusal(|| buffer.reserve(32 * MIB)),
    ] {
        assert!(why.contains("over the data-size limit (ulimit -d)"), "{why}");
    }
    let _variables = heap.draft(Section::Writable, MIB).unwrap();
    map.reserve(MIB).unwrap();
    buffer.reserve(MIB).unwrap();
    Vec::<u8>::new().try_reserve(MIB).unwrap();
    Ok(())
}

struct NoActions;

impl ActionRunner for NoActions {
    type Error = &'static str;

    fn run(&self, _: Action<'_>) -> Result<(), Self::Error> {
        Err("there are no actions")
    }
}

fn eight_slabs_of_192_mib_fill_the_range_and_a_larger_one_lies_outside() -> Outcome {
    const LARGEST: usize = 192 * MIB;
    // The range takes at most half of what is left.
    cap_address_space(3 * GIB + 16 * MIB)?;
    let map = SlabMap::new(&Os, NoActions);
    let slabs = [LARGEST; 8].map(|len| map.reserve(len).unwrap());
    let gaps = slabs.windows(2).map(|pair| pair[0].start().get() - pair[1].end().get());
    assert!(gaps.eq([page_size() as u64; 7]), "{slabs:?}");
    for len in [1, LARGEST] {
        assert!(refusal(|| map.reserve(len)).contains("is left within branch reach"));
    }
    assert_eq!(map.reserve(LARGEST + 1).unwrap().len(), LARGEST + page_size());
    Ok(())
}
