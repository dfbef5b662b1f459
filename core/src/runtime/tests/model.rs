//! Random histories, against a model of what must stay and what must go.

use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

/// The function's one reference, whose key is its number plus one, shows whether it is freed.
struct Modelled {
    entry: Addr,
    hold: Option<Hold<Fake>>,
    callee: Option<usize>,
    assumption: usize,
    is_retired: bool,
    /// The threads that have had a guard since they could reach it.
    pinned: [bool; 2],
}

/// Whether anything can lead a thread to each function. A caller is younger than its callee.
fn reachable(functions: &[Modelled], is_root: impl Fn(&Modelled) -> bool) -> Vec<bool> {
    let mut reachable: Vec<_> = functions.iter().map(is_root).collect();
    for (index, function) in functions.iter().enumerate().rev() {
        if let (true, Some(callee)) = (reachable[index], function.callee) {
            reachable[callee] = true;
        }
    }
    reachable
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn a_function_goes_when_nothing_can_reach_it_and_not_before(
        steps in prop::collection::vec((0..10u8, 0..60usize, 0..2usize), 1..120),
    ) {
        let rig = Rig::new();
        let threads = [(); 2].map(|()| rig.runtime.register_thread().unwrap());
        let assumptions = [(); 2].map(|()| rig.runtime.assumption().unwrap());
        let (mut guards, mut functions) = ([None, None], Vec::<Modelled>::new());
        for (operation, pick, side) in steps {
            let (count, picked) = (functions.len(), pick.checked_rem(functions.len()));
            match (operation, picked) {
                (0..3, _) | (_, None) => {
                    let callee = picked.filter(|&one| functions[one].hold.is_some());
                    let hold = rig.try_publish("f", 1 + pick * 9, |builder| {
                        callee.map(|one| builder.calls(functions[one].hold.as_ref().unwrap()));
                        builder.assume(&assumptions[side])?;
                        builder.reference(key(count + 1))
                    });
                    let (entry, hold) = (hold.as_ref().unwrap().code().start(), hold.ok());
                    let (assumption, is_retired, pinned) = (side, false, [false; 2]);
                    functions.push(Modelled { entry, hold, callee, assumption, is_retired, pinned });
                }
                (3, Some(one)) => {
                    let function = &mut functions[one];
                    function.hold.iter().for_each(|hold| hold.retire());
                    function.is_retired |= function.hold.is_some();
                }
                (4 | 5, Some(one)) => functions[one].hold = None,
                (6, _) => {
                    assumptions[side].invalidate();
                    functions.iter_mut().for_each(|one| one.is_retired |= one.assumption == side);
                }
                _ if guards[side].is_none() => guards[side] = rig.runtime.enter_as(&threads[side]),
                _ => guards[side] = None,
            }

            let is_root = |one: &Modelled| !one.is_retired || one.hold.is_some();
            for (index, is_reachable) in reachable(&functions, is_root).into_iter().enumerate() {
                for (pinned, guard) in functions[index].pinned.iter_mut().zip(&guards) {
                    *pinned = guard.is_some() && (*pinned || is_reachable);
                }
            }
            let backlog = rig.runtime.reclaim();
            let must_stay = reachable(&functions, |one| is_root(one) || one.pinned != [false; 2]);
            let stays: Vec<_> = (1..=functions.len()).map(|one| rig.spy().count(one) == 1).collect();
            for (index, function) in functions.iter().enumerate() {
                prop_assert!(stays[index] || !must_stay[index]);
                prop_assert!(!stays[index] || rig.name_at(function.entry).is_some());
            }
            if guards.iter().all(Option::is_none) {
                prop_assert_eq!(&stays, &must_stay);
            }
            let waiting = functions.iter().zip(stays).filter(|(one, stays)| one.is_retired && *stays);
            prop_assert_eq!(backlog.functions, waiting.count());
        }
    }
}
