//! What a fork costs. The fake panics if a file from before it changes.

use super::*;

fn bytes_moved(fake: &Fake) -> usize {
    let moved = |event| if let Event::MoveViews(span) = event { span.len() } else { 0 };
    fake.take_events().into_iter().map(moved).sum()
}

#[test]
fn only_a_chunk_that_is_written_is_copied_and_only_once() {
    let (fake, heap) = fake_and_heap();
    let mut blocks = publish_many(&heap, 1000, KIB);
    fake.fork();
    assert_eq!((heap.stats().blocks, bytes_moved(&fake)), (1000, 0));

    let freed: Vec<Span> = blocks.drain(..2).map(|block| block.span()).collect();
    assert_eq!(bytes_moved(&fake), 64 * KIB);
    assert_eq!([fake.read(freed[1]), fake.read(blocks[0].span())], [[TRAP; KIB], [1; KIB]]);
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
fn the_rest_of_a_half_copied_heap_is_copied_a_little_at_a_time() {
    let (fake, heap) = fake_and_heap();
    let blocks = publish_many(&heap, 2 * 192, 32 * KIB);
    let mut one_of_each_chunk: Vec<_> = blocks.into_iter().enumerate().collect();
    let _others: Vec<_> = one_of_each_chunk.extract_if(.., |(index, _)| *index % 2 == 0).collect();
    heap.trim().unwrap();
    fake.fork();

    let free = |block| {
        drop(block);
        bytes_moved(&fake)
    };
    let moved: Vec<_> = one_of_each_chunk.drain(88..).rev().map(free).collect();
    assert!(moved.iter().all(|&bytes| bytes <= 2 * MIB + 64 * KIB), "{moved:?}");
    assert_eq!(moved.iter().sum::<usize>(), 12 * MIB);
}
