use core::cell::RefCell;
use core::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::vec::Vec;

use super::*;
use crate::platform::Addr;

const STACK: Addr = Addr::new(0x7000);

fn bytes_of(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

#[test]
fn each_representation_takes_only_its_own_bits() {
    use Representation::*;
    let bits = 0x1111_2222_3333_4444_c004_0000_c020_80fe;
    let mut registers = Registers::default();
    registers.set(XMM1, bits);
    let machine = Stopped::with_stack(&mut registers, STACK, &[]);
    for (representation, expected) in [
        (Object, Value::Object(Key::new(bits as usize))),
        (Bool, Value::Bool(false)),
        (I8, Value::Signed(-2)),
        (I16, Value::Signed(-0x7f02)),
        (I32, Value::Signed(-0x3fdf_7f02)),
        (I64, Value::Signed(-0x3ffb_ffff_3fdf_7f02)),
        (U8, Value::Unsigned(0xfe)),
        (U16, Value::Unsigned(0x80fe)),
        (U32, Value::Unsigned(0xc020_80fe)),
        (U64, Value::Unsigned(0xc004_0000_c020_80fe)),
        (F32, Value::F32(f32::from_bits(0xc020_80fe))),
        (F64, Value::F64(f64::from_bits(0xc004_0000_c020_80fe))),
        (V128, Value::V128(bits)),
    ] {
        let location = Location::Register(XMM1);
        let value = LiveValue { location, representation, ownership: Uncounted, uses: 0 };
        assert_eq!(value.read(&machine), Ok(expected));
    }
}

#[test]
fn a_value_is_read_from_where_it_is_or_the_error_says_what_was_lacking() {
    let outside = |address| Err(ReadError::Memory { address: Addr::new(address), len: 8 });
    let cases = [
        (Location::Register(RBX), Ok(Value::Signed(5))),
        (Location::Stack(RBP, -16), Ok(Value::Signed(10))),
        (Location::Stack(RBP, -8), Ok(Value::Signed(11))),
        (Location::Address(RBP, -8), Ok(Value::Signed(0x7008))),
        (Location::Constant(u64::MAX), Ok(Value::Signed(-1))),
        (Location::Dead, Ok(Value::Dead)),
        (Location::Stack(RBP, -17), outside(0x6fff)),
        (Location::Stack(RBP, -7), outside(0x7009)),
        (Location::Stored(0), Err(ReadError::Stored { offset: 0, len: 8 })),
    ];
    let exits = one_exit(|draft| {
        let mut add = |location| draft.value(location, Representation::I64, Uncounted).map(drop);
        cases.iter().try_for_each(|&(location, _)| add(location))
    });
    let (mut registers, stack) = (Registers::default(), bytes_of(&[10, 11]));
    registers.set(RBX, 5);
    registers.set(RBP, 0x7010);
    let machine = Stopped::with_stack(&mut registers, STACK, &stack);

    let exit = exits.get(0).unwrap();
    assert_eq!(exit.read(&machine).collect::<Vec<_>>(), cases.map(|(_, expected)| expected));
    assert_eq!(exit.read(&stack[..]).next(), Some(Err(ReadError::Register(RBX))));
}

#[test]
fn stored_values_are_given_aligned_offsets_and_read_from_plain_bytes() {
    let mut slot = [0xaa; 20];
    let exits = one_exit(|draft| {
        for (representation, expected_offset, bytes) in [
            (Representation::Bool, 0, &[1][..]),
            (Representation::F64, 8, &2.5f64.to_ne_bytes()),
            (Representation::I32, 16, &(-7i32).to_ne_bytes()),
        ] {
            let offset = draft.stored(representation, Uncounted)?.1 as usize;
            assert_eq!(offset, expected_offset);
            slot[offset..][..bytes.len()].copy_from_slice(bytes);
        }
        Ok(())
    });
    let exit = exits.get(0).unwrap();
    assert_eq!(exit.stored_len(), slot.len());
    let expected = [Value::Bool(true), Value::F64(2.5), Value::Signed(-7)];
    assert!(exit.read(&slot[..]).eq(expected.map(Ok)));
    assert_eq!(exit.read(&slot[..19]).last(), Some(Err(ReadError::Stored { offset: 16, len: 4 })));
}

#[test]
fn each_slot_gets_one_reference_and_nothing_is_released_first() {
    // An object, what the code holds of it, and how many slots it is in.
    let objects = [(1, Owned, 0), (2, Owned, 1), (3, Owned, 3), (4, Borrowed, 0), (5, Borrowed, 2)];
    let objects = objects.into_iter().chain([(6, Uncounted, 2), (0, Owned, 2)]);
    let exits = one_exit(|draft| {
        let mut slots = Vec::new();
        for (_, ownership, uses) in objects.clone() {
            let (number, _) = draft.stored(Representation::Object, ownership)?;
            slots.extend(core::iter::repeat_n(Some(number), uses));
        }
        let (outer, inner) = slots.split_at(2);
        draft.frame(FrameState::OUTERMOST, 0, outer.iter().copied(), [None])?;
        draft.frame(FrameState(1), 0, [], inner.iter().copied())
    });
    let stored: Vec<u8> = objects.flat_map(|(word, ..)| usize::to_ne_bytes(word)).collect();
    let transfer = |stored: &[u8]| {
        let calls = RefCell::new(Vec::new());
        let note = |change, key: Key| calls.borrow_mut().push((key.get(), change));
        let exit = exits.get(0).unwrap();
        let outcome = exit.transfer_references(stored, |key| note(1, key), |key| note(-1, key));
        (outcome.is_ok(), calls.into_inner())
    };
    assert_eq!(transfer(&stored), (true, [(3, 1), (3, 1), (5, 1), (5, 1), (1, -1)].into()));
    assert_eq!(transfer(&stored[..stored.len() - 1]), (false, [].into()));
}

#[test]
fn returning_restores_what_the_function_saved_or_changes_nothing() {
    let epilogue = Epilogue::new(X86_64, (RBP, 16), -8).unwrap();
    let epilogue = epilogue.restoring(RBP, -16).unwrap().restoring(RBX, -24).unwrap();
    for offset in [0, -7, -32_769] {
        let refusal = epilogue.clone().restoring(RBX, offset);
        assert_eq!(refusal, Err(ExitError::SavedOutsideFrame(offset.into())));
    }
    let mut exits = one_exit(|_| Ok(()));
    let mut draft = exits.draft(0).unwrap();
    draft.epilogue(epilogue);
    draft.finish().unwrap();

    let mut before = Registers { general: [9; _], ..Registers::default() };
    before.set(RBP, 0x7008);
    let stack = bytes_of(&[0xb0b, 0xf00, 0x1234]);
    let leave = |index, stack| {
        let mut registers = before.clone();
        let mut machine = Stopped::with_stack(&mut registers, STACK, stack);
        (machine.return_to_caller(exits.get(index).unwrap(), 42), registers)
    };
    let mut caller = Registers { return_address: 0x1234, ..before.clone() };
    (caller.general[0], caller.vector[0]) = (42, [42, 0]);
    (caller.general[3], caller.general[6], caller.general[7]) = (0xb0b, 0xf00, 0x7018);
    assert_eq!(leave(1, &stack), (Ok(()), caller));

    let unreadable = ReadError::Memory { address: Addr::new(0x7010), len: 8 };
    assert_eq!(leave(1, &stack[..16]), (Err(unreadable), before.clone()));
    assert_eq!(leave(0, &stack), (Err(ReadError::NoEpilogue), before.clone()));
}

#[test]
fn failures_and_their_first_types_are_counted_forgotten_and_cleared() {
    let exits = one_exit(|_| Ok(()));
    let exit = exits.get(0).unwrap();
    let counts = [1, 2, 2, 0, 3, 4, 5, 2].map(|word| exit.count_failure(Key::new(word)));
    assert_eq!(counts, [1, 2, 3, 4, 5, 6, 7, 8]);
    let offenders = exit.offenders();
    assert_eq!((offenders.iter().len(), offenders.overflow(), offenders.hits()), (4, 1, 7));
    assert_eq!(offenders.iter().next(), Some((&[key(2)][..], 3)));

    exits.forget(key(2));
    exit.count_failure(Some(key(6)));
    let mut named: Vec<_> = exit.offenders().iter().map(|(types, _)| types[0].get()).collect();
    named.sort_unstable();
    assert_eq!((named, exit.offenders().overflow()), ([1, 3, 4, 6].into(), 4));

    assert_eq!(exit.clear(), 9);
    assert_eq!((exit.failures(), exit.offenders().hits()), (0, 0));
}

#[test]
fn no_two_threads_are_given_one_count_until_it_saturates() {
    let exits = one_exit(|_| Ok(()));
    let exit = exits.get(0).unwrap();
    let fail = || (0..20_000).map(|_| exit.count_failure(Some(key(1)))).collect::<Vec<_>>();
    let mut counts = thread::scope(|scope| {
        [scope.spawn(fail), scope.spawn(fail)].map(|thread| thread.join().unwrap()).concat()
    });
    counts.sort_unstable();
    assert!(counts.into_iter().eq(1..=40_000));

    exit.packed.failures.store(u32::MAX - 1, Relaxed);
    assert_eq!([exit.count_failure(None), exit.count_failure(None)], [u32::MAX; 2]);
}
