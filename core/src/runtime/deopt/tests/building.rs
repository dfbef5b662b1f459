use core::iter;
use std::format;
use std::vec::Vec;

use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

#[test]
fn no_exits_take_no_memory() {
    let platform = Fake::with_page_size(4096);
    let exits = Exits::new(&platform);
    exits.forget(key(1));
    assert!(exits.is_empty() && exits.get(0).is_none() && exits.at_return_offset(0).is_none());
    assert_eq!(platform.take_events(), []);
}

#[test]
fn a_value_that_cannot_be_is_refused() {
    use Representation::{I64, Object, V128};
    let too_narrow = ExitError::TooNarrow { representation: V128, size: 8 };
    let too_far = ExitError::TooMany { what: "stored bytes", limit: 1 << 30 };
    let exits = one_exit(|draft| {
        for (location, representation, ownership, error) in [
            (Location::Register(RBX), V128, Uncounted, too_narrow),
            (Location::Constant(0), V128, Uncounted, too_narrow),
            (Location::Address(RSP, 0), V128, Uncounted, too_narrow),
            (Location::Stack(XMM1, 0), I64, Uncounted, ExitError::VectorAsBase(XMM1)),
            (Location::Stored(u32::MAX), I64, Uncounted, too_far),
            (Location::Register(RBX), I64, Owned, ExitError::NotCountable),
            (Location::Dead, Object, Borrowed, ExitError::NotCountable),
        ] {
            assert_eq!(draft.value(location, representation, ownership), Err(error));
        }
        Ok(())
    });
    assert_eq!(exits.get(0).unwrap().values().len(), 0);
}

#[test]
fn frames_go_inwards_and_refer_only_to_their_own_exit() {
    let mut exits = one_exit(|draft| draft.stored(Representation::I8, Uncounted).map(drop));
    let mut draft = exits.draft(0).unwrap();
    let missing = Err(ExitError::NoSuchValue { index: 0, values: 0 });
    assert_eq!(draft.guilty(0), missing);
    assert_eq!(draft.frame(FrameState::OUTERMOST, 0, [None], [Some(0)]), missing);

    for (state, is_in_order) in [(1, false), (0, true), (0, false), (3, true), (2, false)] {
        let state = FrameState(state);
        let expected = if is_in_order { Ok(()) } else { Err(ExitError::FrameOrder(state)) };
        assert_eq!(draft.frame(state, 0, [], []), expected);
    }
    assert_eq!(draft.finish(), Ok(1));
    let frames = exits.get(1).unwrap().frames();
    assert!(frames.map(|frame| (frame.state().index(), frame.locals().len())).eq([(0, 0), (3, 0)]));
}

#[test]
fn two_exits_cannot_return_to_one_place() {
    let mut exits = one_exit(|draft| draft.return_offset(40));
    let refusal = exits.draft(0).unwrap().return_offset(40);
    assert_eq!(refusal, Err(ExitError::SameReturnOffset { offset: 40, exit: 0 }));
}

#[test]
fn an_exit_holds_65535_values_and_a_frame_as_many_slots() {
    let too_many = |what| ExitError::TooMany { what, limit: 65_535 };
    let mut exits = one_exit(|draft| {
        let mut add = |bits| draft.value(Location::Constant(bits), Representation::U64, Uncounted);
        (0..65_535).try_for_each(|bits| add(bits).map(drop))?;
        assert_eq!(add(0), Err(too_many("values in an exit")));
        let endless = draft.frame(FrameState::OUTERMOST, 0, [None], iter::repeat(None));
        assert_eq!(endless, Err(too_many("slots in a frame")));
        draft.guilty(65_534)?;
        draft.frame(FrameState::OUTERMOST, 0, (0..65_535).map(Some), [])
    });
    let exit = exits.get(0).unwrap();
    assert_eq!(exit.value(exit.guilty().unwrap()).unwrap().location, Location::Constant(65_534));
    assert!(exit.frames().next().unwrap().locals().eq((0..65_535).map(Some)));

    let mut draft = exits.draft(0).unwrap();
    draft.value(Location::Dead, Representation::U8, Uncounted).unwrap();
    for state in [0, 1] {
        draft.frame(FrameState(state), 0, iter::repeat_n(Some(0), 32_768), []).unwrap();
    }
    assert_eq!(draft.finish(), Err(too_many("uses of a value")));
}

type Slots = Vec<Option<u16>>;

