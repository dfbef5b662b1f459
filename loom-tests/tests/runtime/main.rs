//! The runtime as it ships, on loom's atomics. Each model names what it fails without.

#![cfg(loom)]
#![allow(unsafe_code, reason = "loom's cells stand for the language's objects")]

#[path = "../heap/platform.rs"]
mod platform;

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use jitport_core::internal::fake::Fake;
use jitport_core::memory::heap::{Heap, HeapOptions};
use jitport_core::platform::{Addr, PlatformError, RuntimePlatform};
use jitport_core::runtime::{
    Builder, CacheKind, EntryCell, Hold, Key, Language, Listing, Member, Observer, Runtime,
    RuntimeError,
};
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicBool;
use loom::sync::atomic::Ordering::Relaxed;
use loom::thread;

use platform::{Modelled, TOKEN};

std::thread_local! {
    /// loom runs all the threads of a model on one of the host's.
    static GENERATION: Cell<u32> = const { Cell::new(0) };
}

/// The token of the thread that forks.
const SURVIVOR: usize = 1;

// SAFETY: a model pretends to fork only while it has one thread.
unsafe impl RuntimePlatform for Modelled {
    type ThreadId = ();

    fn current_thread(&self) {}

    fn generation(&self) -> u32 {
        GENERATION.get()
    }

    fn token_was_left_behind(&self, token: usize, _: u32) -> bool {
        token != SURVIVOR
    }
}

const FALLBACK: Addr = Addr::new(1);
const OBJECT: Key = Key::new(1).unwrap();

/// A language of one object. loom fails any use of it that is not ordered before its release.
#[derive(Clone)]
struct OneObject(Arc<(UnsafeCell<bool>, AtomicUsize)>);

// SAFETY: loom checks each access to the cell.
unsafe impl Send for OneObject {}
// SAFETY: the same.
unsafe impl Sync for OneObject {}

impl OneObject {
    fn is_alive(&self) -> bool {
        // SAFETY: loom checks it.
        self.0.0.with(|is_alive| unsafe { *is_alive })
    }
}

impl Language<Modelled> for OneObject {
    fn retain(&self, _: Key) {
        self.0.1.fetch_add(1, Relaxed);
    }

    fn release(&self, _: Key) {
        if self.0.1.fetch_sub(1, Relaxed) == 1 {
            // SAFETY: loom checks it.
            self.0.0.with_mut(|is_alive| unsafe { *is_alive = false });
        }
    }
}

struct Scene {
    object: OneObject,
    cell: EntryCell<Modelled>,
    runtime: Runtime<Modelled>,
    is_swapped: bool,
}

type Describe<'a> = &'a dyn Fn(&mut Builder<'_, Modelled>) -> Result<(), RuntimeError>;

impl Scene {
    fn publish(&self, describe: Describe<'_>) -> Result<Hold<Modelled>, RuntimeError> {
        let mut builder = self.runtime.builder("")?;
        builder.install_in(&self.cell).and_then(|()| describe(&mut builder))?;
        builder.publish(self.runtime.heap().publish(&[7])?)
    }

    /// Publishes a function whose freeing releases the object.
    fn publish_with_object(&self) -> Hold<Modelled> {
        self.publish(&|builder| builder.reference(OBJECT)).unwrap()
    }

    /// Runs `one` and `other` at once, and gives what `one` returns.
    fn race<T>(&self, one: impl FnOnce() -> T, other: impl FnOnce()) -> T {
        let mut outcome = None;
        let one = || outcome = Some(one());
        match self.is_swapped {
            false => beside(one, other),
            true => beside(other, one),
        }
        outcome.unwrap()
    }

    fn assert_all_is_reclaimed(&self) {
        assert_eq!((self.runtime.reclaim().functions, self.object.is_alive()), (0, false));
    }
}

fn small_heap() -> Heap<Modelled> {
    Heap::on(&Modelled::new(Fake::with_page_size(256)), HeapOptions::new().size(2048)).unwrap()
}

/// Each side of a race has a turn at going first, since loom overlooks a reader's race with a
/// writer that loads before it stores.
fn model(scenario: fn(&Scene)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(3));
    builder.max_branches = 10_000;
    for is_swapped in [false, true] {
        let play = move || {
            let object = OneObject(Arc::new((UnsafeCell::new(true), AtomicUsize::new(0))));
            let runtime = Runtime::new(small_heap(), object.clone()).unwrap();
            let cell = runtime.entry_cell(FALLBACK).unwrap();
            scenario(&Scene { object, cell, runtime, is_swapped });
        };
        builder.check(move || beside(|| (), play));
    }
}

