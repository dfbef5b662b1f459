use std::sync::mpsc;
use std::thread;

use super::*;

#[test]
fn a_function_keeps_what_its_builder_was_told() {
    let rig = Rig::new();
    let mut addrs = None;
    let function = rig.publish("näme", |builder| {
        addrs = Some((builder.addr(), builder.guard_word()));
        builder.key(key(5));
        builder.frame(48, 2);
        builder.argument_types(&[key(8), key(9)])
    });
    assert_eq!((function.name(), function.key()), ("näme", Some(key(5))));
    assert_eq!((function.frame_size(), function.frame_mode(), function.code().len()), (48, 2, 100));
    assert_eq!(function.argument_types(), [key(8), key(9)]);
    let guard_word = plus(function.addr(), Function::<Fake>::GUARD_WORD_OFFSET as u64);
    assert_eq!(addrs, Some((function.addr(), guard_word)));
}

#[test]
fn a_function_can_be_begun_on_one_thread_and_published_on_another() {
    let rig = Rig::new();
    let (mut builder, code) = (rig.runtime.builder("f").unwrap(), rig.runtime.heap().publish(&[7]));
    builder.reference(key(1)).unwrap();
    let function = thread::scope(|scope| scope.spawn(|| builder.publish(code?)).join()).unwrap();
    assert_eq!(rig.name_at(function.unwrap().code().start()).as_deref(), Some("f"));
}

#[test]
fn a_function_stays_until_it_is_retired_and_then_all_of_it_goes_in_order() {
    let rig = Rig::observed();
    let function = rig.try_publish("f", 2, |builder| {
        builder.reference(key(1))?;
        builder.owns(rig.runtime.heap().draft(Section::ReadOnly, 30)?.publish()?)?;
        // SAFETY: the observer only prints it.
        unsafe { builder.unwind_table(&[9]) }
    });
    let entry = function.unwrap().code().start();
    assert_eq!((rig.reclaim(), rig.name_at(entry).as_deref()), (0, Some("f")));

    rig.runtime.lookup().at(entry).unwrap().function().retire();
    assert_eq!(rig.runtime.backlog(), Backlog { functions: 1, bytes: 32, held_up_by: None });
    assert_eq!(rig.runtime.reclaim(), Backlog { functions: 0, bytes: 0, held_up_by: None });
    assert_eq!(rig.spy().take_events(), ["list f [7, 7] [9]", "unlist [7, 7]", "release 1"]);
    assert_eq!((rig.name_at(entry), rig.runtime.heap().stats().blocks), (None, 0));
}

#[test]
fn only_a_thread_that_had_a_guard_holds_a_function_up_and_is_named() {
    let rig = Rig::new();
    let function = rig.publish("f", |_| Ok(()));
    let (runtime, entry) = (&rig.runtime, function.code().start());
    thread::scope(|scope| {
        let ((entered, has_entered), (leave, must_leave)) =
            (mpsc::channel(), mpsc::channel::<()>());
        let early = scope.spawn(move || {
            let _guard = runtime.enter_as(&runtime.register_thread().unwrap()).unwrap();
            entered.send(()).unwrap();
            let _ = must_leave.recv();
        });
        has_entered.recv().unwrap();
        function.retire();
        drop(function);

        let _late = rig.enter();
        let held_up_by = Some(early.thread().id());
        assert_eq!(runtime.reclaim(), Backlog { functions: 1, bytes: 100, held_up_by });
        assert_eq!(rig.name_at(entry).as_deref(), Some("f"));
        drop(leave);
        early.join().unwrap();
        assert_eq!(rig.reclaim(), 0);
    });
}

#[test]
fn a_nested_guard_neither_leaves_nor_renews() {
    let rig = Rig::new();
    let outer = rig.enter();
    rig.publish("f", |_| Ok(())).retire();
    let inner = rig.enter();
    drop(outer);
    assert_eq!(rig.reclaim(), 1);
    drop(inner);
    assert_eq!(rig.reclaim(), 0);
}

