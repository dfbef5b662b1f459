//! The heap on the fake platform.

mod fork;
mod limits;
mod model;
mod shards;
mod visibility;

use std::boxed::Box;
use std::vec;
use std::vec::Vec;

use proptest::prelude::{any, prop, proptest};

use super::lifecycle::TRAP;
use super::*;
use crate::platform::fake::{Event, Fake, Features};
use crate::platform::{Access, FixedRegion};
use crate::testing::seeded;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// 16 MiB, which has chunks of the usual 64 KiB.
const OPTIONS: HeapOptions = HeapOptions::new().size(16 * MIB);

fn fake_with(features: Features) -> Fake {
    let fake = Fake::with_page_size(4 * KIB);
    fake.set_features(features);
    fake
}

fn fake_and_heap() -> (Fake, Heap<Fake>) {
    let fake = fake_with(Features::all());
    let heap = Heap::on(&fake, OPTIONS).unwrap();
    (fake, heap)
}

fn publish_many(heap: &Heap<Fake>, count: usize, len: usize) -> Vec<Block<'_, Fake>> {
    (0..count).map(|_| heap.publish(&vec![1; len]).unwrap()).collect()
}

proptest! {
    #![proptest_config(seeded(160))]

    #[test]
    fn the_heap_agrees_with_its_model(script in prop::collection::vec(any::<u8>(), 0..2500)) {
        model::run(&script);
    }
}

#[test]
fn functions_lie_side_by_side_and_freed_neighbours_join() {
    let (fake, heap) = fake_and_heap();
    let mut blocks = publish_many(&heap, 5, 100);
    assert!(blocks.windows(2).all(|pair| pair[1].addr().get() - pair[0].addr().get() == 128));

    let second = blocks[1].span();
    for index in [3, 1, 1] {
        drop(blocks.remove(index));
    }
    assert_eq!(fake.read(second), [TRAP; 100]);
    heap.trim().unwrap();
    assert_eq!(heap.publish(&[2; 3 * 128]).unwrap().addr(), second.start());
}

#[test]
fn a_dropped_block_cannot_be_released_while_it_waits_for_a_barrier() {
    let (_fake, heap) = fake_and_heap();
    for _ in 0..300 {
        let addr = heap.publish(&[1]).unwrap().addr();
        // SAFETY: no block starts there any more.
        assert_eq!(unsafe { heap.release(addr) }, Err(HeapError::NotLive(addr)));
    }
}

#[test]
fn a_shrunk_draft_leaves_its_end_to_the_next_block() {
    let (fake, heap) = fake_and_heap();
    let mut draft = heap.draft(Section::Code, 200 * KIB).unwrap();
    draft.write_at(0, &[7; 300]).unwrap();
    let written = draft.span().split_at(300).0;
    draft.shrink(100).unwrap();

    assert_eq!(fake.read(written), [[7; 100], [TRAP; 100], [TRAP; 100]].concat());
    assert_eq!(heap.publish(&[1]).unwrap().addr().get(), draft.addr().get() + 128);
    assert_eq!(draft.shrink(101), Err(HeapError::PastTheEnd { end: 101, len: 100 }));
    assert_eq!(draft.write_at(99, &[0; 2]), Err(HeapError::PastTheEnd { end: 101, len: 100 }));
    assert!(draft.write_at(usize::MAX, &[0; 2]).is_err());
    assert_eq!(fake.read(draft.publish().unwrap().span()), [7; 100]);
}

#[test]
fn empty_chunks_go_back_without_being_asked() {
    let (_fake, heap) = fake_and_heap();
    let mut blocks = publish_many(&heap, 5000, 1000);
    assert_eq!(heap.stats().committed, 6 * MIB);

    // In this order the last blocks to go lie in every chunk.
    blocks.sort_by_key(|block| block.addr().get() % (64 * KIB) as u64);
    drop(blocks);
    assert!(heap.stats().committed <= 128 * KIB);
}

#[test]
fn a_heap_that_is_emptied_in_order_gives_back_whole_large_pages() {
    let (fake, heap) = fake_and_heap();
    let blocks = publish_many(&heap, 7 * 16, 64 * KIB);
    fake.take_events();
    drop(blocks);
    let len = |event| if let Event::UnmapViews(span) = event { Some(span.len()) } else { None };
    assert_eq!(Vec::from_iter(fake.take_events().into_iter().filter_map(len)), [2 * MIB; 4]);
}

