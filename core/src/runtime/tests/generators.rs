use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

const WORD: u32 = size_of::<usize>() as u32;

fn generator_function(rig: &Rig, spill_len: u32) -> Hold<Fake> {
    rig.publish("g", |builder| {
        builder.generator(spill_len, 4)?;
        assert_eq!(builder.yield_point(10, &[0], None), Ok(0));
        builder.yield_point(20, &[0, WORD, 3 * WORD], Some(3 * WORD)).map(drop)
    })
}

#[test]
fn a_suspended_frame_owns_the_slots_of_its_yield_point() {
    let rig = Rig::new();
    let function = generator_function(&rig, 4 * WORD);
    let mut frame = rig.enter().generator(&function, Some(key(9))).unwrap();
    let start = function.code().start();
    assert_eq!((frame.owner(), frame.state()), (Some(key(9)), GeneratorState::Fresh));
    assert_eq!((frame.resume(), frame.resume()), (Some(plus(start, 4)), None));

    frame.spill_mut().copy_from_slice(&[1, 0, 2, 3]);
    [1, 3].into_iter().for_each(|object| rig.spy().retain(key(object)));
    assert_eq!(collect(|visit| frame.visit_references(visit)), []);
    assert_eq!(frame.suspend(2), Err(RuntimeError::NoSuchYieldPoint(2)));
    frame.suspend(1).unwrap();
    assert_eq!((frame.yield_point(), frame.resume_addr()), (Some(1), Some(plus(start, 20))));
    assert_eq!(frame.delegate(), Some(key(3)));
    assert_eq!(collect(|visit| frame.visit_references(visit)), [1, 3]);

    frame.finish();
    assert_eq!((frame.delegate(), frame.resume()), (None, None));
    drop(frame);
    assert_eq!(rig.spy().take_events(), ["release 1", "release 3"]);
}

#[test]
fn a_frame_keeps_its_function_wherever_it_ends() {
    for is_recycled in [false, true] {
        let rig = Rig::new();
        let function = generator_function(&rig, 64);
        let guard = rig.enter();
        guard.recycle(guard.generator(&function, None).unwrap());
        let frame = guard.generator(&function, None).unwrap();
        function.retire();
        drop((guard, function));
        assert_eq!(rig.runtime.reclaim(), Backlog { functions: 1, bytes: 100, held_up_by: None });
        if is_recycled {
            rig.enter().recycle(frame);
        } else {
            std::thread::spawn(|| drop(frame)).join().unwrap();
        }
        assert_eq!(rig.reclaim(), 0);
    }
}

#[test]
fn frames_of_any_size_do_not_overlap_and_the_cache_keeps_a_bounded_amount() {
    let rig = Rig::new();
    let sizes = [32, 33, 80, 81, 1000, 4048, 4049, 70_000];
    let functions: Vec<_> = sizes.map(|len| (generator_function(&rig, len), len)).into();
    let (guard, before) = (rig.enter(), rig.fake().live_records());
    for _ in 0..2 {
        let frame = |(index, (function, len)): (usize, &(Hold<Fake>, u32))| {
            let mut frame = guard.generator(function, None).unwrap();
            assert!(frame.addr().get() % 16 == 0 && size_of_val(frame.spill()) >= *len as usize);
            frame.spill_mut().fill(index);
            frame
        };
        let frames: Vec<_> = functions.iter().cycle().take(480).enumerate().map(frame).collect();
        for (index, frame) in frames.into_iter().enumerate() {
            assert!(frame.spill().iter().all(|&word| word == index));
            guard.recycle(frame);
        }
    }
    drop(guard);
    // Each size came 60 times. Only 32 of the largest that are cached fit a bin.
    assert_eq!(rig.fake().live_records() - before, 5 * 60 + 32);
}

#[test]
fn cached_frames_outlast_their_guard_and_function_and_serve_the_next_of_their_bin() {
    let rig = Rig::new();
    let mut addrs = std::collections::BTreeSet::new();
    // The spill areas differ, within one size class.
    for spill_len in [96, 112, 160, 208].into_iter().cycle().take(40) {
        let (function, guard) = (generator_function(&rig, spill_len), rig.enter());
        for mut frame in [(); 3].map(|()| guard.generator(&function, None).unwrap()) {
            frame.spill_mut().fill(usize::MAX);
            addrs.insert(frame.addr());
            guard.recycle(frame);
        }
        function.retire();
        drop((function, guard));
        assert_eq!(rig.reclaim(), 0);
    }
    assert_eq!(addrs.len(), 3);
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn a_frame_that_is_used_again_is_fresh_and_of_the_function_asked_for(
        steps in prop::collection::vec((0..12usize, any::<bool>(), 0..3usize), 1..200),
    ) {
        let rig = Rig::new();
        // Some share a size class, and some of those a bin.
        let functions: Vec<_> = (1..=12).map(|at| generator_function(&rig, at * 32)).collect();
        let (guard, mut frames) = (rig.enter(), Vec::new());
        for (owner, (pick, suspends, endings)) in (1..).map(key).zip(steps) {
            let function = &functions[pick];
            let mut frame = guard.generator(function, Some(owner)).unwrap();
            assert_eq!(frame.function().addr(), function.addr());
            assert_eq!((frame.owner(), frame.state()), (Some(owner), GeneratorState::Fresh));
            assert_eq!(frame.resume(), Some(plus(function.code().start(), 4)));
            frame.spill_mut().fill(1);
            if suspends {
                rig.spy().retain(key(1));
                frame.suspend(0).unwrap();
            }
            frames.push(frame);
            frames.drain(..endings.min(frames.len())).for_each(|frame| guard.recycle(frame));
        }
        functions.into_iter().for_each(|function| function.retire());
        drop((frames, guard));
        assert_eq!((rig.reclaim(), rig.spy().count(1)), (0, 0));
    }
}

#[test]
fn a_frame_of_another_runtime_is_neither_made_nor_kept() {
    let (rig, other) = (Rig::new(), Rig::new());
    let (function, guard) = (generator_function(&other, 64), rig.enter());
    guard.recycle(other.enter().generator(&function, None).unwrap());
    assert_eq!(guard.generator(&function, None).unwrap_err(), RuntimeError::Foreign("function"));
}

#[test]
fn slots_outside_the_spill_area_and_plain_functions_are_refused() {
    let rig = Rig::new();
    let function = rig.publish("f", |builder| {
        assert_eq!(builder.yield_point(0, &[], None), Err(RuntimeError::NotAGenerator));
        assert!(matches!(builder.generator(u32::MAX, 0), Err(RuntimeError::TooLarge(_))));
        Ok(())
    });
    assert_eq!(rig.enter().generator(&function, None).unwrap_err(), RuntimeError::NotAGenerator);
    rig.publish("g", |builder| {
        assert_eq!(builder.generator(9, 0), Ok(16));
        assert_eq!(builder.yield_point(0, &[0, 16], None), Err(RuntimeError::BadSlot(16)));
        assert_eq!(builder.yield_point(0, &[], Some(1)), Err(RuntimeError::BadSlot(1)));
        Ok(())
    });
}
