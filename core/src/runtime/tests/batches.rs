use proptest::prelude::*;

use super::*;
use crate::memory::heap::HeapError;
use crate::testing::seeded;

impl Rig {
    fn try_batch(&self, len: usize, members: &[Member<'_>]) -> Result<Addr, RuntimeError> {
        let code = self.runtime.heap().publish(&std::vec![7; len])?;
        let start = code.addr();
        self.runtime.publish_batch(code, members).map(|()| start)
    }

    /// "a" at its start, and "b" 16 bytes on.
    fn pair(&self) -> Addr {
        self.try_batch(20, &[Member::new("a", 0, 10), Member::new("b", 16, 4)]).unwrap()
    }

    fn release(&self, function: Addr) {
        // SAFETY: the tests release each function once.
        unsafe { self.runtime.release(function) }.unwrap();
    }

    fn blocks(&self) -> usize {
        self.reclaim();
        self.runtime.heap().stats().blocks
    }
}

/// The gap before a function, its length, its name, and rows for its tables.
type Sketch = (u32, u32, String, BTreeMap<u32, (Option<u32>, u32, Vec<u32>)>);

fn sketch() -> impl Strategy<Value = Sketch> {
    let row = (any::<Option<u32>>(), 0..300u32, prop::collection::vec(any::<u32>(), 0..3));
    (0..70u32, 20..150u32, ".{0,9}", prop::collection::btree_map(1..20u32, row, 0..4))
}

/// All that a look-up says about each byte of the function at `start`.
fn everything_about(rig: &Rig, start: Addr, len: u32) -> Vec<String> {
    let lookup = rig.runtime.lookup();
    let describe = |offset| {
        let at = lookup.at(plus(start, offset)).unwrap();
        let function = at.function();
        assert_eq!(function.code().start(), start);
        let whole = (function.name(), function.code().len(), function.frame_size());
        let frames = Vec::from_iter(at.frames());
        format!(
            "{:?}",
            (whole, at.offset(), frames, at.trap(), at.safepoint(), at.exit().is_some())
        )
    };
    (0..len.into()).map(describe).collect()
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn a_member_is_looked_up_as_a_builders_function_is(
        sketches in prop::collection::vec(sketch(), 1..8),
    ) {
        let rig = Rig::new();
        let tables = Vec::from_iter(sketches.iter().map(|(.., rows)| (
            Vec::from_iter(rows.iter().map(|(&at, row)| (at, row.0))),
            Vec::from_iter(rows.iter().skip(1).map(|(&at, row)| (at, row.1))),
            Vec::from_iter(rows.iter().map(|(&at, row)| (at, &row.2[..]))),
        )));
        let (mut members, mut end) = (Vec::new(), 0);
        for ((gap, len, name, rows), tables) in sketches.iter().zip(&tables) {
            let mut member = Member::new(name, end + gap, *len);
            (member.locations, member.traps, member.safepoints) = (&tables.0, &tables.1, &tables.2);
            member.frame_size = rows.len() as u32;
            member.exception_table = if gap % 2 == 0 { name.as_bytes() } else { &[] };
            members.push(member);
            end += gap + len;
        }
        let start = rig.try_batch(end as usize + 70, &members).unwrap();

        for member in &members {
            let twin = rig.try_publish(member.name, member.len as usize, |builder| {
                builder.frame(member.frame_size, 0);
                member.locations.iter().try_for_each(|&(at, location)| match location {
                    Some(location) => builder.location(at, FrameState::OUTERMOST, location),
                    None => builder.no_location(at),
                })?;
                member.traps.iter().try_for_each(|&(at, code)| builder.trap(at, code))?;
                member.safepoints.iter().try_for_each(|&(at, slots)| builder.safepoint(at, slots))
            });
            let entry = plus(start, member.offset.into());
            prop_assert_eq!(
                everything_about(&rig, entry, member.len),
                everything_about(&rig, twin.unwrap().code().start(), member.len)
            );
            let lookup = rig.runtime.lookup();
            let function = lookup.at(entry).unwrap().function();
            prop_assert_eq!(function.exception_table(), member.exception_table);
        }
        for offset in 0..end + 70 {
            let is_code = members.iter().any(|it| (it.offset..it.offset + it.len).contains(&offset));
            prop_assert_eq!(rig.name_at(plus(start, offset.into())).is_some(), is_code);
        }
    }

    #[test]
    fn a_batch_goes_when_nothing_can_reach_it_and_not_before(
        steps in prop::collection::vec((0..7u8, 0..2usize), 1..30),
    ) {
        let rig = Rig::new();
        let start = rig.pair();
        let entries = [start, plus(start, 16)];
        let (mut is_released, mut holds, mut guard) = ([false; 2], [None, None], None);
        let mut is_pinned = false;
        for (operation, side) in steps {
            let lookup = rig.runtime.lookup();
            match operation {
                0 | 1 if !core::mem::replace(&mut is_released[side], true) => rig.release(entries[side]),
                2 => holds[side] = lookup.at(entries[side]).and_then(|at| at.function().hold()),
                3 => holds[side] = None,
                4 => guard = guard.is_none().then(|| rig.enter()),
                5 => rig.runtime.visit_functions(|_| ()),
                _ => {}
            }
            drop(lookup);
            let is_reachable = is_released != [true; 2] || holds.iter().any(Option::is_some);
            is_pinned = guard.is_some() && (is_pinned || is_reachable);
            let stays = rig.blocks() == 1;
            prop_assert!(stays || !(is_reachable || is_pinned));
            prop_assert!(!stays || is_reachable || guard.is_some());
            let lookup = rig.runtime.lookup();
            let retired = entries.map(|entry| lookup.at(entry).map(|at| at.function().is_retired()));
            prop_assert_eq!(retired, is_released.map(|it| stays.then_some(it)));
            prop_assert_eq!(rig.reclaim(), if stays && is_released == [true; 2] { 2 } else { 0 });
        }
    }
}

#[test]
fn a_visit_reaches_every_member_once() {
    let rig = Rig::new();
    let (held, _) = (rig.pair(), rig.pair());
    let _hold = rig.runtime.lookup().at(held).unwrap().function().hold();
    let mut names = String::new();
    rig.runtime.visit_functions(|function| names += function.name());
    assert_eq!(names, "abab");
}

#[test]
fn a_hold_keeps_its_batch_after_the_runtime_and_the_others_go_with_that() {
    let rig = Rig::new();
    let (_, held) = (rig.pair(), plus(rig.pair(), 16));
    let hold = rig.runtime.lookup().at(held).unwrap().function().hold().unwrap();
    let Rig { runtime, thread, leak_check } = rig;
    drop((thread, runtime));
    assert_eq!((hold.name(), leak_check.fake.read(hold.code())), ("b", std::vec![7; 4]));
    drop(hold);
}

#[test]
fn an_observer_hears_of_every_member_or_of_none() {
    let rig = Rig::observed();
    let members = |second| [Member::new("a", 0, 1), Member::new(second, 1, 2)];
    let start = rig.try_batch(3, &members("b")).unwrap();
    assert_eq!(rig.spy().take_events(), ["list a [7] []", "list b [7, 7] []"]);
    [start, plus(start, 1)].into_iter().for_each(|entry| rig.release(entry));
    assert_eq!(rig.blocks(), 0);
    assert_eq!(rig.spy().take_events(), ["unlist [7]", "unlist [7, 7]"]);

    rig.try_batch(3, &members("refused")).unwrap_err();
    assert_eq!(rig.spy().take_events(), ["list a [7] []", "unlist [7]"]);
    assert_eq!(rig.blocks(), 0);
}

#[test]
fn members_that_do_not_fit_their_code_are_refused() {
    use RuntimeError::{NotCode, OutOfOrder, OutsideCode, TooLarge};
    let rig = Rig::new();
    let refusal = |members: &[Member<'_>]| rig.try_batch(70_000, members).unwrap_err();
    let at = |offset, len| Member::new("f", offset, len);
    assert_eq!([refusal(&[]), refusal(&[at(0, 0)])], [NotCode; 2]);
    assert!(matches!(refusal(&[at(0, 2), at(1, 2)]), OutOfOrder { .. }));
    assert!(matches!(refusal(&[at(1, u32::MAX)]), OutsideCode { .. }));
    assert!(matches!(refusal(&[at(1 << 16, 1)]), TooLarge(_)));
    let most = Vec::from_iter((0..256).map(|offset| at(offset, 1)));
    assert!(matches!(refusal(&most), TooLarge(_)));
    let mut member = at(0, 4);
    member.traps = &[(5, 0)];
    assert!(matches!(refusal(&[member]), OutsideCode { what: "trap", .. }));
    member.traps = &[(2, 0), (1, 0)];
    assert!(matches!(refusal(&[member]), OutOfOrder { what: "trap", .. }));
    assert_eq!(rig.blocks(), 0);

    let start = rig.try_batch(255, &most[..255]).unwrap();
    assert!((0..255).all(|offset| rig.name_at(plus(start, offset)).unwrap() == "f"));
}

#[test]
fn each_platform_call_of_a_batch_can_fail_and_leave_nothing() {
    let name = "long".repeat(20_000);
    for successes in 0.. {
        let rig = Rig::observed();
        rig.fake().fail_after(successes, PlatformError::OUT_OF_MEMORY);
        let outcome = rig.try_batch(9, &[Member::new("a", 0, 1), Member::new(&name, 1, 8)]);
        if rig.fake().recover() {
            assert!(outcome.is_ok() && successes > 2);
            break;
        }
        assert!(matches!(outcome, Ok(_) | Err(RuntimeError::Memory(HeapError::OutOfMemory(_)))));
        assert_eq!(rig.blocks(), usize::from(outcome.is_ok()));
    }
}