/// Runs `here` on this thread, and `there` on one with a larger stack than loom's own.
fn beside(here: impl FnOnce(), there: impl FnOnce()) {
    let there: Box<dyn FnOnce() + '_> = Box::new(there);
    // SAFETY: loom's threads all run on one of the host's, and this one is joined or never resumed.
    let there: Box<dyn FnOnce() + Send> = unsafe { std::mem::transmute(there) };
    let other = thread::Builder::new().stack_size(1 << 16).spawn(there).unwrap();
    here();
    other.join().unwrap();
}

/// Without the check of versions under the lock, or the acquiring load or releasing store of one.
#[test]
fn no_valid_function_is_left_with_a_fact_that_was_invalidated() {
    model(|scene| {
        let (assumption, is_new) = (scene.runtime.assumption().unwrap(), AtomicBool::new(false));
        // Before the race, since it takes the lock, which would order the two sides.
        let mut builder = scene.runtime.builder("").unwrap();
        let compile = || {
            builder.install_in(&scene.cell).and_then(|()| builder.assume(&assumption))?;
            builder.frame(is_new.load(Relaxed).into(), 0);
            builder.publish(scene.runtime.heap().publish(&[7])?)
        };
        let published = scene.race(compile, || {
            is_new.store(true, Relaxed);
            assumption.invalidate();
        });
        match published {
            Ok(function) if function.is_valid() => assert_eq!(function.frame_size(), 1),
            Ok(_) | Err(RuntimeError::AssumptionBroken) => assert!(scene.cell.function().is_none()),
            Err(error) => panic!("{error}"),
        }
    });
}

/// Without either fence of the epochs, or the releasing store of a thread that unpins.
#[test]
fn a_thread_that_loads_an_entry_can_run_it() {
    model(|scene| {
        let (function, thread) =
            (scene.publish_with_object(), scene.runtime.register_thread().unwrap());
        let retire = || {
            function.retire();
            drop(function);
            scene.runtime.reclaim();
        };
        scene.race(retire, || {
            for _ in 0..2 {
                let guard = scene.runtime.enter_as(&thread).unwrap();
                assert!(scene.cell.load(&guard) == FALLBACK || scene.object.is_alive());
            }
        });
        scene.assert_all_is_reclaimed();
    });
}

/// Without the second advance of the phase, either fence of the readers, or the releasing store
/// that frees a slot.
#[test]
fn a_look_up_can_read_what_it_finds() {
    model(|scene| {
        let entry = scene.publish_with_object().code().start();
        scene.cell.function().unwrap().retire();
        let reclaim = || scene.runtime.reclaim();
        scene.race(reclaim, || {
            assert!(scene.runtime.lookup().at(entry).is_none_or(|_| scene.object.is_alive()));
        });
        scene.assert_all_is_reclaimed();
    });
}

/// Without the releasing count of a look-up that found no slot. The models have one slot, which a
/// thread that the fork left behind has taken.
#[test]
fn a_look_up_that_is_counted_can_read_what_it_finds() {
    model(|scene| {
        let entry = scene.publish_with_object().code().start();
        scene.cell.function().unwrap().retire();
        TOKEN.with(|token| token.set(SURVIVOR + 1));
        std::mem::forget(scene.runtime.lookup());
        TOKEN.with(|token| token.set(SURVIVOR));
        GENERATION.set(GENERATION.get() + 1);
        let reclaim = || scene.runtime.reclaim();
        scene.race(reclaim, || {
            assert!(scene.runtime.lookup().at(entry).is_none_or(|_| scene.object.is_alive()));
        });
        scene.assert_all_is_reclaimed();
    });
}

/// Without the releasing store that clears a slot's token, or the acquiring load of it.
#[test]
fn a_look_up_from_before_a_fork_can_read_what_it_found() {
    model(|scene| {
        let entry = scene.publish_with_object().code().start();
        let lookup = scene.runtime.lookup();
        lookup.at(entry).unwrap().function().retire();
        GENERATION.set(GENERATION.get() + 1);
        let reclaim = || scene.runtime.reclaim();
        scene.race(reclaim, || {
            assert!(scene.object.is_alive());
            drop(lookup);
        });
        scene.assert_all_is_reclaimed();
    });
}

/// Without the acquiring and releasing count of a language's users.
#[test]
fn a_language_is_dropped_after_its_last_hook_has_run() {
    struct Dropped(OneObject);
    impl Language<Modelled> for Dropped {
        fn release(&self, _: Key) {
            assert!(self.0.is_alive());
        }
    }
    impl Drop for Dropped {
        fn drop(&mut self) {
            self.0.release(OBJECT);
        }
    }
    model(|scene| {
        scene.object.retain(OBJECT);
        let runtime = Runtime::new(small_heap(), Dropped(scene.object.clone())).unwrap();
        let builder = runtime.builder("").unwrap();
        let function = builder.publish(runtime.heap().publish(&[7]).unwrap()).unwrap();
        runtime.reference(OBJECT).unwrap();
        scene.race(|| drop(runtime), || drop(function));
        assert!(!scene.object.is_alive());
    });
}

