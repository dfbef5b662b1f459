//! How threads share out the chunks.

use super::*;

const CHUNK: usize = 64 * KIB;
const LARGE: HeapOptions = HeapOptions::new().size(512 * MIB);

fn roomy_fake_and_heap(options: HeapOptions) -> (Fake, Heap<Fake>) {
    let fake = fake_with(Features::all());
    fake.limit_address_space(usize::MAX / 2);
    let heap = Heap::on(&fake, options).unwrap();
    (fake, heap)
}

fn publish_in<'h>(
    shard: usize,
    fake: &Fake,
    heap: &'h Heap<Fake>,
    chunks: usize,
) -> Vec<Block<'h, Fake>> {
    fake.use_shard(shard);
    publish_many(heap, chunks, CHUNK)
}

/// How many chunks lie between what one shard has published and the first block of the next.
fn taken_ahead(options: HeapOptions, chunks: usize) -> usize {
    let (fake, heap) = roomy_fake_and_heap(options);
    let (_first, next) = (publish_in(0, &fake, &heap, chunks), publish_in(1, &fake, &heap, 1));
    (next[0].addr().get() - heap.range().start().get()) as usize / CHUNK - chunks
}

#[test]
fn a_shard_takes_chunks_ahead_once_it_has_grown_and_if_the_range_is_large() {
    assert_eq!(taken_ahead(LARGE, 17), 0);
    assert_eq!(taken_ahead(LARGE, 33), 16);
    assert_eq!(taken_ahead(OPTIONS, 33), 0);
}

#[test]
fn what_a_shard_took_ahead_goes_to_another_that_would_exceed_the_budget() {
    let (fake, heap) = roomy_fake_and_heap(LARGE.budget(64 * CHUNK));
    let _code = publish_in(0, &fake, &heap, 33);
    fake.use_shard(1);
    let _rest = heap.draft(Section::Writable, 31 * CHUNK).unwrap();
}

#[test]
fn trimming_returns_what_was_taken_ahead_although_the_barrier_is_refused() {
    let (fake, heap) = roomy_fake_and_heap(LARGE);
    let (_lasting, waiting) = (heap.publish(&[1]).unwrap(), heap.publish(&[1]).unwrap());
    let _grown = publish_in(1, &fake, &heap, 34);
    drop(waiting);

    fake.fail_after(0, 1);
    assert!(heap.trim().is_err());
    assert_eq!(heap.stats().committed, 35 * CHUNK);
}

#[test]
fn large_shards_whose_sizes_hover_map_nothing() {
    for (shards, chunks) in [(2, 1), (3, 8), (2, 16)] {
        let (fake, heap) = roomy_fake_and_heap(LARGE);
        let each = |chunks| {
            Vec::from_iter((0..shards).map(|shard| publish_in(shard, &fake, &heap, chunks)))
        };
        let _lasting = each(64);
        (0..2).for_each(|_| drop(each(chunks)));
        fake.take_events();
        (0..2).for_each(|_| drop(each(chunks)));
        assert!(!fake.take_events().iter().any(|event| matches!(event, Event::MapViews(_))));
    }
}

#[test]
fn a_shard_uses_the_holes_of_another_only_while_they_are_many() {
    for (freed_of_16, chunks_added) in [(1, 4), (15, 0)] {
        let (fake, heap) = roomy_fake_and_heap(LARGE);
        let mut blocks = publish_many(&heap, 1024, KIB);
        blocks.retain(|block| block.addr().get() as usize / KIB % 16 >= freed_of_16);
        heap.trim().unwrap();

        fake.use_shard(1);
        let _later = publish_many(&heap, 256, KIB);
        heap.trim().unwrap();
        assert_eq!(heap.stats().committed, (16 + chunks_added) * CHUNK);
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    /// The model's heaps are too small to take chunks ahead.
    #[test]
    fn large_blocks_of_several_shards_stay_apart_and_all_go_back(
        steps in prop::collection::vec((0..40, 0..2usize, 1..5 * CHUNK, 0..20u32), 300),
    ) {
        let (fake, heap) = roomy_fake_and_heap(LARGE.budget(400 * CHUNK));
        let mut drafts: Vec<Draft<'_, Fake>> = Vec::new();
        for (action, shard, len, shift) in steps {
            fake.use_shard(shard);
            if action == 0 {
                fake.fork();
            } else if action == 1 && !drafts.is_empty() {
                drop(drafts.swap_remove(len % drafts.len()));
            } else if let Ok(mut draft) = heap.draft_aligned(Section::Code, len, 1 << shift) {
                draft.write_at(len - 1, &[1]).unwrap();
                assert!(draft.addr().get().is_multiple_of(1 << shift));
                assert!(!drafts.iter().any(|other| other.span().overlaps(draft.span())));
                drafts.push(draft);
            }
        }
        drop(drafts);
        heap.trim().unwrap();
        assert_eq!(heap.stats().committed, 0);
    }
}
