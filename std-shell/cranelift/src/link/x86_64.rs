//! x86-64's 32-bit displacements. Each counts from its own end, which the addend allows for.

use cranelift_codegen::binemit::Reloc;

use super::{Fixup, Linker, OUT_OF_REACH, Outcome, displacement};

pub(super) const REACH: u64 = 1 << 31;

/// `jmp [rip + 2]`, and two traps. It changes no register, so it suits every calling convention.
const JUMP: [u8; 8] = [0xff, 0x25, 2, 0, 0, 0, 0xcc, 0xcc];

const FIELD_LEN: u64 = 4;
const CALL: u8 = 0xe8;
const JMP: u8 = 0xe9;
const LEA: u8 = 0x8d;
const MOV: u8 = 0x8b;

/// A call or a jump. Cranelift marks the `lea` of a near symbol the same way.
pub(super) fn branch(linker: &mut Linker<'_>, at: usize, value: u64) -> Outcome {
    if !matches!(linker.bytes[..at], [.., CALL | JMP] | [.., 0x0f, 0x80..=0x8f]) {
        return address(linker, at, value);
    }
    point(linker, at, value).or_else(|_| {
        let veneer = linker.veneer(JUMP, value.wrapping_add(FIELD_LEN));
        point(linker, at, veneer - FIELD_LEN)
    })
}

pub(super) fn address(linker: &mut Linker<'_>, at: usize, value: u64) -> Outcome {
    point(linker, at, value).or_else(|_| {
        match &mut linker.bytes[..at] {
            // A 64-bit `lea` that counts from the instruction pointer.
            [.., 0x48..=0x4f, opcode @ LEA, operands] if *operands & 0xc7 == 0x05 => *opcode = MOV,
            _ => return Err(OUT_OF_REACH),
        }
        table_entry(linker, at, value.wrapping_add(FIELD_LEN), -(FIELD_LEN as i64))
    })
}

pub(super) fn table_entry(linker: &mut Linker<'_>, at: usize, target: u64, addend: i64) -> Outcome {
    let entry = linker.table_entry(JUMP, target);
    point(linker, at, entry.wrapping_add_signed(addend))
}

fn point(linker: &mut Linker<'_>, at: usize, value: u64) -> Outcome {
    linker.set_word(at, displacement(linker.addr(at), value, REACH)? as u32);
    Ok(())
}

/// `jmp [rip + cell]`.
pub(super) const JUMP_THROUGH: (&[u8], &[Fixup]) =
    (&[0xff, 0x25, 0, 0, 0, 0], &[Fixup { offset: 2, kind: Reloc::X86PCRel4, addend: -4 }]);
