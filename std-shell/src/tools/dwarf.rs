//! The least DWARF 4 with which gdb steps through one function by source line.
//!
//! It is a compilation unit with one subprogram, and a line table with one file. Addresses are
//! absolute, so nothing needs relocating.

use gimli::constants as dw;
use jitport_core::platform::Span;

use super::Listing;

const VERSION: [u8; 2] = 4u16.to_ne_bytes();
const ADDRESS_LEN: u8 = size_of::<u64>() as u8;
const UNIT: u8 = 1;
const SUBPROGRAM: u8 = 2;

/// The names and contents of the sections, or none if `listing` has no lines. `name` holds no NUL.
pub(super) fn sections(name: &str, listing: &Listing<'_>) -> Vec<(&'static str, Vec<u8>)> {
    let rows = rows(listing);
    if listing.source_file.is_empty() || rows.is_empty() {
        return Vec::new();
    }
    let file = listing.source_file.replace('\0', r"\0");
    vec![
        (".debug_abbrev", abbreviations()),
        (".debug_info", unit(name, &file, listing.code)),
        (".debug_line", line_table(&file, &rows, listing.code)),
    ]
}

/// Offsets that ascend and lie in the code, each with its line. Code that has no line counts as
/// part of the line before it, and the prologue as part of the first.
fn rows(listing: &Listing<'_>) -> Vec<(u32, u32)> {
    let known = listing.lines.iter().filter_map(|&(offset, line)| Some((offset, line?)));
    let is_valid =
        |&(offset, line): &(u32, u32)| line > 0 && (offset as usize) < listing.code.len();
    let mut rows = Vec::from_iter(known.filter(is_valid));
    rows.sort_by_key(|&(offset, _)| offset);
    rows.dedup_by_key(|&mut (_, line)| line);
    if let Some(&(1.., line)) = rows.first() {
        rows.insert(0, (0, line));
    }
    rows
}

/// The attributes that [`unit`] writes. Each of these codes is under 128, and so takes one byte.
fn abbreviations() -> Vec<u8> {
    let attribute = |name: dw::DwAt, form: dw::DwForm| [name.0 as u8, form.0 as u8];
    let shared = [
        attribute(dw::DW_AT_name, dw::DW_FORM_string),
        attribute(dw::DW_AT_low_pc, dw::DW_FORM_addr),
        attribute(dw::DW_AT_high_pc, dw::DW_FORM_data8),
    ];
    [
        &[UNIT, dw::DW_TAG_compile_unit.0 as u8, dw::DW_CHILDREN_yes.0][..],
        shared.as_flattened(),
        &attribute(dw::DW_AT_stmt_list, dw::DW_FORM_sec_offset),
        &[0, 0],
        &[SUBPROGRAM, dw::DW_TAG_subprogram.0 as u8, dw::DW_CHILDREN_no.0],
        shared.as_flattened(),
        &attribute(dw::DW_AT_external, dw::DW_FORM_flag_present),
        &[0, 0, 0],
    ]
    .concat()
}

fn unit(name: &str, file: &str, code: Span) -> Vec<u8> {
    let (start, len) = (code.start().get().to_ne_bytes(), (code.len() as u64).to_ne_bytes());
    let entry = |kind: u8, name: &str| [&[kind], name.as_bytes(), &[0], &start, &len].concat();
    // The abbreviations and the line table each start their section.
    let offset = &0u32.to_ne_bytes();
    let (unit, subprogram) = (entry(UNIT, file), entry(SUBPROGRAM, name));
    with_length(&[&VERSION, offset, &[ADDRESS_LEN], &unit, offset, &subprogram, &[0]])
}

fn line_table(file: &str, rows: &[(u32, u32)], code: Span) -> Vec<u8> {
    let header = with_length(&[
        // Addresses advance by bytes, an instruction is one operation, and each row is a statement.
        &[1, 1, 1],
        // The line base and range of the special opcodes, which are not used, and the first of them.
        &[0, 1, dw::DW_LNS_advance_line.0 + 1],
        // How many operands the standard opcodes below that take, and then no directories.
        &[0, 1, 1, 0],
        file.as_bytes(),
        // Its terminator, directory, time and length, and the end of the files.
        &[0; 5],
    ]);
    let mut program = vec![0, 1 + ADDRESS_LEN, dw::DW_LNE_set_address.0];
    program.extend(code.start().get().to_ne_bytes());
    let (mut last_offset, mut last_line) = (0, 1);
    for &(offset, line) in rows {
        let (offset, line) = (i64::from(offset), i64::from(line));
        advance(&mut program, dw::DW_LNS_advance_pc, offset - last_offset);
        advance(&mut program, dw::DW_LNS_advance_line, line - last_line);
        program.push(dw::DW_LNS_copy.0);
        (last_offset, last_line) = (offset, line);
    }
    advance(&mut program, dw::DW_LNS_advance_pc, code.len() as i64 - last_offset);
    program.extend([0, 1, dw::DW_LNE_end_sequence.0]);
    with_length(&[&VERSION, &header, &program])
}

/// Appends `opcode` and `by` in signed LEB128, which reads as unsigned too if `by` is not negative.
fn advance(program: &mut Vec<u8>, opcode: dw::DwLns, mut by: i64) {
    program.push(opcode.0);
    while !(-0x40..0x40).contains(&by) {
        program.push(by as u8 | 0x80);
        by >>= 7;
    }
    program.push(by as u8 & 0x7f);
}

fn with_length(parts: &[&[u8]]) -> Vec<u8> {
    let bytes = parts.concat();
    [&(bytes.len() as u32).to_ne_bytes()[..], &bytes].concat()
}

#[cfg(test)]
mod tests {
    use gimli::{DebugLine, DebugLineOffset, NativeEndian};
    use jitport_core::platform::Addr;

    use super::*;

    const START: u64 = 0x7000_0000;

    /// The offset and line of each row, as gimli reads them from the table for 100,000 bytes.
    fn read_back(lines: &[(u32, Option<u32>)]) -> Vec<(u64, u64)> {
        let code = Span::new(Addr::new(START), 100_000).unwrap();
        let sections = sections("f", &Listing::new("f", code, &[]).with_lines("a\0b", lines));
        let Some((_, table)) = sections.last() else { return Vec::new() };
        let table = DebugLine::new(table, NativeEndian);
        let mut rows = table.program(DebugLineOffset(0), ADDRESS_LEN, None, None).unwrap().rows();
        let mut found = Vec::new();
        while let Some((_, row)) = rows.next_row().unwrap() {
            found.push((row.address() - START, row.line().unwrap().get()));
        }
        found
    }

    #[test]
    fn lines_may_jump_far_in_either_direction() {
        let lines = [(4, Some(70_000)), (68, Some(64)), (70, None), (90_000, Some(128))];
        let rows = [(0, 70_000), (4, 70_000), (68, 64), (90_000, 128), (100_000, 128)];
        assert_eq!(read_back(&lines), rows);
    }

    #[test]
    fn rows_are_sorted_and_those_that_say_nothing_are_left_out() {
        let lines = [(9, Some(2)), (0, Some(1)), (3, Some(0)), (5, Some(1)), (100_000, Some(3))];
        assert_eq!(read_back(&lines), [(0, 1), (9, 2), (100_000, 2)]);
        assert_eq!(read_back(&[(0, None)]), []);
    }
}
