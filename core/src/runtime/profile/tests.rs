use core::sync::atomic::Ordering::Relaxed;
use std::collections::BTreeMap;
use std::thread;
use std::vec::Vec;

use proptest::prelude::*;

use super::*;
use crate::platform::fake::Fake;
use crate::sync::{AtomicU32, AtomicUsize};
use crate::testing::seeded;

fn key(word: usize) -> Key {
    Key::new(word).unwrap()
}

fn keys(words: &[usize]) -> Vec<Key> {
    words.iter().copied().map(key).collect()
}

fn table(keep: Keep) -> (Fake, Profiles<Fake>) {
    let platform = Fake::with_page_size(4096);
    let profiles = Profiles::new(&platform, keep);
    (platform, profiles)
}

fn named(profile: Profile<'_, Fake>) -> Vec<(Vec<usize>, u32)> {
    let words = |tuple: &[Key]| tuple.iter().map(|key| key.get()).collect();
    profile.read().iter().map(|(tuple, hits)| (words(tuple), hits)).collect()
}

#[test]
fn the_first_four_tuples_are_named_most_frequent_first_and_the_rest_overflow() {
    let (_, profiles) = table(Keep::First);
    let profile = profiles.at(key(100), 7, 2).unwrap();
    for (tuple, hits) in [([1, 2], 1), ([2, 1], 4), ([1, 1], 2), ([1, 3], 3), ([9, 9], 50)] {
        (0..hits).for_each(|_| profile.record(&keys(&tuple)));
    }
    profile.record(&keys(&[1]));
    profile.record(&[]);

    let expected = [([2, 1], 4), ([1, 3], 3), ([1, 1], 2), ([1, 2], 1)];
    assert_eq!(named(profile), expected.map(|(tuple, hits)| (tuple.into(), hits)));
    assert_eq!((profile.read().overflow(), profile.read().hits()), (52, 62));
}

#[test]
fn a_type_that_turns_hot_late_is_named_if_frequent_ones_are_kept() {
    let (_, profiles) = table(Keep::Frequent);
    let profile = profiles.at(key(100), 0, 1).unwrap();
    for (word, hits) in [(1, 40), (2, 10), (3, 30), (4, 20), (5, 1000)] {
        (0..hits).for_each(|_| profile.record(&[key(word)]));
    }
    // It overflowed 16 times, and then took the place of the type with 10 hits.
    let expected = [(5, 984), (1, 40), (3, 30), (4, 20)];
    assert_eq!(named(profile), expected.map(|(word, hits)| ([word].into(), hits)));
    assert_eq!(profile.read().hits(), 1100);
}

#[test]
fn an_impossible_or_conflicting_arity_is_refused() {
    let (_, profiles) = table(Keep::First);
    assert_eq!(profiles.at(key(1), 0, 0).unwrap_err(), ProfileError::Arity(0));
    assert_eq!(profiles.at(key(1), 0, 17).unwrap_err(), ProfileError::Arity(17));
    assert!(profiles.is_empty());

    let widest: Vec<usize> = (1..=16).collect();
    profiles.at(key(1), 0, 16).unwrap().record(&keys(&widest));
    assert_eq!(
        profiles.at(key(1), 0, 1).unwrap_err(),
        ProfileError::OtherArity { existing: 16, wanted: 1 }
    );
    assert_eq!(named(profiles.get(key(1), 0).unwrap()), [(widest, 1)]);
}

#[test]
fn a_handle_to_a_forgotten_profile_cannot_touch_the_one_that_takes_its_memory() {
    let (_, profiles) = table(Keep::First);
    let stale = profiles.at(key(100), 0, 1).unwrap();
    stale.record(&[key(1)]);
    profiles.forget(key(100));

    let fresh = profiles.at(key(100), 0, 1).unwrap();
    assert_eq!((fresh.addr(), fresh.read().hits()), (stale.addr(), 0));
    fresh.record(&[key(2)]);
    stale.record(&[key(2)]);
    stale.record(&[key(3)]);
    stale.clear();
    assert_eq!((named(fresh), stale.read().hits()), ([([2].into(), 1)].into(), 0));
}

#[test]
#[allow(unsafe_code, reason = "does what machine code would")]
fn machine_code_finds_types_and_counts_at_the_offsets_and_counts_saturate() {
    type Handle = Profile<'static, Fake>;
    let (_, profiles) = table(Keep::First);
    let profile = profiles.at(key(100), 0, 2).unwrap();
    profile.record(&keys(&[1, 2]));
    profile.record(&keys(&[3, 4]));

    let base = profile.addr().as_ptr::<u8>();
    // SAFETY: the profile is live, and this is its published layout.
    let (types, counts, overflow) = unsafe {
        (
            &*base.add(Handle::TYPES_OFFSET).cast::<[AtomicUsize; 2 * Handle::ROWS]>(),
            &*base.add(Handle::COUNTS_OFFSET).cast::<[AtomicU32; Handle::ROWS]>(),
            &*base.add(Handle::OVERFLOW_OFFSET).cast::<AtomicU32>(),
        )
    };
    assert_eq!(types.each_ref().map(|word| word.load(Relaxed)), [1, 2, 3, 4, 0, 0, 0, 0]);
    counts[1].store(u32::MAX, Relaxed);
    overflow.store(u32::MAX, Relaxed);
    profile.record(&keys(&[3, 4]));
    profiles.forget(key(1));

    assert_eq!(named(profile), [([3, 4].into(), u32::MAX)]);
    assert_eq!(profile.read().hits(), 2 * u64::from(u32::MAX));
}

