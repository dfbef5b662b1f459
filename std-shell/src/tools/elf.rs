//! The smallest ELF image from which gdb learns a function's name and how to unwind it.
//!
//! ```text
//! file header | section headers | symbols | .eh_frame | strings
//! ```
//!
//! `.text` has an address and no contents: gdb reads the code from the process.

use jitport_core::platform::{PlatformError, Span};

use super::fields::{Fields, MACHINE};
use super::table::UnwindTable;

const HEADER_LEN: u16 = 64;
const SECTION_LEN: u16 = 64;
const SYMBOL_LEN: u64 = 24;

/// The sections' names, which the function's follows.
const NAMES: &str = "\0.text\0.eh_frame\0.symtab\0.strtab\0";
const TEXT_INDEX: u16 = 1;
const STRINGS_INDEX: u16 = 4;
const SECTIONS: u16 = 5;

const PROGBITS: u32 = 1;
const SYMTAB: u32 = 2;
const STRTAB: u32 = 3;
const NOBITS: u32 = 8;
const ALLOC_EXECINSTR: u64 = 0x6;
const GLOBAL_FUNC: u8 = 0x12;

pub(super) fn describing(
    name: &str,
    code: Span,
    table: Option<&UnwindTable>,
) -> Result<Vec<u8>, PlatformError> {
    if MACHINE == libc::EM_NONE {
        let reason = "only x86-64 and AArch64 code can be described";
        return Err(PlatformError::new("registering with gdb", libc::ENOSYS, reason));
    }
    let table = table.map_or(&[][..], UnwindTable::bytes);
    let (start, code_len) = (code.start().get(), code.len() as u64);
    let (symbols_at, symbols_len) = ((HEADER_LEN + SECTIONS * SECTION_LEN).into(), 2 * SYMBOL_LEN);
    let (table_at, table_len) = (symbols_at + symbols_len, table.len() as u64);
    let (strings_at, strings_len) = (table_at + table_len, (NAMES.len() + name.len() + 1) as u64);

    // Name and type; flags, address, offset and size; link and info; alignment and entry size.
    let section = |name, kind, place: [u64; 4], link: [u32; 2], entry_len| {
        let name = NAMES.find(name).unwrap_or_default() as u32;
        Fields::default().u32s(&[name, kind]).u64s(&place).u32s(&link).u64s(&[1, entry_len]).0
    };
    let symbols = [0, 0, symbols_at, symbols_len];
    let sections = [
        vec![0; SECTION_LEN.into()],
        section(".text", NOBITS, [ALLOC_EXECINSTR, start, 0, code_len], [0, 0], 0),
        section(".eh_frame", PROGBITS, [0, 0, table_at, table_len], [0, 0], 0),
        section(".symtab", SYMTAB, symbols, [STRINGS_INDEX.into(), 1], SYMBOL_LEN),
        section(".strtab", STRTAB, [0, 0, strings_at, strings_len], [0, 0], 0),
    ];
    let name_at = NAMES.len() as u32;
    let symbol = Fields::default().u32s(&[name_at]).bytes(&[GLOBAL_FUNC, 0]).u16s(&[TEXT_INDEX]);
    let image = header()
        .bytes(&sections.concat())
        .bytes(&[0; SYMBOL_LEN as usize])
        .bytes(&symbol.u64s(&[0, code_len]).0)
        .bytes(table)
        .bytes(NAMES.as_bytes())
        .text(name.as_bytes());
    Ok(image.0)
}

/// An image that describes nothing.
pub(super) fn empty() -> Vec<u8> {
    describing("", Span::default(), None).unwrap_or_default()
}

fn header() -> Fields {
    let order = if cfg!(target_endian = "little") { libc::ELFDATA2LSB } else { libc::ELFDATA2MSB };
    Fields::default()
        .bytes(b"\x7fELF")
        .bytes(&[libc::ELFCLASS64, order, libc::EV_CURRENT as u8])
        .bytes(&[0; 9])
        .u16s(&[libc::ET_REL, MACHINE])
        .u32s(&[libc::EV_CURRENT])
        .u64s(&[0, 0, HEADER_LEN.into()])
        .u32s(&[0])
        .u16s(&[HEADER_LEN, 0, 0, SECTION_LEN, SECTIONS, STRINGS_INDEX])
}
