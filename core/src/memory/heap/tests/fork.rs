//! What a fork costs. The fake panics if a file from before it changes.

use super::*;

fn bytes_moved(fake: &Fake) -> usize {
    let moved = |event| if let Event::MoveViews(span) = event { span.len() } else { 0 };
    fake.take_events().into_iter().map(moved).sum()
}

#[test]
fn replacing_a_few_functions_copies_at_most_the_chunk_that_the_heap_grows_from() {
    let (fake, heap) = fake_and_heap();
    let mut blocks = publish_many(&heap, 8200, KIB);
    // Holes from before the fork are passed over too.
    (0..8000).step_by(97).for_each(|index| drop(blocks.swap_remove(index)));
    heap.trim().unwrap();
    let before = heap.stats().committed;
    fake.fork();

    for index in (0..8000).step_by(31) {
        blocks[index] = heap.publish(&[2; KIB]).unwrap();
    }
    assert_eq!(bytes_moved(&fake), 64 * KIB);
    assert_eq!(heap.stats().committed - before, 4 * 64 * KIB);
}

#[test]
fn inherited_holes_are_used_once_they_are_many_and_each_chunk_is_copied_once() {
    let (fake, heap) = fake_and_heap();
    let mut blocks = publish_many(&heap, 2048, KIB);
    fake.fork();
    blocks.retain(|block| block.addr().get() & KIB as u64 == 0);
    heap.trim().unwrap();
    assert_eq!((bytes_moved(&fake), fake.read(blocks[0].span())), (0, vec![1; KIB]));

    let drafts: Vec<_> = (0..8 * 32).map(|_| heap.draft(Section::Code, KIB).unwrap()).collect();
    assert_eq!((bytes_moved(&fake), heap.stats().committed), (8 * 64 * KIB, 2 * MIB));
    assert!(drafts.iter().all(|draft| fake.read(draft.span()) == [TRAP; KIB]));
}

#[test]
fn a_heap_that_forks_often_and_replaces_all_its_code_wastes_little() {
    let (fake, heap) = fake_and_heap();
    let mut blocks = publish_many(&heap, 4096, KIB);
    for turn in 0..20_000usize {
        if turn % 200 == 0 {
            fake.fork();
            fake.take_events();
        }
        blocks[turn.wrapping_mul(0x9e37_79b9) >> 8 & 4095] = heap.publish(&[2; KIB]).unwrap();
        assert!(heap.stats().committed <= 5 * MIB + MIB / 2);
    }
}

#[test]
fn a_full_heap_uses_its_last_inherited_hole() {
    let fake = fake_with(Features::all());
    let heap = Heap::on(&fake, OPTIONS.size(64 * KIB)).unwrap();
    let mut blocks = publish_many(&heap, 1024, 64);
    fake.fork();
    let hole = blocks.remove(500).addr();
    assert_eq!(heap.publish(&[1]).unwrap().addr(), hole);
}

#[test]
fn forking_between_publications_wastes_no_memory() {
    let (fake, heap) = fake_and_heap();
    for _ in 0..200 {
        heap.publish(&[1; 64]).unwrap().into_addr();
        fake.fork();
    }
    assert_eq!(heap.stats().committed, 64 * KIB);
}

#[test]
fn a_few_survivors_do_not_pin_a_large_inherited_file() {
    let (fake, heap) = fake_and_heap();
    let mut blocks = publish_many(&heap, 16, 64 * KIB);
    fake.fork();
    blocks.truncate(1);
    let moves_it =
        |event: &Event| matches!(event, Event::MoveViews(span) if span.covers(blocks[0].span()));
    assert!(fake.take_events().iter().any(moves_it));
}

#[test]
fn a_chunk_that_cannot_be_copied_is_freed_but_not_written() {
    let (fake, heap) = fake_and_heap();
    let (block, mut draft) = (heap.publish(&[1]).unwrap(), heap.draft(Section::Code, 1).unwrap());
    let span = block.span();
    fake.fork();
    fake.refuse_everything(24);

    drop(block);
    assert_eq!((heap.stats().blocks, fake.read(span)), (1, vec![1]));
    assert!(
        matches!(draft.write_at(0, &[2]), Err(HeapError::Refused(error)) if error.code() == 24)
    );
    fake.recover();
    draft.write_at(0, &[2]).unwrap();
    assert_eq!(fake.read(draft.publish().unwrap().span()), [2]);
}

#[test]
fn the_rest_of_a_half_freed_heap_is_copied_a_little_at_a_time() {
    let (fake, heap) = fake_and_heap();
    let mut blocks = publish_many(&heap, 40, 64 * KIB);
    blocks.push(heap.publish(&vec![1; 6 * MIB]).unwrap());
    blocks.extend(publish_many(&heap, 40, 64 * KIB));
    heap.trim().unwrap();
    fake.fork();

    drop(blocks.remove(40));
    let step = |_| heap.trim().map(|()| bytes_moved(&fake)).unwrap();
    let moved: Vec<_> = (0..16).map(step).collect();
    assert!(moved.iter().all(|&bytes| bytes <= 512 * KIB), "{moved:?}");
    assert_eq!(moved.iter().sum::<usize>(), 5 * MIB);
}

#[test]
fn after_forks_no_call_copies_or_commits_more_than_a_mebibyte() {
    let work = |event| match event {
        Event::MoveViews(span) | Event::MapViews(span) => span.len(),
        _ => 0,
    };
    for turns_per_fork in [50, 2000, usize::MAX] {
        let fake = fake_with(Features::all());
        fake.limit_address_space(usize::MAX / 2);
        let heap = Heap::on(&fake, OPTIONS.size(32 * MIB)).unwrap();
        let mut blocks = publish_many(&heap, 4096, 4 * KIB);
        fake.take_events();
        let mut all = 0;
        let mut end_call = || {
            let bytes: usize = fake.take_events().into_iter().map(work).sum();
            assert!(bytes <= MIB, "{bytes}");
            all += bytes;
        };
        for turn in 0..6000usize {
            if turn % turns_per_fork == 0 {
                fake.fork();
            }
            let block = heap.publish(&[2; 4 * KIB]).unwrap();
            end_call();
            blocks[turn.wrapping_mul(0x9e37_79b9) >> 8 & 4095] = block;
            end_call();
        }
        assert!(all >= 16 * MIB, "the whole heap has been copied: {all}");
    }
}