#[test]
fn a_hold_that_comes_and_goes_covers_the_thread_that_it_let_in() {
    let rig = Rig::new();
    let function = rig.publish("f", |_| Ok(()));
    let entry = function.code().start();
    function.retire();
    drop(function);

    let guard = rig.enter();
    drop(rig.runtime.lookup().at(entry).unwrap().function().hold().unwrap());
    assert_eq!(rig.reclaim(), 1);
    drop(guard);
    assert_eq!(rig.reclaim(), 0);
}

#[test]
fn a_look_up_keeps_what_it_found_but_cannot_bring_it_back() {
    let rig = Rig::new();
    let entry = rig.publish("f", |builder| builder.reference(key(1))).code().start();
    let lookup = rig.runtime.lookup();
    let found = lookup.at(entry).unwrap().function();
    found.retire();
    assert_eq!((rig.reclaim(), rig.reclaim(), rig.spy().count(1)), (1, 1, 1));
    assert!(found.name() == "f" && found.hold().is_none() && lookup.at(entry).is_none());

    // Look-ups that overlap for ever must not stop reclamation.
    let later = rig.runtime.lookup();
    drop(lookup);
    assert_eq!(rig.reclaim(), 0);
    drop(later);
}

#[test]
fn a_direct_caller_keeps_its_callee() {
    let rig = Rig::new();
    let callee = rig.publish("callee", |_| Ok(()));
    let caller = rig.publish("caller", |builder| {
        builder.calls(&callee).map(|target| assert_eq!(target, callee.code().start()))
    });
    callee.retire();
    drop(callee);
    assert_eq!(rig.reclaim(), 1);
    caller.retire();
    drop(caller);
    assert_eq!(rig.reclaim(), 0);
}

#[test]
fn a_group_goes_when_its_last_member_can() {
    let rig = Rig::new();
    let member =
        |name| (rig.runtime.builder(name).unwrap(), rig.runtime.heap().publish(&[7]).unwrap());
    let mut holds = Vec::new();
    rig.runtime.publish_together(["a", "b", "c"].map(member), |hold| holds.push(hold)).unwrap();
    assert!(holds.iter().map(|hold| hold.name()).eq(["a", "b", "c"]));

    holds.iter().for_each(|hold| hold.retire());
    let last = holds.pop();
    drop(holds);
    let mut live = Vec::new();
    assert_eq!(rig.reclaim(), 3);
    rig.runtime.visit_functions(|function| live.push(String::from(function.name())));
    assert_eq!(live, ["a", "b", "c"]);
    drop(last);
    assert_eq!(rig.reclaim(), 0);
}

#[test]
fn a_collector_that_visits_and_then_reclaims_does_not_hold_up_what_it_visited() {
    let rig = Rig::new();
    rig.publish("f", |_| Ok(())).retire();
    let (_guard, mut visited) = (rig.enter(), 0);
    rig.runtime.visit_functions(|_| visited += 1);
    assert_eq!((visited, rig.reclaim()), (1, 0));
}

#[test]
fn a_function_outlasts_each_visit_of_it_and_no_longer() {
    let rig = Rig::new();
    let functions = ["a", "b", "c"].map(|name| rig.publish(name, |_| Ok(())));
    functions.into_iter().for_each(|function| function.retire());
    let mut visited = Vec::new();
    rig.runtime.visit_functions(|function| {
        rig.runtime.visit_functions(|_| _ = rig.reclaim());
        visited.push((String::from(function.name()), rig.reclaim()));
    });
    assert_eq!((visited, rig.reclaim()), (std::vec![("a".into(), 1)], 0));
}

#[test]
fn a_cell_follows_its_latest_function_and_falls_back() {
    let rig = Rig::new();
    let cell = rig.runtime.entry_cell(FALLBACK).unwrap();
    let entry = || cell.load(&rig.enter());
    assert!(entry() == FALLBACK && rig.runtime.heap().range().contains(cell.addr()));

    let baseline = rig.publish("baseline", |builder| builder.install_in(&cell));
    let optimized = rig.publish("optimized", |builder| builder.install_in(&cell));
    assert!(baseline.is_retired() && baseline.is_valid() && !optimized.is_retired());
    baseline.retire();
    cell.set_fallback(baseline.code().start());
    assert_eq!((entry(), cell.function().unwrap().name()), (optimized.code().start(), "optimized"));

    optimized.retire();
    assert!(entry() == baseline.code().start() && cell.function().is_none());
    cell.set_fallback(FALLBACK);
    assert_eq!(entry(), FALLBACK);
}