/// Without the acquiring and releasing count of a handle's owners. The observer is dropped with the
/// last handle into its runtime.
#[test]
fn what_handles_share_is_dropped_after_the_last_use_of_it() {
    struct Dropped(OneObject);
    impl Observer for Dropped {
        type Registration = ();

        unsafe fn register(&self, _: &Listing<'_>) -> Result<(), PlatformError> {
            Ok(())
        }
    }
    impl Drop for Dropped {
        fn drop(&mut self) {
            self.0.release(OBJECT);
        }
    }
    model(|scene| {
        scene.object.retain(OBJECT);
        let runtime = Runtime::observed(small_heap(), (), Dropped(scene.object.clone())).unwrap();
        let (one, other) = runtime.assumption().map(|one| (one.clone(), one)).unwrap();
        drop(runtime);
        let use_and_drop = || {
            assert!(scene.object.is_alive());
            drop(other);
        };
        scene.race(|| drop(one), use_and_drop);
        assert!(!scene.object.is_alive());
    });
}

/// Without the dead count, or the new epoch that a last hold gives its group.
#[test]
fn a_hold_from_a_look_up_is_as_good_as_any() {
    model(|scene| {
        let entry = scene.publish_with_object().code().start();
        scene.cell.function().unwrap().retire();
        let thread = scene.runtime.register_thread().unwrap();
        let reclaim = || scene.runtime.reclaim();
        scene.race(reclaim, || {
            let hold = scene.runtime.lookup().at(entry).and_then(|at| at.function().hold());
            let _guard = scene.runtime.enter_as(&thread);
            assert!(hold.map(drop).is_none() || scene.object.is_alive());
        });
        scene.assert_all_is_reclaimed();
    });
}

/// Without the count of visitors, or the new epoch of a group whose old one expired during a visit.
#[test]
fn a_visitor_can_read_what_it_visits() {
    model(|scene| {
        scene.publish_with_object().retire();
        let reclaim = || scene.runtime.reclaim();
        scene.race(reclaim, || {
            scene.runtime.visit_functions(|_| assert!(scene.object.is_alive()));
        });
        scene.assert_all_is_reclaimed();
    });
}

const KIND: CacheKind = CacheKind::new(0, 1).of_objects();

fn with_cache(scene: &Scene) -> Hold<Modelled> {
    scene.publish(&|one| one.cache_pool(KIND, 1).and_then(|()| one.cache(KIND)).map(drop)).unwrap()
}

/// Without the wait of an invalidated entry for its readers.
#[test]
fn a_reader_gets_its_own_keys_payload_while_the_way_is_reused() {
    model(|scene| {
        let (function, [old, new]) =
            (with_cache(scene), [8, 9].map(|word| Key::new(word).unwrap()));
        let thread = scene.runtime.register_thread().unwrap();
        let cache = function.caches().next().unwrap();
        cache.fill(old, || Some(OBJECT.get()));
        let reuse = || {
            scene.runtime.invalidate_key(old);
            scene.runtime.reclaim();
            cache.fill(new, || Some(0));
        };
        scene.race(reuse, || {
            let guard = scene.runtime.enter_as(&thread).unwrap();
            assert!(
                cache
                    .get(&guard, old)
                    .is_none_or(|got| got == OBJECT.get() && scene.object.is_alive())
            );
            assert!(cache.get(&guard, new).is_none_or(|got| got == 0));
        });
        scene.assert_all_is_reclaimed();
    });
}

/// Without the versions of keys, or the acquiring load or releasing update of one.
#[test]
fn no_cache_is_left_with_a_payload_that_was_invalidated() {
    model(|scene| {
        let (function, is_new) = (with_cache(scene), AtomicBool::new(false));
        let cache = function.caches().next().unwrap();
        let fill = || cache.fill(OBJECT, || Some(is_new.load(Relaxed).into()));
        scene.race(fill, || {
            is_new.store(true, Relaxed);
            scene.runtime.invalidate_key(OBJECT);
        });
        let guard = scene.runtime.enter_as(&scene.runtime.register_thread().unwrap()).unwrap();
        assert_ne!(cache.get(&guard, OBJECT), Some(0));
    });
}

