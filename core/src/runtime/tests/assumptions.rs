use super::*;

#[test]
fn invalidating_stops_each_dependent_once_and_no_other() {
    let rig = Rig::new();
    let [first, second] = [(); 2].map(|()| rig.runtime.assumption().unwrap());
    let cell = rig.runtime.entry_cell(FALLBACK).unwrap();
    let both = rig.publish("both", |builder| {
        builder.install_in(&cell)?;
        [&first, &second, &first].into_iter().try_for_each(|one| builder.assume(one))
    });
    let other = rig.publish("other", |builder| builder.assume(&second));

    for _ in 0..2 {
        first.invalidate();
        assert!(!both.is_valid() && both.is_retired() && other.is_valid());
        assert_eq!(cell.load(&rig.enter()), FALLBACK);
    }
    second.invalidate();
    other.invalidate();
    assert_eq!(rig.spy().take_events(), ["invalidated both", "invalidated other"]);
}

#[test]
fn what_breaks_during_compilation_stops_publication_and_then_stands_for_the_new_fact() {
    let rig = Rig::observed();
    let (assumption, cell) =
        (rig.runtime.assumption().unwrap(), rig.runtime.entry_cell(FALLBACK).unwrap());
    let compile = |meanwhile: &dyn Fn()| {
        rig.try_publish("f", 1, |builder| {
            builder.install_in(&cell)?;
            builder.reference(key(1))?;
            builder.assume(&assumption).map(|()| meanwhile())
        })
    };
    assert_eq!(compile(&|| assumption.invalidate()).unwrap_err(), RuntimeError::AssumptionBroken);
    assert_eq!(rig.spy().take_events(), ["list f [7] []", "unlist [7]", "release 1"]);
    assert_eq!((cell.load(&rig.enter()), rig.runtime.heap().stats().blocks), (FALLBACK, 1));

    let function = compile(&|| ()).unwrap();
    assumption.invalidate();
    assert!(!function.is_valid());
}

#[test]
fn a_retired_function_that_is_still_running_hears_of_an_invalidation() {
    let rig = Rig::new();
    let assumption = rig.runtime.assumption().unwrap();
    let gone = rig.publish("gone", |builder| builder.assume(&assumption));
    gone.retire();
    drop(gone);
    assert_eq!(rig.reclaim(), 0);

    let _guard = rig.enter();
    rig.publish("running", |builder| builder.assume(&assumption)).retire();
    assert_eq!(rig.reclaim(), 1);
    assumption.invalidate();
    assert_eq!(rig.spy().take_events(), ["invalidated running"]);
}

#[test]
fn invalidating_asks_nothing_of_the_platform_even_after_a_fork() {
    let rig = Rig::new();
    let (assumption, kind) = (rig.runtime.assumption().unwrap(), CacheKind::new(0, 1));
    let cells: Vec<_> = (0..300).map(|_| rig.runtime.entry_cell(FALLBACK).unwrap()).collect();
    for cell in &cells {
        let function = rig.publish("f", |builder| {
            builder.cache_pool(kind, 1).and_then(|()| builder.cache(kind))?;
            builder.install_in(cell).and_then(|()| builder.assume(&assumption))
        });
        function.caches().for_each(|cache| assert_eq!(cache.fill(key(1), || Some(2)), Some(2)));
    }
    rig.fake().fork();
    rig.fake().take_events();
    let records = rig.fake().live_records();
    rig.fake().refuse_everything(PlatformError::OUT_OF_MEMORY);

    assumption.invalidate();
    assert_eq!(rig.fake().live_records(), records);
    rig.runtime.invalidate_key(key(1));
    assert!(rig.fake().take_events().is_empty() && rig.fake().live_records() <= records);
    assert_eq!(rig.spy().take_events().len(), 300);
    assert!(cells.iter().all(|cell| cell.load(&rig.enter()) == FALLBACK));
    rig.fake().recover();
}

#[test]
fn every_hook_can_call_back_into_the_runtime() {
    let Rig { runtime, thread, leak_check } = Rig::new();
    let (runtime, spy) = (Arc::new(runtime), leak_check.spy.clone());
    let assumption = runtime.assumption().unwrap();
    let mut builder = runtime.builder("f").unwrap();
    builder.assume(&assumption).and_then(|()| builder.reference(key(1))).unwrap();
    builder.publish(runtime.heap().publish(&[7]).unwrap()).unwrap();

    let (inner, again) = (Arc::clone(&runtime), assumption.clone());
    spy.set_hook(Some(Arc::new(move || {
        again.invalidate();
        inner.builder("g").unwrap().publish(inner.heap().publish(&[7]).unwrap()).unwrap().retire();
        inner.reclaim();
    })));
    assumption.invalidate();
    assert_eq!(runtime.reclaim().functions, 0);
    assert_eq!(spy.take_events(), ["invalidated f", "release 1"]);
    spy.set_hook(None);
    drop((assumption, runtime, thread));
}

#[test]
fn so_can_an_observer_a_failed_guard_a_cache_and_a_generator() {
    const KIND: CacheKind = CacheKind::new(0, 1).of_objects();
    let Rig { runtime, thread, leak_check } = Rig::observed();
    let (runtime, spy) = (Arc::new(runtime), leak_check.spy.clone());
    let inner = Arc::clone(&runtime);
    spy.set_hook(Some(Arc::new(move || {
        inner.heap().publish(&[7]).map(drop).unwrap();
        inner.globals().forget_namespace(key(1));
        inner.reclaim();
    })));

    let mut builder = runtime.builder("f").unwrap();
    builder.cache_pool(KIND, 1).and_then(|()| builder.cache(KIND)).unwrap();
    builder.generator(8, 0).and_then(|_| builder.yield_point(0, &[0], None)).unwrap();
    let mut exit = builder.exits().draft(0).unwrap();
    exit.frame(FrameState::OUTERMOST, 0, [], []).and_then(|()| exit.finish()).unwrap();
    let function = builder.publish(runtime.heap().publish(&[7]).unwrap()).unwrap();
    function.guard_failed(0, None).unwrap();
    function.caches().for_each(|cache| _ = cache.fill(key(1), || Some(2)));

    let guard = runtime.enter_as(&thread).unwrap();
    let mut frame = guard.generator(&function, None).unwrap();
    spy.retain(key(3));
    frame.spill_mut()[0] = 3;
    frame.suspend(0).map(|()| guard.recycle(frame)).unwrap();
    function.retire();
    drop((guard, function));
    assert_eq!(runtime.reclaim().functions, 0);
    let events = ["list f [7] []", "f failed exit 0 x1", "release 3", "unlist [7]", "release 2"];
    assert_eq!(spy.take_events(), events);
    spy.set_hook(None);
    drop((runtime, thread));
}