#[test]
fn a_cell_lives_as_long_as_code_that_calls_through_it() {
    let rig = Rig::new();
    let cell = rig.runtime.entry_cell(FALLBACK).unwrap();
    let caller = rig.publish("caller", |builder| builder.calls_through(&cell).map(drop));
    drop(cell);
    assert_eq!(rig.runtime.heap().stats().blocks, 2);
    caller.retire();
    drop(caller);
    assert_eq!((rig.reclaim(), rig.runtime.heap().stats().blocks), (0, 0));
}

#[test]
fn a_retired_block_waits_for_the_threads_with_guards() {
    let rig = Rig::new();
    let guard = rig.enter();
    rig.runtime.retire_block(rig.runtime.heap().publish(&[7; 10]).unwrap()).unwrap();
    let held_up_by = Some(thread::current().id());
    assert_eq!(rig.runtime.reclaim(), Backlog { functions: 0, bytes: 10, held_up_by });
    drop(guard);
    assert_eq!((rig.runtime.reclaim().bytes, rig.runtime.heap().stats().blocks), (0, 0));
}

#[test]
fn references_are_visited_and_released_once() {
    let rig = Rig::new();
    let function =
        rig.publish("f", |one| [1, 2, 1].map(key).into_iter().try_for_each(|at| one.reference(at)));
    [usize::MAX, 3, 3].into_iter().for_each(|object| rig.runtime.reference(key(object)).unwrap());
    assert_eq!([1, 2, 3].map(|object| rig.spy().count(object)), [2, 1, 1]);
    assert_eq!(collect(|visit| function.visit_references(visit)), [1, 2, 1]);
    assert_eq!(collect(|visit| rig.runtime.visit_references(visit)), [3, usize::MAX]);

    for _ in 0..2 {
        function.release_references();
        rig.runtime.release_references();
        assert_eq!([1, 2, 3].map(|object| rig.spy().count(object)), [0, 0, 0]);
    }
    assert_eq!(collect(|visit| function.visit_references(visit)), []);
}

#[test]
fn a_long_chain_of_callers_outlives_its_runtime_and_goes_without_recursion() {
    let Rig { runtime, thread, leak_check } = Rig::new();
    let top = (0..5000).fold(None, |callee, _| {
        let mut builder = runtime.builder("link").unwrap();
        callee.map(|callee| builder.calls(&callee).unwrap());
        builder.reference(key(1)).unwrap();
        builder.publish(runtime.heap().publish(&[7]).unwrap()).ok()
    });
    drop(runtime);
    assert!(thread.is_stale() && leak_check.spy.count(1) == 5000);
    thread::Builder::new().stack_size(128 << 10).spawn(|| drop(top)).unwrap().join().unwrap();
    drop(thread);
}

#[test]
fn a_language_that_keeps_an_assumption_and_a_cell_is_dropped_with_the_last_function() {
    type Kept = Arc<Mutex<Option<(Assumption<Fake>, EntryCell<Fake>)>>>;
    struct Keeper(#[expect(dead_code, reason = "only dropped")] Kept, Spy);
    impl Language<Fake> for Keeper {
        fn release(&self, object: Key) {
            self.1.note(format!("release {}", object.get()));
        }
    }
    let (leak_check, kept) = (LeakCheck::new(), Kept::default());
    let language = Keeper(Arc::clone(&kept), leak_check.spy.clone());
    let runtime = Runtime::new(leak_check.heap(HeapOptions::new()), language).unwrap();
    let handles = (runtime.assumption().unwrap(), runtime.entry_cell(FALLBACK).unwrap());
    let mut builder = runtime.builder("f").unwrap();
    builder.assume(&handles.0).and_then(|()| builder.reference(key(1))).unwrap();
    let function = builder.publish(runtime.heap().publish(&[7]).unwrap()).unwrap();
    *kept.lock().unwrap() = Some(handles);

    drop((kept, runtime));
    drop(function);
    assert_eq!(leak_check.spy.take_events(), ["release 1"]);
    leak_check.fake.assert_nothing_held();
}
