//! The runtime and profiles across a real `fork`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;

use jitport::runtime::{CacheKind, Hold, Keep, Key, Profiles, Runtime};
use jitport::{Addr, Os};
use jitport_tests::harness::{Outcome, Trial};

pub(crate) fn tests() -> Vec<Trial> {
    jitport_tests::tests![
        a_child_can_use_and_drop_every_handle_without_touching_its_parents,
        a_child_waits_for_its_own_look_up_and_not_for_another_threads,
        a_child_can_make_profiles_whatever_another_thread_was_doing,
    ]
}

/// Whether `check` returns without a panic in a child of this process.
fn passes_in_a_child(check: impl FnOnce()) -> bool {
    // SAFETY: the child only runs `check`, under an alarm that ends it if it finds a lock held.
    unsafe {
        let (child, mut status) = (libc::fork(), 0);
        if child == 0 {
            libc::alarm(60);
            libc::_exit(catch_unwind(AssertUnwindSafe(check)).is_err().into());
        }
        libc::waitpid(child, &mut status, 0) == child && status == 0
    }
}

fn key(word: usize) -> Key {
    Key::new(word).unwrap()
}

fn publish(runtime: &Runtime, name: &str) -> Hold {
    runtime.builder(name).unwrap().publish(runtime.heap().publish(&[7]).unwrap()).unwrap()
}

fn a_child_can_use_and_drop_every_handle_without_touching_its_parents() -> Outcome {
    const KIND: CacheKind = CacheKind::new(0, 1);
    let (runtime, fallback) = (Runtime::new(()).unwrap(), Addr::new(0xfa11));
    let (cell, assumption) = (runtime.entry_cell(fallback).unwrap(), runtime.assumption().unwrap());
    let global = runtime.globals().cell(key(1), key(2), None, |_| Some(key(3))).unwrap();
    let mut builder = runtime.builder("f").unwrap();
    builder.install_in(&cell).and_then(|()| builder.assume(&assumption)).unwrap();
    builder.cache_pool(KIND, 1).and_then(|()| builder.cache(KIND)).unwrap();
    builder.generator(16, 0).unwrap();
    let function = builder.publish(runtime.heap().publish(&[7; 8]).unwrap()).unwrap();
    function.caches().for_each(|cache| _ = cache.fill(key(4), || Some(5)));
    let mut frame = runtime.enter().unwrap().generator(&function, None).unwrap();
    frame.spill_mut().fill(6);
    let unfinished = (runtime.builder("g").unwrap(), runtime.heap().publish(&[8; 8]).unwrap());
    let mut handles = Some((function, frame, unfinished));

    assert!(passes_in_a_child(|| {
        let (function, mut frame, (mut builder, code)) = handles.take().unwrap();
        frame.spill_mut().fill(0);
        runtime.invalidate_key(key(4));
        runtime.globals().assign(key(1), key(2), None);
        assumption.invalidate();
        assert!(!function.is_valid() && global.get().is_none());
        assert_eq!(cell.load(&runtime.enter().unwrap()), fallback);
        builder.install_in(&cell).unwrap();
        builder.publish(code).unwrap().retire();
        drop((function, frame));
        assert_eq!(runtime.reclaim().bytes, 0);
        publish(&runtime, "over the freed code");
    }));

    let ((function, frame, (builder, code)), guard) = (handles.unwrap(), runtime.enter().unwrap());
    assert!(function.is_valid() && frame.spill().iter().all(|&word| word == 6));
    assert_eq!((cell.load(&guard), global.get()), (function.code().start(), Some(key(3))));
    assert_eq!(function.caches().next().unwrap().get(&guard, key(4)), Some(5));
    for (function, byte) in [(function, 7), (builder.publish(code).unwrap(), 8)] {
        // SAFETY: the function has a hold, and eight bytes of readable code.
        assert_eq!(unsafe { function.code().start().as_ptr::<[u8; 8]>().read() }, [byte; 8]);
    }
    Ok(())
}

fn a_child_waits_for_its_own_look_up_and_not_for_another_threads() -> Outcome {
    let runtime = &Runtime::new(()).unwrap();
    let entry = publish(runtime, "found").code().start();
    thread::scope(|scope| {
        let (started, has_started) = mpsc::channel();
        let (_end, must_end) = mpsc::channel::<()>();
        scope.spawn(move || {
            let lookup = runtime.lookup();
            started.send(lookup.at(entry).is_some()).unwrap();
            let _ = must_end.recv();
        });
        assert!(has_started.recv().unwrap());

        let lookup = runtime.lookup();
        let check = || {
            let found = lookup.at(entry).unwrap().function();
            found.retire();
            assert_eq!((runtime.reclaim().functions, runtime.reclaim().functions), (1, 1));
            publish(runtime, "another");
            assert_eq!(found.name(), "found");
            drop(lookup);
            assert_eq!(runtime.reclaim().functions, 0);
        };
        // In a grandchild, so that the look-ups are inherited twice.
        assert!(passes_in_a_child(|| assert!(passes_in_a_child(check))));
    });
    Ok(())
}

fn a_child_can_make_profiles_whatever_another_thread_was_doing() -> Outcome {
    let profiles = Profiles::new(&Os, Keep::First);
    let come_and_go = |function| {
        let function = key(function);
        let profile = profiles.at(function, 0, 1).unwrap();
        profile.record(&[function]);
        let hits = profile.read().hits();
        profiles.forget(function);
        hits
    };

    let is_done = AtomicBool::new(false);
    let all_succeeded = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                come_and_go(1);
            }
        });
        let all_succeeded = (0..20).all(|_| passes_in_a_child(|| assert_eq!(come_and_go(2), 1)));
        is_done.store(true, Ordering::Relaxed);
        all_succeeded
    });
    assert!(all_succeeded);
    Ok(())
}
