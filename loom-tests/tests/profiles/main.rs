//! Profiles and exit counts as they ship, on loom's atomics. Each model names what it fails without.

#![cfg(loom)]

#[path = "../heap/platform.rs"]
mod platform;

use std::sync::Arc;

use jitport_core::internal::fake::Fake;
use jitport_core::runtime::deopt::Exits;
use jitport_core::runtime::{Keep, Key, Profiles, TypeCounts};
use loom::thread;

use platform::Modelled;

fn key(word: usize) -> Key {
    Key::new(word).unwrap()
}

fn named(counts: &TypeCounts) -> Vec<Vec<usize>> {
    counts.iter().map(|(tuple, _)| tuple.iter().map(|key| key.get()).collect()).collect()
}

/// Runs `one` and `other` at once on what `make` makes, and then `check`. Each has a turn at going
/// first, since loom overlooks a reader's race with a writer that loads before it stores.
fn race<T: Send + Sync + 'static>(
    make: fn(&Modelled) -> T,
    [one, other]: [fn(&T); 2],
    check: fn(&T),
) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(2);
    for (here, there) in [(one, other), (other, one)] {
        model.check(move || {
            let shared = Arc::new(make(&Modelled::new(Fake::with_page_size(256))));
            let theirs = Arc::clone(&shared);
            let thread = thread::spawn(move || there(&theirs));
            here(&shared);
            thread.join().unwrap();
            check(&shared);
        });
    }
}

/// Profiles in which function 100 has seen the tuple (1, 2).
fn profiles(platform: &Modelled) -> Profiles<Modelled> {
    let profiles = Profiles::new(platform, Keep::First);
    profiles.at(key(100), 0, 2).unwrap().record(&[key(1), key(2)]);
    profiles
}

fn seen_by(profiles: &Profiles<Modelled>, function: usize) -> Option<Vec<Vec<usize>>> {
    profiles.get(key(function), 0).map(|profile| named(&profile.read()))
}

/// Fails without a row's versions, or either of their fences.
#[test]
fn a_reader_never_pairs_types_from_two_tuples() {
    let read = |profiles: &_| {
        let seen = seen_by(profiles, 100).unwrap();
        assert!(seen.iter().all(|tuple| *tuple == [1, 2] || *tuple == [3, 4]), "{seen:?}");
    };
    let replace = |profiles: &Profiles<_>| {
        profiles.forget(key(2));
        profiles.get(key(100), 0).unwrap().record(&[key(3), key(4)]);
    };
    race(profiles, [read, replace], |all| assert_eq!(seen_by(all, 100).unwrap(), [[3, 4]]));
}

/// Fails if a reading is not checked against the site's generation.
#[test]
fn a_reader_never_gets_the_types_of_the_function_that_takes_over_a_site() {
    let read = |profiles: &_| {
        let seen = seen_by(profiles, 100).unwrap_or_default();
        assert!(seen.iter().all(|tuple| *tuple == [1, 2]), "{seen:?}");
    };
    let take_over = |profiles: &Profiles<_>| {
        profiles.forget(key(100));
        profiles.at(key(200), 0, 2).unwrap().record(&[key(3), key(4)]);
    };
    race(profiles, [read, take_over], |all| assert_eq!(seen_by(all, 100), None));
}

/// Fails unless a larger table is published with release ordering.
#[test]
fn a_profile_is_found_while_the_table_grows() {
    let find = |profiles: &Profiles<_>| assert!(profiles.get(key(100), 0).is_some());
    let grow = |profiles: &Profiles<_>| assert!(profiles.at(key(200), 0, 1).is_ok());
    race(profiles, [find, grow], |all| assert_eq!(all.len(), 2));
}

/// Fails without the second search, under the lock.
#[test]
fn two_threads_that_make_one_profile_share_it() {
    let make = |profiles: &Profiles<_>| profiles.at(key(200), 0, 1).unwrap().record(&[key(5)]);
    race(profiles, [make, make], |all| {
        assert_eq!((all.len(), seen_by(all, 200).unwrap()), (2, vec![vec![5]]));
    });
}

/// Fails if a row is claimed without compare-and-swap.
#[test]
fn two_failures_of_one_guard_are_both_counted_and_named() {
    fn fail<const TYPE: usize>(exits: &Exits<Modelled>) {
        exits.get(0).unwrap().count_failure(Some(key(TYPE)));
    }
    let exits = |platform: &_| {
        let mut exits = Exits::new(platform);
        exits.draft(0).unwrap().finish().unwrap();
        exits
    };
    race(exits, [fail::<1>, fail::<2>], |exits| {
        let exit = exits.get(0).unwrap();
        let mut offenders = named(&exit.offenders());
        offenders.sort();
        assert_eq!((exit.failures(), offenders), (2, vec![vec![1], vec![2]]));
    });
}