#[derive(Clone, Debug)]
struct Plan {
    reason: u32,
    values: Vec<Location>,
    frames: Vec<(u32, Slots, Slots)>,
    guilty: Option<u16>,
    return_offset: Option<u32>,
    epilogue: Option<Epilogue>,
    is_finished: bool,
}

fn plan() -> impl Strategy<Value = Plan> {
    let register = || (0..16u16).prop_map(|dwarf| X86_64.register(dwarf).unwrap());
    let location = prop_oneof![
        register().prop_map(Location::Register),
        (register(), any::<i32>()).prop_map(|(base, offset)| Location::Stack(base, offset)),
        (register(), any::<i32>()).prop_map(|(base, offset)| Location::Address(base, offset)),
        (0..1u32 << 30).prop_map(Location::Stored),
        any::<u64>().prop_map(Location::Constant),
        any::<u32>().prop_map(|bits| Location::Constant(bits.into())),
        any::<i32>().prop_map(|bits| Location::Constant(bits as u64)),
        Just(Location::Dead),
    ];
    prop::collection::vec(location, 1..12).prop_flat_map(|values| {
        let slot = || prop::option::of(0..values.len() as u16);
        let slots = || prop::collection::vec(slot(), 0..6);
        let frames = prop::collection::vec((any::<u32>(), slots(), slots()), 0..4);
        let epilogue = (1..4).prop_map(|size| Epilogue::new(X86_64, (RSP, size * 16), -8).unwrap());
        let options = (slot(), prop::option::of(any::<u32>()), prop::option::of(epilogue));
        (any::<u32>(), frames, options, prop::bool::weighted(0.8)).prop_map(
            move |(reason, frames, (guilty, return_offset, epilogue), is_finished)| {
                let values = values.clone();
                Plan { reason, values, frames, guilty, return_offset, epilogue, is_finished }
            },
        )
    })
}

impl Plan {
    fn add_to(&self, exits: &mut Exits<Fake>) -> Result<(), ExitError> {
        let mut draft = exits.draft(self.reason)?;
        for &location in &self.values {
            draft.value(location, Representation::U32, Uncounted)?;
        }
        for (state, (offset, locals, stack)) in (0..).zip(self.frames.clone()) {
            draft.frame(FrameState(state), offset, locals, stack)?;
        }
        self.guilty.map(|value| draft.guilty(value)).transpose()?;
        self.return_offset.map(|offset| draft.return_offset(offset)).transpose()?;
        self.epilogue.iter().for_each(|epilogue| draft.epilogue(epilogue.clone()));
        if self.is_finished { draft.finish().map(drop) } else { Ok(()) }
    }

    fn assert_is(&self, exit: Exit<'_, Fake>) {
        let frames = exit.frames().map(|frame| {
            (frame.bytecode_offset(), frame.locals().collect(), frame.stack().collect())
        });
        let found = Self {
            reason: exit.reason(),
            values: exit.values().map(|value| value.location).collect(),
            frames: frames.collect(),
            guilty: exit.guilty(),
            return_offset: exit.return_offset(),
            epilogue: exit.epilogue().cloned(),
            is_finished: true,
        };
        assert_eq!(format!("{found:?}"), format!("{self:?}"));
        let slots = self.frames.iter().flat_map(|(_, locals, stack)| locals.iter().chain(stack));
        for (number, value) in (0..).zip(exit.values()) {
            let uses = slots.clone().filter(|&&slot| slot == Some(number)).count();
            assert_eq!(usize::from(value.uses), uses);
        }
    }
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn finished_exits_read_back_whatever_was_abandoned_or_refused_between_them(
        plans in prop::collection::vec((plan(), prop::option::of(0..4usize)), 1..12),
    ) {
        let platform = Fake::with_page_size(256);
        let mut exits = Exits::new(&platform);
        let mut added = Vec::new();
        for (plan, failure) in plans {
            failure.into_iter().for_each(|successes| platform.fail_after(successes, 12));
            match plan.add_to(&mut exits) {
                Ok(()) => added.extend(plan.is_finished.then_some(plan)),
                Err(error) => prop_assert!(matches!(error, ExitError::Platform(_))),
            }
            platform.recover();
        }
        prop_assert_eq!(exits.len(), added.len());
        for (exit, plan) in exits.iter().zip(&added) {
            plan.assert_is(exit);
            if let Some(offset) = plan.return_offset {
                prop_assert_eq!(exits.at_return_offset(offset).unwrap().index(), exit.index());
                prop_assert!(exits.at_return_offset(offset ^ 1).is_none());
            }
        }
        drop(exits);
        platform.assert_nothing_held();
    }
}