/// Without the new cell's watches coming before its look-up, or the check that nothing was heard
/// meanwhile.
#[test]
fn a_new_global_cell_ends_with_the_value_that_was_assigned_meanwhile() {
    model(|scene| {
        let (globals, is_new) = (scene.runtime.globals(), AtomicBool::new(false));
        let value = |is_new: bool| Key::new(8 + usize::from(is_new));
        let make = || globals.cell(OBJECT, OBJECT, None, |_| value(is_new.load(Relaxed))).unwrap();
        let cell = scene.race(make, || {
            is_new.store(true, Relaxed);
            globals.assign(OBJECT, OBJECT, value(true));
        });
        assert_eq!(cell.get(), value(true));
    });
}

/// Whoever finds a word written must see what came before. The models that use this fail without
/// that word's releasing store or acquiring load.
fn hand_over(scene: &Scene, write: impl FnOnce(), is_written: impl FnOnce() -> bool) {
    let is_ready = AtomicBool::new(false);
    let write = || (is_ready.store(true, Relaxed), write());
    scene.race(write, || assert!(!is_written() || is_ready.load(Relaxed)));
}

#[test]
fn an_entry_cell_hands_over_what_came_before() {
    model(|scene| {
        let guard = scene.runtime.enter_as(&scene.runtime.register_thread().unwrap()).unwrap();
        hand_over(scene, || drop(with_cache(scene)), || scene.cell.load(&guard) != FALLBACK);
    });
}

#[test]
fn a_global_cell_hands_over_what_came_before() {
    model(|scene| {
        let globals = scene.runtime.globals();
        let cell = globals.cell(OBJECT, OBJECT, None, |_| None).unwrap();
        hand_over(scene, || globals.assign(OBJECT, OBJECT, Some(OBJECT)), || cell.get().is_some());
    });
}

#[test]
fn a_cache_hands_over_what_came_before() {
    model(|scene| {
        let guard = scene.runtime.enter_as(&scene.runtime.register_thread().unwrap()).unwrap();
        let function = with_cache(scene);
        let cache = function.caches().next().unwrap();
        let fill = || _ = cache.fill(OBJECT, || Some(0));
        hand_over(scene, fill, || cache.get(&guard, OBJECT).is_some());
    });
}

#[test]
fn the_index_hands_over_what_came_before() {
    model(|scene| {
        // This makes the leaf, whose own ordering would otherwise do.
        with_cache(scene);
        let code = scene.runtime.heap().publish(&[7]).unwrap();
        let (entry, builder) = (code.addr(), scene.runtime.builder("").unwrap());
        let publish = || drop(builder.publish(code).unwrap());
        hand_over(scene, publish, || scene.runtime.lookup().at(entry).is_some());
    });
}

/// Publishes a batch of two functions, and gives their entries.
fn publish_pair(runtime: &Runtime<Modelled>) -> [Addr; 2] {
    let code = runtime.heap().publish(&[7, 7]).unwrap();
    let entries = [0, 1].map(|offset| Addr::new(code.addr().get() + offset));
    runtime.publish_batch(code, &[Member::new("a", 0, 1), Member::new("b", 1, 1)]).unwrap();
    entries
}

fn release(runtime: &Runtime<Modelled>, entry: Addr) {
    // SAFETY: the models release each function once.
    unsafe { runtime.release(entry) }.unwrap();
}

/// Without the acquiring and releasing count of a batch's functions.
#[test]
fn a_batch_goes_after_the_last_use_of_each_function() {
    model(|scene| {
        let (runtime, [first, second]) = (&scene.runtime, publish_pair(&scene.runtime));
        let is_used = AtomicBool::new(false);
        let release_and_look = || {
            release(runtime, first);
            assert!(runtime.backlog().functions == 0 || is_used.load(Relaxed));
        };
        scene.race(release_and_look, || {
            is_used.store(true, Relaxed);
            release(runtime, second);
        });
        assert_eq!((runtime.backlog().functions, runtime.reclaim().functions), (2, 0));
    });
}

/// Without the check under the lock that a batch has no record yet, or the releasing store or
/// acquiring load of that record.
#[test]
fn a_first_hold_and_the_last_release_agree_on_a_batchs_record() {
    model(|scene| {
        let (runtime, [first, second]) = (&scene.runtime, publish_pair(&scene.runtime));
        let blocks = || runtime.heap().stats().blocks;
        let with_batch = blocks();
        release(runtime, first);
        let hold = || runtime.lookup().at(first).and_then(|at| at.function().hold());
        let hold = scene.race(hold, || {
            release(runtime, second);
            runtime.collect();
        });
        runtime.collect();
        assert_eq!(blocks() == with_batch, hold.is_some());
        drop(hold);
        assert_eq!((runtime.reclaim().functions, blocks()), (0, with_batch - 1));
    });
}