#[test]
fn without_memory_a_profile_is_refused_a_hit_overflows_and_forgetting_works() {
    for successes in 0..24 {
        let platform = Fake::with_page_size(256);
        let profiles = Profiles::new(&platform, Keep::First);
        platform.fail_after(successes, 12);
        let mut made = 0;
        for offset in 0..20 {
            match profiles.at(key(100), offset, 2) {
                Ok(profile) => {
                    profile.record(&keys(&[1, 2]));
                    assert_eq!(profile.read().hits(), 1);
                    made += 1;
                }
                Err(error) => assert!(matches!(error, ProfileError::Platform(_))),
            }
        }
        assert!(!platform.recover() && made >= 19 && profiles.len() == made);

        platform.refuse_everything(12);
        profiles.forget(key(2));
        assert!((0..20).filter_map(|at| profiles.get(key(100), at)).all(|it| named(it).is_empty()));
        platform.recover();
        drop(profiles);
        platform.assert_nothing_held();
    }
}

#[test]
fn functions_that_come_and_go_take_no_more_memory() {
    let (platform, profiles) = table(Keep::First);
    let cycle = |function: usize| {
        for offset in 0..5 {
            profiles.at(key(function + 100), offset, 1).unwrap().record(&[key(function + 1)]);
        }
        profiles.forget(key(function + 50));
    };
    (0..1000).step_by(2).for_each(cycle);
    platform.take_events();
    (1000..20_000).step_by(2).for_each(cycle);
    assert_eq!((platform.take_events(), profiles.len()), ([].into(), 125));
}

#[test]
fn readers_find_a_lasting_profile_and_see_whole_tuples_while_others_change_everything() {
    let (_, profiles) = table(Keep::Frequent);
    let lasting = profiles.at(key(1), 0, 2).unwrap();
    thread::scope(|scope| {
        let churn = scope.spawn(|| {
            for round in 0..10_000 {
                profiles.at(key(1000 + round), 0, 2).unwrap();
                profiles.forget(key(1000 + round / 2));
                lasting.record(&keys(&[10 + round % 7, 20 + round % 7]));
                profiles.forget(key(10 + round % 5));
            }
        });
        while !churn.is_finished() {
            let found = profiles.get(key(1), 0).unwrap();
            assert_eq!(found.addr(), lasting.addr());
            found.record(&keys(&[12, 22]));
            assert!(named(found).iter().all(|(tuple, _)| tuple[0] + 10 == tuple[1]));
        }
    });
}

#[derive(Clone, Debug)]
enum Step {
    Record(usize, u32, [usize; 2]),
    Clear(usize, u32),
    Forget(usize),
}

/// Functions and types share their keys, as they may in a language.
fn step() -> impl Strategy<Value = Step> {
    let word = || 1..12usize;
    prop_oneof![
        20 => (1..5usize, 0..6u32, [word(), word()]).prop_map(|(f, at, t)| Step::Record(f, at, t)),
        1 => (1..5usize, 0..6u32).prop_map(|(function, offset)| Step::Clear(function, offset)),
        1 => word().prop_map(Step::Forget),
    ]
}

#[derive(Default)]
struct Modelled {
    rows: BTreeMap<Vec<usize>, u32>,
    hits: u64,
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn profiles_agree_with_a_map_and_give_everything_back(
        steps in prop::collection::vec(step(), 1..400),
    ) {
        let (platform, profiles) = table(Keep::First);
        let mut model = BTreeMap::<(usize, u32), Modelled>::new();
        for step in steps {
            match step {
                Step::Record(function, offset, types) => {
                    let types = &types[..1 + offset as usize % 2];
                    profiles.at(key(function), offset, types.len()).unwrap().record(&keys(types));
                    let place = model.entry((function, offset)).or_default();
                    place.hits += 1;
                    if place.rows.len() < 4 || place.rows.contains_key(types) {
                        *place.rows.entry(types.into()).or_default() += 1;
                    }
                }
                Step::Clear(function, offset) => {
                    profiles.get(key(function), offset).into_iter().for_each(Profile::clear);
                    model.entry((function, offset)).and_modify(|it| *it = Modelled::default());
                }
                Step::Forget(word) => {
                    profiles.forget(key(word));
                    model.retain(|&(function, _), place| {
                        place.rows.retain(|tuple, _| !tuple.contains(&word));
                        function != word
                    });
                }
            }
        }
        prop_assert_eq!(profiles.len(), model.len());
        for (function, offset) in (1..5).flat_map(|f| (0..6).map(move |offset| (f, offset))) {
            let found = profiles.get(key(function), offset);
            prop_assert_eq!(
                found.map(|it| (named(it).into_iter().collect(), it.read().hits())),
                model.remove(&(function, offset)).map(|it| (it.rows, it.hits))
            );
        }
        drop(profiles);
        platform.assert_nothing_held();
    }
}
