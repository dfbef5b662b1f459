//! The order of stores, cache maintenance and barriers.

use super::*;

/// The events that bear on what a core fetches.
fn fetch_events(fake: &Fake) -> Vec<Event> {
    let bears = |event: &Event| {
        use Event::*;
        matches!(event, Store(_) | Protect(..) | SyncInstructionCache(_) | SyncCores)
    };
    fake.take_events().into_iter().filter(bears).collect()
}

#[test]
fn without_coherence_every_use_is_stored_then_flushed_then_fenced() {
    for features in [Features::SECOND_VIEW, Features::SWITCHED_PAGES, Features::PROTECT] {
        let fake = fake_with(features);
        let heap = Heap::on(&fake, OPTIONS).unwrap();
        let [first_use, reuse] = [(); 2].map(|()| {
            fake.take_events();
            let span = heap.publish(&[1; 4 * KIB]).unwrap().span();
            let written = match features {
                Features::PROTECT => Event::Protect(span, Access::READ_EXECUTE),
                _ => Event::Store(span),
            };
            let order = [written, Event::SyncInstructionCache(span), Event::SyncCores];
            assert_eq!(fetch_events(&fake)[..3], order);
            span
        });
        assert_eq!(first_use, reuse);
    }
}

#[test]
fn with_coherence_first_use_needs_no_barrier_and_reuse_waits_for_one() {
    let (fake, heap) = fake_and_heap();
    let mut blocks = publish_many(&heap, 1000, 64);
    assert!(!fetch_events(&fake).contains(&Event::SyncCores));

    let freed: Vec<Span> = blocks.drain(..127).map(|block| block.span()).collect();
    assert!(publish_many(&heap, 1, 64).iter().all(|block| !freed.contains(&block.span())));
    let events = fetch_events(&fake);
    assert_eq!(events.iter().position(|event| *event == Event::SyncCores), Some(events.len() - 1));
    assert!(freed.contains(&heap.publish(&[1; 8000]).unwrap().span().split_at(64).0));
}

#[test]
fn code_is_never_reused_while_the_barrier_fails() {
    let fake = fake_with(Features::all());
    let heap = Heap::on(&fake, OPTIONS.size(64 * KIB)).unwrap();
    let blocks = publish_many(&heap, 1024, 64);
    fake.refuse_everything(1);
    drop(blocks);

    let Err(HeapError::Refused(error)) = heap.publish(&[1]) else { panic!("reused") };
    assert_eq!(error.call(), "sync_cores");
    fake.recover();
    assert_eq!(publish_many(&heap, 1024, 64).len(), 1024);
}
