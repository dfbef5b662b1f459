//! How threads share out the chunks.

use super::*;

const CHUNK: usize = 64 * KIB;

/// Has two lanes publish `chunks` chunks each, in turn.
fn grow_both<'heap>(
    fake: &Fake,
    heap: &'heap Heap<Fake>,
    chunks: usize,
) -> Vec<Block<'heap, Fake>> {
    let publish = |turn| {
        fake.use_lane(turn % 2);
        heap.publish(&[1; CHUNK]).unwrap()
    };
    (0..2 * chunks).map(publish).collect()
}

#[test]
fn lanes_that_grow_together_take_long_runs() {
    let (fake, heap) = fake_and_heap();
    let blocks = grow_both(&fake, &heap, 100);
    let turns = blocks.windows(3).filter(|three| three[0].span().end() != three[2].addr());
    assert!(turns.count() < 20);
    assert!(heap.stats().committed <= heap.stats().live + 2 * 2 * MIB);

    heap.trim().unwrap();
    assert_eq!(heap.stats().committed, heap.stats().live);
}

#[test]
fn what_one_lane_took_ahead_goes_to_another_that_finds_no_room() {
    let (fake, heap) = fake_and_heap();
    let _first = publish_many(&heap, 33, CHUNK);
    fake.use_lane(1);
    let _rest = heap.draft(Section::Writable, 16 * MIB - 33 * CHUNK).unwrap();
}

#[test]
fn large_lanes_whose_sizes_hover_map_nothing() {
    let (fake, heap) = fake_and_heap();
    let _lasting = [0, 1].map(|lane| {
        fake.use_lane(lane);
        publish_many(&heap, 64, CHUNK)
    });
    let hover = || (0..10).for_each(|_| drop(grow_both(&fake, &heap, 1)));
    hover();
    fake.take_events();
    hover();
    assert!(fake.take_events().iter().all(|event| !matches!(event, Event::MapViews(..))));
}
