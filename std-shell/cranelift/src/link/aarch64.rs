//! AArch64's branches, and its pairs of `adrp` and an offset in the page.

use cranelift_codegen::binemit::Reloc;

use super::{Fixup, Linker, OUT_OF_REACH, Outcome, displacement};

pub(super) const BRANCH_REACH: u64 = 1 << 27;

/// `adrp` counts whole pages, so what it surely reaches from any byte is one page less.
pub(super) const PAGE_REACH: u64 = ADRP_REACH - PAGE;

const ADRP_REACH: u64 = 1 << 32;
const PAGE: u64 = 4096;

/// `ldr x16, .+8` and `br x16`. The calling standard keeps that register for veneers.
const JUMP: [u8; 8] = [0x50, 0x00, 0x00, 0x58, 0x00, 0x02, 0x1f, 0xd6];

const OPCODE: u32 = 0xffc0_0000;
const ADD: u32 = 0x9100_0000;
const LDR: u32 = 0xf940_0000;

pub(super) fn branch(linker: &mut Linker<'_>, at: usize, value: u64) -> Outcome {
    let from = linker.addr(at);
    let distance = displacement(from, value, BRANCH_REACH)
        .or_else(|_| displacement(from, linker.veneer(JUMP, value), BRANCH_REACH))?;
    if distance % 4 != 0 {
        return Err("its target is not aligned");
    }
    set_field(linker, at, 0, 26, (distance >> 2) as u32);
    Ok(())
}

pub(super) fn page(linker: &mut Linker<'_>, at: usize, value: u64) -> Outcome {
    if is_near(linker, value) {
        point_page(linker, at, value)
    } else {
        table_page(linker, at, value)
    }
}

pub(super) fn offset_in_page(linker: &mut Linker<'_>, at: usize, value: u64) -> Outcome {
    if is_near(linker, value) {
        set_field(linker, at, 10, 12, value as u32);
    } else if linker.word(at) & OPCODE == ADD {
        linker.set_word(at, linker.word(at) & !OPCODE | LDR);
        table_offset(linker, at, value);
    } else {
        return Err(OUT_OF_REACH);
    }
    Ok(())
}

pub(super) fn table_page(linker: &mut Linker<'_>, at: usize, value: u64) -> Outcome {
    let entry = linker.table_entry(JUMP, value);
    point_page(linker, at, entry)
}

pub(super) fn table_offset(linker: &mut Linker<'_>, at: usize, value: u64) {
    let entry = linker.table_entry(JUMP, value);
    set_field(linker, at, 10, 12, (entry % PAGE / 8) as u32);
}

/// Whether `adrp` reaches `value` from anywhere in the function. The two instructions of a pair are
/// relocated separately, and must come to the same answer.
fn is_near(linker: &Linker<'_>, value: u64) -> bool {
    [0, linker.len].iter().all(|&at| displacement(linker.addr(at), value, PAGE_REACH).is_ok())
}

fn point_page(linker: &mut Linker<'_>, at: usize, value: u64) -> Outcome {
    let page_of = |addr: u64| addr - addr % PAGE;
    let pages = displacement(page_of(linker.addr(at)), page_of(value), ADRP_REACH)? / PAGE as i64;
    set_field(linker, at, 29, 2, pages as u32);
    set_field(linker, at, 5, 19, (pages >> 2) as u32);
    Ok(())
}

/// Puts the low `width` bits of `value` at bit `shift` of an instruction.
fn set_field(linker: &mut Linker<'_>, at: usize, shift: u32, width: u32, value: u32) {
    let mask = ((1 << width) - 1) << shift;
    linker.set_word(at, linker.word(at) & !mask | value << shift & mask);
}

/// `adrp x16, cell`, `add x16, x16, :lo12:cell`, `ldar x16, [x16]` and `br x16`.
pub(super) const JUMP_THROUGH: (&[u8], &[Fixup]) = (
    &[0x10, 0, 0, 0x90, 0x10, 0x02, 0, 0x91, 0x10, 0xfe, 0xdf, 0xc8, 0, 0x02, 0x1f, 0xd6],
    &[
        Fixup { offset: 0, kind: Reloc::Aarch64AdrPrelPgHi21, addend: 0 },
        Fixup { offset: 4, kind: Reloc::Aarch64AddAbsLo12Nc, addend: 0 },
    ],
);
