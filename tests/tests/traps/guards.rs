//! A trap releases the guards of the frames that it skips, and no others.

use std::array;

use jitport::runtime::Runtime;
use jitport::traps::{Limits, catch_with};
use jitport_tests::harness::Outcome;
use jitport_tests::{cases, emulator};

use crate::machine::*;

cases![only_the_skipped_guards_are_released, the_error_is_made_while_they_are_still_held];

/// Whether a guard keeps what is retired now from being freed.
fn is_entered(runtime: &Runtime) -> bool {
    let code = runtime.heap().publish(ILLEGAL.bytes()).unwrap();
    runtime.builder("probe").unwrap().publish(code).unwrap().retire();
    runtime.reclaim().bytes > 0
}

/// Up to three guards outside the call, and three inside, are spread over three runtimes.
fn only_the_skipped_guards_are_released() -> Outcome {
    let runtimes: [_; 3] = array::from_fn(|_| Runtime::new(()).unwrap());
    let (illegal, mut random) = (ILLEGAL.publish(), fastrand::Rng::with_seed(17));
    for _ in 0..emulator::rounds(200).max(20) {
        let [outside, inside]: [[Option<usize>; 3]; 2] =
            array::from_fn(|_| array::from_fn(|_| random.bool().then(|| random.usize(..3))));
        let enter = |picks: [Option<usize>; 3]| {
            picks.map(|pick| pick.map(|index| runtimes[index].enter().unwrap()))
        };
        let kept = enter(outside);
        let body = || {
            let _skipped = enter(inside);
            illegal.call(0, 0)
        };
        catch(body).unwrap_err();
        let expected = array::from_fn(|index| outside.contains(&Some(index)));
        assert_eq!(runtimes.each_ref().map(is_entered), expected, "{outside:?} {inside:?}");
        drop(kept);
        assert_eq!(runtimes.each_ref().map(is_entered), [false; 3], "{outside:?} {inside:?}");
    }
    Ok(())
}

fn the_error_is_made_while_they_are_still_held() -> Outcome {
    let (runtime, illegal) = (Runtime::new(()).unwrap(), ILLEGAL.publish());
    let body = || {
        let _skipped = runtime.enter().unwrap();
        illegal.call(0, 0)
    };
    // SAFETY: only a guard is skipped.
    let was_entered = unsafe { catch_with(&*HEAP, Limits::new(), body, |_| is_entered(&runtime)) };
    assert_eq!((was_entered, is_entered(&runtime)), (Err(true), false));
    Ok(())
}
