//! The runtime as it ships, on loom's atomics. Each model names what it fails without.

#![cfg(loom)]
#![allow(unsafe_code, reason = "loom's cells stand for the language's objects")]

#[path = "../heap/platform.rs"]
mod platform;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use jitport_core::memory::heap::{Heap, HeapOptions};
use jitport_core::platform::fake::Fake;
use jitport_core::platform::{Addr, RuntimePlatform};
use jitport_core::runtime::{
    Builder, CacheKind, EntryCell, Hold, Key, Language, Runtime, RuntimeError,
};
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicBool;
use loom::sync::atomic::Ordering::Relaxed;
use loom::thread;

use platform::Modelled;

// SAFETY: the models do not fork.
unsafe impl RuntimePlatform for Modelled {
    type ThreadId = ();

    fn current_thread(&self) {}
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

    /// Runs `here` on this thread and `there` on another.
    fn race<T>(
        self: &Arc<Self>,
        here: impl FnOnce() -> T,
        there: impl FnOnce(&Self) + 'static,
    ) -> T {
        let scene = Arc::clone(self);
        let other = spawn(move || there(&scene));
        (here(), other.join().unwrap()).0
    }

    fn assert_all_is_reclaimed(&self) {
        assert_eq!((self.runtime.reclaim().functions, self.object.is_alive()), (0, false));
    }
}

fn model(story: fn(&Arc<Scene>)) {
    let play = move || {
        let platform = Modelled::new(Fake::with_page_size(256));
        let heap = Heap::on(&platform, HeapOptions::new().size(2048)).unwrap();
        let object = OneObject(Arc::new((UnsafeCell::new(true), AtomicUsize::new(0))));
        let runtime = Runtime::new(heap, object.clone()).unwrap();
        story(&Arc::new(Scene { object, cell: runtime.entry_cell(FALLBACK).unwrap(), runtime }));
    };
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(3));
    builder.max_branches = 10_000;
    builder.check(move || spawn(play).join().unwrap());
}

/// loom's own stacks are too small.
fn spawn(body: impl FnOnce() + 'static) -> thread::JoinHandle<()> {
    struct Sent<F>(F);
    // SAFETY: loom's threads all run on one of the host's.
    unsafe impl<F> Send for Sent<F> {}
    let body = Sent(body);
    thread::Builder::new().stack_size(1 << 16).spawn(move || { body }.0()).unwrap()
}

/// Without the check of versions under the lock.
#[test]
fn no_valid_function_is_left_with_a_fact_that_was_invalidated() {
    model(|scene| {
        let (assumption, is_new) =
            (scene.runtime.assumption().unwrap(), Arc::new(AtomicBool::new(false)));
        let (changed, breaks) = (Arc::clone(&is_new), assumption.clone());
        let compile = || {
            scene.publish(&|builder| {
                builder.assume(&assumption)?;
                builder.frame(is_new.load(Relaxed).into(), 0);
                Ok(())
            })
        };
        let published = scene.race(compile, move |_| {
            changed.store(true, Relaxed);
            breaks.invalidate();
        });
        match published {
            Ok(function) if function.is_valid() => assert_eq!(function.frame_size(), 1),
            Ok(_) | Err(RuntimeError::AssumptionBroken) => assert!(scene.cell.function().is_none()),
            Err(error) => panic!("{error}"),
        }
    });
}

/// Without either fence of the epochs, or the releasing store of a thread that leaves.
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
        scene.race(retire, move |scene| {
            for _ in 0..2 {
                let guard = scene.runtime.enter_as(&thread).unwrap();
                assert!(scene.cell.load(&guard) == FALLBACK || scene.object.is_alive());
            }
        });
        scene.assert_all_is_reclaimed();
    });
}

/// Without the second advance of the phase, or the releasing count of a look-up that ends.
#[test]
fn a_look_up_can_read_what_it_finds() {
    model(|scene| {
        let entry = scene.publish_with_object().code().start();
        scene.cell.function().unwrap().retire();
        let reclaim = || scene.runtime.reclaim();
        scene.race(reclaim, move |scene| {
            assert!(scene.runtime.lookup().at(entry).is_none_or(|_| scene.object.is_alive()));
        });
        scene.assert_all_is_reclaimed();
    });
}

/// Without the doomed count, or the new stamp of a last hold.
#[test]
fn a_hold_from_a_look_up_is_as_good_as_any() {
    model(|scene| {
        let entry = scene.publish_with_object().code().start();
        scene.cell.function().unwrap().retire();
        let thread = scene.runtime.register_thread().unwrap();
        let reclaim = || scene.runtime.reclaim();
        scene.race(reclaim, move |scene| {
            let hold = scene.runtime.lookup().at(entry).and_then(|at| at.function().hold());
            let _guard = scene.runtime.enter_as(&thread);
            assert!(hold.map(drop).is_none() || scene.object.is_alive());
        });
        scene.assert_all_is_reclaimed();
    });
}

/// Without the count of visitors, or the new stamp of a group whose turn came during a visit.
#[test]
fn a_visitor_can_read_what_it_visits() {
    model(|scene| {
        scene.publish_with_object().retire();
        let reclaim = || scene.runtime.reclaim();
        scene.race(reclaim, |scene| {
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
        let (read, thread) = (function.clone(), scene.runtime.register_thread().unwrap());
        let cache = function.caches().next().unwrap();
        cache.fill(old, || Some(OBJECT.get()));
        let reuse = || {
            scene.runtime.invalidate_key(old);
            scene.runtime.reclaim();
            cache.fill(new, || Some(0));
        };
        scene.race(reuse, move |scene| {
            let (guard, cache) =
                (scene.runtime.enter_as(&thread).unwrap(), read.caches().next().unwrap());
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

/// Without the versions of keys.
#[test]
fn no_cache_is_left_with_a_payload_that_was_invalidated() {
    model(|scene| {
        let (function, is_new) = (with_cache(scene), Arc::new(AtomicBool::new(false)));
        let (cache, changed) = (function.caches().next().unwrap(), Arc::clone(&is_new));
        let fill = || cache.fill(OBJECT, || Some(is_new.load(Relaxed).into()));
        scene.race(fill, move |scene| {
            changed.store(true, Relaxed);
            scene.runtime.invalidate_key(OBJECT);
        });
        let guard = scene.runtime.enter_as(&scene.runtime.register_thread().unwrap()).unwrap();
        assert_ne!(cache.get(&guard, OBJECT), Some(0));
    });
}
