use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

#[test]
fn a_change_during_the_first_look_up_wins() {
    let rig = Rig::new();
    let (globals, module, builtins, name) = (rig.runtime.globals(), key(1), key(2), key(3));
    let cell = globals.cell(module, name, Some(builtins), |namespace| {
        if namespace == module {
            globals.assign(builtins, name, Some(key(20)));
            let early = globals.cell(module, name, Some(builtins), |_| Some(key(10))).unwrap();
            assert_eq!(early.get(), Some(key(10)));
            globals.assign(module, name, Some(key(11)));
        }
        Some(key(10))
    });
    assert_eq!(cell.as_ref().unwrap().get(), Some(key(11)));
    globals.assign(module, name, None);
    assert_eq!(cell.unwrap().get(), Some(key(20)));
}

#[test]
fn a_forgotten_cell_is_freed_with_its_last_user() {
    let rig = Rig::new();
    rig.publish("first", |_| Ok(()));
    let (globals, before) = (rig.runtime.globals(), rig.fake().live_records());
    let cell = globals.cell(key(1), key(2), Some(key(3)), |_| Some(key(4))).unwrap();
    let reader = rig.publish("f", |builder| builder.reads(&cell).map(drop));
    globals.forget(key(3), key(2));
    assert!(cell.is_forgotten() && cell.get().is_none());

    let with_both = rig.fake().live_records();
    drop(cell);
    assert_eq!(rig.fake().live_records(), with_both);
    reader.retire();
    drop(reader);
    assert_eq!((rig.reclaim(), rig.fake().live_records()), (0, before));
}

#[test]
fn a_cell_that_outlives_its_runtime_is_forgotten() {
    let Rig { runtime, thread, leak_check } = Rig::new();
    let cell = runtime.globals().cell(key(1), key(2), Some(key(3)), |_| Some(key(4))).unwrap();
    drop((runtime, thread));
    assert!(cell.is_forgotten() && cell.get().is_none());
    drop((cell, leak_check));
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn cells_agree_with_their_namespaces(
        steps in prop::collection::vec((0..12u8, 0..3usize, 1..3usize, 0..4usize), 1..80),
    ) {
        let rig = Rig::new();
        let (globals, spaces) = (rig.runtime.globals(), [1, 2, usize::MAX].map(key));
        let mut bound = BTreeMap::new();
        let (mut cells, mut forgotten) = (BTreeMap::new(), Vec::new());
        for (step, (operation, space, name, other)) in steps.into_iter().enumerate() {
            let (space, name, fallback) = (spaces[space], key(name), spaces.get(other).copied());
            match operation {
                0..4 => {
                    let look_up = |space| bound.get(&(space, name)).copied().flatten();
                    let cell = globals.cell(space, name, fallback, look_up).unwrap();
                    let shared = cells.entry((space, name, fallback)).or_insert(cell.clone());
                    prop_assert_eq!(shared.addr(), cell.addr());
                }
                4..10 => {
                    let value = (operation < 8).then(|| key(100 + step));
                    bound.insert((space, name), value);
                    globals.assign(space, name, value);
                }
                _ => {
                    let is_whole = operation == 11;
                    if is_whole { globals.forget_namespace(space) } else { globals.forget(space, name) }
                    forgotten.extend(cells.extract_if(.., |&(own, named, fallback), _| {
                        (own == space || fallback == Some(space)) && (is_whole || named == name)
                    }));
                }
            }
            for (&(own, name, fallback), cell) in &cells {
                let value = |space| bound.get(&(space, name)).copied().flatten();
                prop_assert_eq!(cell.get(), value(own).or(fallback.and_then(value)));
                prop_assert!(!cell.is_forgotten());
            }
            prop_assert!(forgotten.iter().all(|(_, cell)| cell.is_forgotten() && cell.get().is_none()));
        }
    }
}
