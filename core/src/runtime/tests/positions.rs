use std::string::ToString;

use super::*;

const OUTERMOST: FrameState = FrameState::OUTERMOST;

#[test]
fn every_byte_of_a_function_is_found_and_no_other() {
    let rig = Rig::new();
    for len in [1, 63, 64, 65, 300_000] {
        let code = rig.try_publish("f", len, |_| Ok(())).unwrap().code();
        let lookup = rig.runtime.lookup();
        let offset_at =
            |addr| lookup.at(addr).filter(|at| at.function().code() == code).map(|at| at.offset());
        assert!((0..len as u32).all(|at| offset_at(plus(code.start(), at.into())) == Some(at)));
        assert_eq!(offset_at(Addr::new(code.start().get() - 1)), None);
        assert!(lookup.at(code.end()).is_none());
        assert_eq!(lookup.returning_to(code.end()).unwrap().offset(), len as u32 - 1);
    }
    let (lookup, range) = (rig.runtime.lookup(), rig.runtime.heap().range());
    for addr in [Addr::NULL, Addr::new(u64::MAX), range.end(), plus(range.start(), 1 << 32)] {
        assert!(lookup.at(addr).is_none() && lookup.returning_to(addr).is_none());
    }
}

#[test]
fn an_address_gives_its_inline_chain() {
    let rig = Rig::new();
    let function = rig.publish("f", |builder| {
        builder.key(key(1));
        let middle = builder.inline(OUTERMOST, 10, key(2))?;
        let sibling = builder.inline(OUTERMOST, 14, key(4))?;
        let inner = builder.inline(middle, 20, key(3))?;
        builder.location(4, OUTERMOST, 0)?;
        builder.location(8, inner, u32::MAX)?;
        builder.no_location(12)?;
        builder.location(16, sibling, 30)
    });
    let lookup = rig.runtime.lookup();
    let at = |offset| lookup.at(plus(function.code().start(), offset)).unwrap();
    let chain = |offset| -> Vec<_> {
        at(offset).frames().map(|one| (one.function.unwrap().get(), one.bytecode_offset)).collect()
    };
    assert_eq!((chain(3), chain(7), chain(12)), ([].into(), [(1, 0)].into(), [].into()));
    assert_eq!(chain(8), [(3, u32::MAX), (2, 20), (1, 10)]);
    assert_eq!(chain(99), [(4, 30), (1, 14)]);
    assert_eq!(
        [3, 11, 15].map(|offset| at(offset).bytecode_offset()),
        [None, Some(u32::MAX), None]
    );
    assert_eq!(function.table_bytes(), 4 * 5);
}

#[test]
fn traps_and_safepoints_are_at_exact_addresses() {
    let rig = Rig::new();
    let function = rig.publish("f", |builder| {
        builder.trap(0, 0).and_then(|()| builder.trap(9, u32::MAX))?;
        builder.safepoint(20, &[]).and_then(|()| builder.safepoint(100, &[8, 24]))
    });
    let (lookup, addr) = (rig.runtime.lookup(), |offset| plus(function.code().start(), offset));
    let traps = [0, 1, 9, 10].map(|offset| lookup.at(addr(offset)).unwrap().trap());
    assert_eq!(traps, [Some(0), None, Some(u32::MAX), None]);
    let slots = [19, 20, 21, 100].map(|at| lookup.returning_to(addr(at)).unwrap().safepoint());
    assert_eq!(slots, [None, Some(&[][..]), None, Some(&[8, 24])]);
}

#[test]
fn a_failed_guard_is_counted_and_told() {
    let rig = Rig::new();
    let function = rig.publish("f", |builder| {
        let mut exit = builder.exits().draft(7)?;
        exit.frame(OUTERMOST, 3, [], [])?;
        exit.return_offset(100)?;
        Ok(exit.finish().map(drop)?)
    });
    let lookup = rig.runtime.lookup();
    let index = lookup.returning_to(function.code().end()).unwrap().exit().unwrap().index();
    function.guard_failed(index, None);
    let exit = function.guard_failed(index, Some(key(5))).unwrap();
    assert!(exit.reason() == 7 && exit.offenders().iter().eq([(&[key(5)][..], 1)]));
    assert!(function.guard_failed(1, None).is_none());
    assert_eq!(rig.spy().take_events(), ["f failed exit 0 x1", "f failed exit 0 x2"]);
}

#[test]
fn what_does_not_fit_the_function_is_refused_by_name() {
    let rig = Rig::new();
    let refusal = |describe: fn(&mut Builder<'_, Fake>) -> Result<(), RuntimeError>| {
        rig.try_publish("f", 10, describe).unwrap_err().to_string()
    };
    fn exit_in(
        builder: &mut Builder<'_, Fake>,
        states: &[u16],
        at: u32,
    ) -> Result<(), RuntimeError> {
        (0..2).try_for_each(|_| builder.inline(OUTERMOST, 0, key(1)).map(drop))?;
        let mut exit = builder.exits().draft(0)?;
        states.iter().try_for_each(|&state| exit.frame(FrameState::new(state), 0, [], []))?;
        exit.return_offset(at)?;
        Ok(exit.finish().map(drop)?)
    }
    let outside = |what| format!("the {what} at offset 11 is outside the function's 10 bytes");
    assert_eq!(refusal(|one| one.location(11, OUTERMOST, 0)), outside("location"));
    assert_eq!(refusal(|one| one.safepoint(11, &[])), outside("safepoint"));
    assert_eq!(refusal(|one| exit_in(one, &[0], 11)), outside("exit"));
    assert_eq!(refusal(|one| one.generator(0, 11).map(drop)), outside("resume entry"));
    assert_eq!(
        refusal(|one| one.trap(5, 0).and_then(|()| one.trap(4, 0))),
        "the trap at offset 4 comes after one at 5"
    );
    let no_state = "the function has no frame state 3";
    assert_eq!(refusal(|one| one.location(0, FrameState::new(3), 0)), no_state);
    assert_eq!(refusal(|one| exit_in(one, &[0, 3], 1)), no_state);
    let not_a_chain = "a frame of exit 0 was not inlined into the one before it";
    assert_eq!(refusal(|one| exit_in(one, &[0, 1, 2], 1)), not_a_chain);
    assert_eq!(rig.runtime.heap().stats().blocks, 0);
}

#[test]
fn an_exit_may_have_no_frame() {
    let rig = Rig::new();
    let function = rig.publish("f", |builder| Ok(builder.exits().draft(7)?.finish().map(drop)?));
    assert_eq!(function.guard_failed(0, None).unwrap().frames().len(), 0);
}
