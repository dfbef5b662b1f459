//! What the child of a fork waits for.

use std::sync::mpsc;
use std::thread;

use super::*;

#[test]
fn a_child_waits_for_no_guard_or_look_up_of_a_thread_that_it_lacks() {
    for forks in 1..4 {
        let rig = Rig::new();
        let (runtime, function) = (&rig.runtime, rig.publish("f", |_| Ok(())));
        let entry = function.code().start();
        thread::scope(|scope| {
            let (started, has_started) = mpsc::channel();
            let (end, must_end) = mpsc::channel::<()>();
            scope.spawn(move || {
                let _guard = runtime.enter_as(&runtime.register_thread().unwrap());
                let lookup = runtime.lookup();
                started.send(lookup.at(entry).is_some()).unwrap();
                let _ = must_end.recv();
            });
            assert!(has_started.recv().unwrap());
            let own = rig.enter();
            function.retire();
            drop(function);

            (0..forks).for_each(|_| rig.fake().fork_into_child());
            assert_eq!(runtime.reclaim().held_up_by, Some(thread::current().id()));
            drop(own);
            assert_eq!(rig.reclaim(), 0, "after {forks} forks");
            drop(end);
        });
    }
}

#[test]
fn a_look_up_of_the_thread_that_forks_keeps_what_it_finds_before_and_after() {
    for forks in 1..4 {
        let rig = Rig::new();
        let entry_of = |name| rig.publish(name, |_| Ok(())).code().start();
        let lookup = rig.runtime.lookup();
        let before = lookup.at(entry_of("before")).unwrap().function();
        (0..forks).for_each(|_| rig.fake().fork_into_child());
        let after = lookup.at(entry_of("after")).unwrap().function();

        before.retire();
        after.retire();
        assert_eq!((rig.reclaim(), rig.reclaim()), (2, 2), "after {forks} forks");
        assert_eq!((before.name(), after.name()), ("before", "after"));
        drop(lookup);
        assert_eq!(rig.reclaim(), 0);
    }
}
