//! Running out of things, and being refused.

use super::*;
use crate::platform::PlatformError;

#[test]
fn reach_budget_and_memory_run_out_with_errors_of_their_own() {
    let fill = |heap: &Heap<Fake>| loop {
        match heap.publish(&[1; KIB]) {
            Ok(block) => _ = block.into_addr(),
            Err(error) => return (heap.stats().live, error),
        }
    };
    let fake = fake_with(Features::all());
    let heap = Heap::on(&fake, OPTIONS.reach(Reach::new(MIB as u64))).unwrap();
    assert_eq!(fill(&heap), (MIB, HeapError::OutOfReach { len: KIB, range: MIB }));

    let budget = 700 * KIB;
    let heap = Heap::on(&fake, OPTIONS.budget(budget)).unwrap();
    assert_eq!(
        fill(&heap),
        (640 * KIB, HeapError::OverBudget { len: KIB, chunk: 64 * KIB, budget })
    );

    let heap = Heap::on(&fake, OPTIONS.size(MIB)).unwrap();
    fake.refuse_everything(PlatformError::OUT_OF_MEMORY);
    assert!(matches!(fill(&heap), (0, HeapError::OutOfMemory(_))));
    fake.recover();
}

#[test]
fn a_full_heap_uses_the_holes_of_other_shards_and_the_spares_of_other_sections() {
    let fake = fake_with(Features::all());
    let heap = Heap::on(&fake, OPTIONS.size(64 * KIB)).unwrap();
    drop(heap.draft(Section::Writable, 64 * KIB).unwrap());
    let mut blocks = publish_many(&heap, 1024, 64);

    let hole = blocks.remove(500).addr();
    fake.use_shard(1);
    assert_eq!(heap.publish(&[1]).unwrap().addr(), hole);
}

#[test]
fn absurd_requests_are_errors() {
    let (fake, heap) = fake_and_heap();
    let error = |len, align| heap.draft_aligned(Section::Code, len, align).unwrap_err();
    assert_eq!([error(1, 0), error(1, 48)], [0, 48].map(HeapError::BadAlignment));
    for (len, align) in [(usize::MAX, 1), (16 * MIB + 1, 1), (1, 1 << (usize::BITS - 1))] {
        assert!(matches!(error(len, align), HeapError::OutOfReach { .. }));
    }
    for addr in [Addr::NULL, heap.range().end(), Addr::new(u64::MAX)] {
        // SAFETY: no block starts there.
        assert_eq!(unsafe { heap.release(addr) }, Err(HeapError::NotLive(addr)));
    }
    assert!(matches!(Heap::on(&fake, OPTIONS.size(0)), Err(HeapError::OutOfReach { .. })));
}

#[test]
fn a_heap_shrinks_to_leave_address_space_for_others() {
    let fake = fake_with(Features::all());
    fake.limit_address_space(5 * MIB);
    let heap = Heap::on(&fake, HeapOptions::new()).unwrap();
    assert_eq!((heap.strategy(), heap.range().len()), (Strategy::GuardedViews, MIB));
}

#[test]
fn a_heap_that_cannot_lie_near_an_address_is_an_error() {
    let (fake, far) = (fake_with(Features::all()), Addr::new(u64::MAX));
    assert_eq!(Heap::on(&fake, OPTIONS.near(far)).unwrap_err(), HeapError::NoRoomNear(far));
    fake.assert_nothing_held();
}

#[test]
fn each_platform_call_can_fail_and_its_code_reaches_the_caller() {
    for strategy in Strategy::BEST_FIRST {
        let mut refused = Vec::new();
        for successes in 0.. {
            let fake = fake_with(Features::all() - Features::COHERENT_FETCH);
            fake.fail_after(successes, 1);
            let outcome = Heap::on(&fake, OPTIONS.size(MIB).strategy(strategy)).and_then(|heap| {
                let data = heap.draft(Section::ReadOnly, 100)?.publish()?;
                fake.fork();
                let code = heap.publish(&[1; 100])?;
                assert_eq!([fake.read(data.span()), fake.read(code.span())], [[0; 100], [1; 100]]);
                Ok(fake.recover())
            });
            fake.assert_nothing_held();
            match outcome {
                Ok(true) => break,
                Ok(false) => {}
                Err(HeapError::Refused(error)) if error.code() == 1 => refused.push(error.call()),
                Err(error) => panic!("{error}"),
            }
        }
        let special = match strategy {
            Strategy::GuardedViews | Strategy::TwoViews => "map_views",
            Strategy::SwitchedPages => "commit_switched",
            Strategy::FlippedPages => "protect",
        };
        assert!(
            ["reserve", "commit", "sync_cores", special].iter().all(|call| refused.contains(call))
        );
    }
}
