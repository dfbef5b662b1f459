//! Hooks that panic.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;

use super::*;
use crate::sync::AtomicBool;

/// Runs `action`, in which the first hook that the spy notes panics.
fn with_one_panic(spy: &Spy, action: impl FnOnce()) {
    let has_panicked = AtomicBool::new(false);
    spy.set_hook(Some(Arc::new(move || assert!(has_panicked.swap(true, Relaxed)))));
    assert!(catch_unwind(AssertUnwindSafe(action)).is_err());
}

#[test]
fn an_object_that_could_not_be_retained_is_not_released() {
    struct Refusing(Spy);
    impl Language<Fake> for Refusing {
        fn retain(&self, _: Key) {
            panic!("refused");
        }

        fn release(&self, object: Key) {
            self.0.note(format!("release {}", object.get()));
        }
    }
    let leak_check = LeakCheck::new();
    let runtime =
        Runtime::new(leak_check.heap(HeapOptions::new()), Refusing(leak_check.spy.clone()))
            .unwrap();
    let refer = || runtime.builder("f").unwrap().reference(key(1));
    assert!(catch_unwind(AssertUnwindSafe(refer)).is_err());
    assert!(leak_check.spy.take_events().is_empty());
}

#[test]
fn every_dependent_is_invalidated_and_reclaimed_though_the_first_hook_panics() {
    let rig = Rig::new();
    let assumption = rig.runtime.assumption().unwrap();
    let functions = [(); 3].map(|()| rig.publish("f", |builder| builder.assume(&assumption)));
    with_one_panic(rig.spy(), || assumption.invalidate());
    assert!(functions.into_iter().all(|function| !function.is_valid()));
    assert_eq!(rig.reclaim(), 0);
}

#[test]
fn the_next_reclaim_goes_on_from_a_release_that_panicked() {
    const KIND: CacheKind = CacheKind::new(0, 1).of_objects();
    let rig = Rig::new();
    let functions = [(); 3].map(|()| {
        rig.publish("f", |builder| {
            builder.cache_pool(KIND, 1).and_then(|()| builder.cache(KIND))?;
            builder.reference(key(1))
        })
    });
    for function in functions {
        function.caches().for_each(|cache| _ = cache.fill(key(2), || Some(3)));
        function.retire();
    }
    rig.runtime.retire_block(rig.runtime.heap().publish(&[7]).unwrap()).unwrap();

    with_one_panic(rig.spy(), || _ = rig.reclaim());
    assert_eq!((rig.reclaim(), rig.runtime.heap().stats().blocks), (0, 0));
    assert_eq!((rig.spy().count(1), rig.spy().count(3)), (0, 0));
}

#[test]
fn a_function_still_goes_with_its_last_hold_after_dropping_the_runtime_panicked() {
    let rig = Rig::new();
    rig.publish("unheld", |builder| builder.reference(key(1)));
    let held = rig.publish("held", |builder| builder.reference(key(2)));
    let Rig { runtime, thread, leak_check } = rig;
    with_one_panic(&leak_check.spy, || drop(runtime));
    drop((held, thread));
    assert_eq!(leak_check.spy.take_events(), ["release 1", "release 2"]);
}

#[test]
fn a_visitor_that_panics_keeps_nothing() {
    let rig = Rig::new();
    rig.publish("f", |_| Ok(())).retire();
    let visit = || rig.runtime.visit_functions(|_| panic!("refused"));
    assert!(catch_unwind(AssertUnwindSafe(visit)).is_err());
    assert_eq!(rig.reclaim(), 0);
}
