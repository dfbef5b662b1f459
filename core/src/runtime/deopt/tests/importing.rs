//! Sections that `llc` would not write. Those that it does are in the workspace's `deopt` test.

use std::vec::Vec;

use super::*;
use crate::platform::Addr;

/// A location's kind, size, DWARF register and offset.
type Raw = (u8, u16, u16, i32);

const fn constant(number: i32) -> Raw {
    (4, 8, 0, number)
}

/// A stack map of one function, one constant and one record.
fn section(locations: &[Raw]) -> Vec<u8> {
    let mut bytes = [3u32, 1, 1, 1].map(u32::to_le_bytes).concat();
    bytes.extend([0x1000, 24, 1, 1 << 40, 77].map(u64::to_le_bytes).concat());
    bytes.extend([0x30, (locations.len() as u32) << 16].map(u32::to_le_bytes).concat());
    for &(kind, size, register, offset) in locations {
        bytes.extend([kind.into(), size, register, 0].map(u16::to_le_bytes).concat());
        bytes.extend(offset.to_le_bytes());
    }
    bytes.resize(bytes.len().next_multiple_of(8) + 8, 0);
    bytes
}

fn record(section: &[u8]) -> Record<'_> {
    StackMap::parse(section, X86_64).unwrap().functions().next().unwrap().records().next().unwrap()
}

#[test]
fn a_section_that_is_cut_anywhere_is_refused_and_one_that_goes_on_is_not() {
    let whole = section(&[(5, 8, 0, 0)]);
    for len in 0..whole.len() {
        let refusal = StackMap::parse(&whole[..len], X86_64).unwrap_err();
        assert!(matches!(refusal, StackMapError::Truncated(_)), "{len}: {refusal}");
    }
    let next = section(&[]);
    assert_eq!(StackMap::parse(&[whole, next.clone()].concat(), X86_64).unwrap().rest(), next);
}

#[test]
fn a_section_that_contradicts_itself_is_refused() {
    for (offset, byte, refusal) in [
        (0, 2, StackMapError::Version(2)),
        (7, 0xff, StackMapError::Truncated("functions")),
        (11, 0xff, StackMapError::Truncated("constants")),
        (12, 2, StackMapError::RecordCount { records: 2, claimed: 1 }),
        (64, 6, StackMapError::LocationKind(6)),
        (72, 1, StackMapError::NoSuchConstant { index: 1, constants: 1 }),
    ] {
        let mut bytes = section(&[(5, 8, 0, 0)]);
        bytes[offset] = byte;
        assert_eq!(StackMap::parse(&bytes, X86_64).unwrap_err(), refusal);
    }
}

#[test]
fn deopt_operands_are_as_many_as_the_third_constant_says() {
    let (live, collected) = ((3, 8, 7, 16), (3, 8, 7, 24));
    let bytes = section(&[constant(0), constant(0), constant(1), live, collected]);
    let operands = record(&bytes).deopt_operands().unwrap();
    assert!(operands.map(|operand| operand.location()).eq([Ok(Location::Stack(RSP, 16))]));

    for others in [
        &[constant(0), constant(0)][..],
        &[live, constant(0), constant(0)],
        &[constant(0), constant(0), constant(2), live],
        &[constant(0), constant(0), constant(-1), live],
    ] {
        let refusal = record(&section(others)).deopt_operands().unwrap_err();
        assert_eq!(refusal, StackMapError::NotDeoptimize { id: 77 });
    }
}

#[test]
fn operands_that_cannot_be_recovered_are_refused_and_none_is_imported() {
    let representation = Representation::I64;
    let exits = one_exit(|draft| {
        for (operand, described, refusal) in [
            ((1, 8, 3, 0), 1, ExitError::OperandCount { operands: 2, described: 1 }),
            ((3, 4, 7, 0), 2, ExitError::TooNarrow { representation, size: 4 }),
            ((1, 16, 67, 0), 2, ExitError::NotCaptured(67)),
            ((1, 8, 0, 8), 2, ExitError::PartOfRegister { register: 0, bit: 8 }),
        ] {
            let bytes = section(&[(5, 8, 0, 0), operand]);
            let meanings = &[(representation, Uncounted); 2][..described];
            assert_eq!(draft.import(record(&bytes).operands(), meanings), Err(refusal));
        }
        Ok(())
    });
    assert_eq!(exits.get(0).unwrap().values().len(), 0);
}

/// An `.eh_frame` for 0x20 bytes of x86-64 code at 0x1000, with absolute addresses.
fn eh_frame(instructions: &[u8]) -> Vec<u8> {
    let entry = |body: &[u8]| [&(body.len() as u32).to_le_bytes(), body].concat();
    let common = entry(&[0, 0, 0, 0, 1, 0, 1, 0x78, 16, 0x0c, 7, 8, 0x90, 1]);
    let back = (common.len() as u32 + 4).to_le_bytes();
    let range = [0x1000, 0x20].map(u64::to_le_bytes).concat();
    [common, entry(&[&back[..], &range, instructions].concat())].concat()
}

fn epilogue(section: &[u8], return_address: u64) -> Result<Epilogue, ExitError> {
    Epilogue::from_eh_frame(X86_64, section, Addr::new(0), Addr::new(return_address))
}

#[test]
fn an_epilogue_is_that_of_the_call_and_not_of_what_follows_it() {
    // After 0x10 bytes, the frame grows by a word that holds rbx.
    let section = eh_frame(&[0x50, 0x0e, 16, 0x83, 2]);
    assert_eq!(epilogue(&section, 0x1010), Epilogue::new(X86_64, (RSP, 8), -8));
    let grown = Epilogue::new(X86_64, (RSP, 16), -8).unwrap().restoring(RBX, -16);
    assert_eq!(epilogue(&section, 0x1020), grown);
    for outside in [0x1000, 0x1021] {
        assert_eq!(epilogue(&section, outside), Err(ExitError::NoUnwindInfo(Addr::new(outside))));
    }
}

#[test]
fn a_frame_that_an_epilogue_cannot_undo_is_refused() {
    for (instructions, why) in [
        (&[0x0f, 1, 0x57][..], "it finds the caller's frame with an expression"),
        (&[0x09, 3, 12], "a register is saved elsewhere than on the stack"),
        (&[0x07, 16], "the return address is not on the stack"),
        (&[0x0e], "it is cut short"),
    ] {
        assert_eq!(epilogue(&eh_frame(instructions), 0x1001), Err(ExitError::UnwindTable(why)));
    }
}