#[test]
fn code_that_was_announced_is_mapped_in_one_step_up_to_the_first_large_page() {
    let steps = |earlier: usize, len: usize| {
        let (fake, heap) = fake_and_heap();
        let _earlier = publish_many(&heap, earlier, 64 * KIB);
        fake.take_events();
        heap.will_draft_code(len);
        let _blocks = publish_many(&heap, len / (4 * KIB), 4 * KIB);
        let len = |event| if let Event::MapViews(span) = event { Some(span.len()) } else { None };
        Vec::from_iter(fake.take_events().into_iter().filter_map(len))
    };
    assert_eq!(steps(0, MIB), [1280 * KIB]);
    assert_eq!(steps(0, 1700 * KIB), [2 * MIB]);
    assert_eq!(steps(1, 3 * MIB), [2 * MIB - 64 * KIB, 2 * MIB]);
    assert_eq!(steps(32, MIB), [2 * MIB]);
}

#[test]
fn a_section_takes_whole_large_pages_only_from_the_chosen_length() {
    let committed = |options, len: usize| {
        let heap = Heap::on(&fake_with(Features::all()), options).unwrap();
        let _blocks = publish_many(&heap, len / (4 * KIB), 4 * KIB);
        heap.stats().committed
    };
    let late = OPTIONS.huge_pages_from(8 * MIB);
    assert_eq!(committed(OPTIONS, 2300 * KIB), 4 * MIB);
    assert_eq!(committed(late, 2300 * KIB), 2560 * KIB);
    assert_eq!(committed(late, 8300 * KIB), 10 * MIB);
}

#[test]
fn a_heap_whose_size_hovers_maps_nothing() {
    let (fake, heap) = fake_and_heap();
    drop(heap.publish(&[1; 100 * KIB]));
    fake.take_events();
    (0..1000).for_each(|turn| drop(heap.publish(&vec![1; turn * 60])));
    assert!(!fake.take_events().iter().any(|event| matches!(event, Event::MapViews(_))));
}

#[test]
fn the_best_strategy_that_the_host_allows_is_taken_and_explained() {
    let refusal = |features| {
        let heap = Heap::on(&fake_with(features), OPTIONS).unwrap();
        let Reason::Fallback(error) = heap.reason() else { panic!("{}", heap.reason()) };
        (heap.strategy(), error.call())
    };
    let heap = fake_and_heap().1;
    assert_eq!((heap.strategy(), heap.reason()), (Strategy::GuardedViews, Reason::Best));
    assert_eq!(refusal(Features::SECOND_VIEW), (Strategy::TwoViews, "can_guard_views"));
    assert_eq!(refusal(Features::SWITCHED_PAGES), (Strategy::SwitchedPages, "create_file"));
    assert_eq!(refusal(Features::PROTECT), (Strategy::FlippedPages, "commit_switched"));
}

#[test]
fn a_chosen_strategy_is_used_or_refused() {
    let (fake, options) = (fake_with(Features::SECOND_VIEW), |one| OPTIONS.strategy(one));
    let heap = Heap::on(&fake, options(Strategy::FlippedPages)).unwrap();
    assert_eq!((heap.strategy(), heap.reason()), (Strategy::FlippedPages, Reason::Chosen));
    assert!(matches!(Heap::on(&fake, options(Strategy::GuardedViews)), Err(HeapError::Refused(_))));
}

#[test]
fn a_host_with_only_a_write_switch_packs_functions() {
    let fake = fake_with(Features::SWITCHED_PAGES);
    let heap = Heap::on(&fake, OPTIONS).unwrap();
    let blocks = publish_many(&heap, 2, 64);
    assert_eq!(blocks[1].addr(), blocks[0].span().end());
    assert_eq!(fake.read(blocks[1].span()), [1; 64]);
    assert_eq!(fake.access_at(blocks[1].addr()), Some(Access::READ_EXECUTE));
}

#[test]
fn a_heap_fits_a_small_fixed_region() {
    let region =
        FixedRegion::new(Box::leak(Box::new_uninit_slice(128 * KIB)), 256, |_| ()).unwrap();
    let heap = Heap::on(&region, HeapOptions::new()).unwrap();
    assert_eq!((heap.strategy(), heap.range().len()), (Strategy::FlippedPages, 32 * KIB));

    let addr = heap.publish(&[1, 2, 3]).unwrap().into_addr();
    // SAFETY: a fixed region is always readable.
    let read = || unsafe { addr.as_ptr::<[u8; 3]>().read() };
    assert_eq!(read(), [1, 2, 3]);
    // SAFETY: the handle was given up.
    unsafe { heap.release(addr) }.unwrap();
    assert_eq!(read(), [TRAP; 3]);
}
