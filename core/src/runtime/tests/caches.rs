use super::*;

const METHOD: CacheKind = CacheKind::new(0, 4).of_objects();
const LOAD: CacheKind = CacheKind::new(1, 2);

fn with_caches(rig: &Rig, kind: CacheKind, count: usize) -> Hold<Fake> {
    rig.publish("f", |builder| {
        builder.cache_pool(kind, count)?;
        (0..count).try_for_each(|_| builder.cache(kind).map(drop))
    })
}

fn fill(cache: &InlineCache<Fake>, word: usize, payload: usize) {
    assert_eq!(cache.fill(key(word), || Some(payload)), Some(payload));
}

#[test]
fn pools_hand_out_their_own_kind_until_they_are_exhausted() {
    let rig = Rig::new();
    let mut addrs = Vec::new();
    let function = rig.publish("f", |builder| {
        assert_eq!(builder.cache(LOAD), Err(RuntimeError::PoolExhausted(1)));
        builder.cache_pool(METHOD, 3).and_then(|()| builder.cache_pool(LOAD, 1))?;
        addrs = [METHOD, METHOD, LOAD].map(|kind| builder.cache(kind).unwrap()).into();
        assert_eq!(builder.cache(LOAD), Err(RuntimeError::PoolExhausted(1)));
        Ok(())
    });
    assert!(function.caches().map(|cache| Addr::from_ptr(cache)).eq(addrs));
    assert!(function.caches().map(InlineCache::kind).eq([METHOD, METHOD, LOAD]));
}

#[test]
fn a_cache_goes_through_its_four_states_and_keeps_its_hits() {
    let rig = Rig::new();
    let function = with_caches(&rig, LOAD, 1);
    let cache = function.caches().next().unwrap();
    assert_eq!((cache.fill(key(9), || None), cache.state()), (None, CacheState::Empty));
    let states = [1, 1, 2, 2, 3].map(|word| {
        fill(cache, word, word - 1);
        cache.state()
    });
    use CacheState::{Megamorphic as Mega, Monomorphic as Mono, Polymorphic as Poly};
    assert_eq!(states, [Mono, Mono, Poly, Poly, Mega]);
    assert_eq!([1, 2, 3].map(|word| cache.get(&rig.enter(), key(word))), [Some(0), Some(1), None]);
}

#[test]
fn an_invalidated_key_leaves_every_cache_and_its_object_outlives_the_readers() {
    let rig = Rig::new();
    let functions = [2, 1].map(|count| with_caches(&rig, METHOD, count));
    let caches = || functions.iter().flat_map(|function| function.caches());
    caches().for_each(|cache| {
        [(1, 10), (2, 20), (2, 20)].into_iter().for_each(|(k, p)| fill(cache, k, p))
    });
    assert_eq!(collect(|visit| functions[1].visit_references(visit)), [10, 20]);

    let guard = rig.enter();
    rig.runtime.invalidate_key(key(1));
    assert!(caches().all(|one| [1, 2].map(|word| one.get(&guard, key(word))) == [None, Some(20)]));
    assert!(rig.runtime.reclaim().held_up_by.is_some() && rig.spy().count(10) == 3);
    drop(guard);
    rig.reclaim();
    assert_eq!((rig.spy().count(10), rig.spy().count(20)), (0, 3));
}

#[test]
fn a_way_serves_any_number_of_keys_that_come_and_go() {
    let rig = Rig::new();
    let function = with_caches(&rig, LOAD, 1);
    let cache = function.caches().next().unwrap();
    for word in 1..100 {
        fill(cache, word, word);
        assert_eq!(cache.state(), CacheState::Monomorphic);
        rig.runtime.invalidate_key(key(word));
    }
}

#[test]
fn a_fill_that_an_invalidation_overtakes_is_not_remembered() {
    let rig = Rig::new();
    let function = with_caches(&rig, METHOD, 1);
    let cache = function.caches().next().unwrap();
    let overtaken = || {
        rig.runtime.invalidate_key(key(1));
        Some(10)
    };
    assert_eq!(cache.fill(key(1), overtaken), Some(10));
    assert_eq!((cache.state(), rig.spy().count(10)), (CacheState::Empty, 0));
}

#[test]
fn a_reclaimed_function_takes_only_its_own_entries() {
    let rig = Rig::new();
    let [first, second, third] = [(); 3].map(|()| with_caches(&rig, METHOD, 1));
    [&first, &second, &third]
        .into_iter()
        .flat_map(|one| one.caches())
        .for_each(|cache| fill(cache, 1, 10));
    second.retire();
    drop(second);
    assert_eq!((rig.reclaim(), rig.spy().count(10)), (0, 2));
    rig.runtime.invalidate_key(key(1));
    assert!(first.caches().chain(third.caches()).all(|cache| cache.state() == CacheState::Empty));
}
