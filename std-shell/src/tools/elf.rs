//! The smallest ELF image from which gdb learns a function's name, its lines and how to unwind it.
//!
//! ```text
//! file header | section headers | symbols | .eh_frame | strings | DWARF, if any
//! ```
//!
//! `.text` has an address and no contents: gdb reads the code from the process.

use jitport_core::platform::{PlatformError, Span};
use object::elf::{self, FileHeader64, SectionHeader64, Sym64};
use object::pod::{bytes_of, bytes_of_slice};
use object::{NativeEndian, U16, U32, U64};

type Header = FileHeader64<NativeEndian>;
type Section = SectionHeader64<NativeEndian>;
type Symbol = Sym64<NativeEndian>;

/// This host's architecture, as ELF and jitdump headers name it.
pub(super) const MACHINE: u16 = cfg_select! {
    target_arch = "x86_64" => elf::EM_X86_64,
    target_arch = "aarch64" => elf::EM_AARCH64,
    _ => elf::EM_NONE,
};

/// The start of the string table: the sections' names. The function's name is appended.
const NAMES: &str =
    "\0.text\0.eh_frame\0.symtab\0.strtab\0.debug_abbrev\0.debug_info\0.debug_line\0";
const TEXT_INDEX: u16 = 1;
const STRINGS_INDEX: u16 = 4;
const FIXED_SECTIONS: usize = 5;

/// `name` holds no NUL, and `table` is an `.eh_frame` section or empty. `dwarf` has the names and
/// contents of further sections.
pub(super) fn describing(
    name: &str,
    code: Span,
    table: &[u8],
    dwarf: &[(&str, Vec<u8>)],
) -> Result<Vec<u8>, PlatformError> {
    if MACHINE == elf::EM_NONE {
        let reason = "only x86-64 and AArch64 code can be described";
        return Err(PlatformError::new("registering with gdb", libc::ENOSYS, reason));
    }
    let function = Symbol {
        st_name: U32::new(NativeEndian, NAMES.len() as u32),
        st_info: elf::STB_GLOBAL << 4 | elf::STT_FUNC,
        st_shndx: U16::new(NativeEndian, TEXT_INDEX),
        st_size: word(code.len()),
        ..Symbol::default()
    };
    let symbols = [Symbol::default(), function];
    let symbols = bytes_of_slice(&symbols);
    let strings = format!("{NAMES}{name}\0");

    let count = FIXED_SECTIONS + dwarf.len();
    let symbols_at = size_of::<Header>() + count * size_of::<Section>();
    let table_at = symbols_at + symbols.len();
    let fixed: [Section; FIXED_SECTIONS] = [
        section("", elf::SHT_NULL, 0, 0),
        Section {
            sh_flags: U64::new(NativeEndian, (elf::SHF_ALLOC | elf::SHF_EXECINSTR).into()),
            sh_addr: U64::new(NativeEndian, code.start().get()),
            ..section(".text", elf::SHT_NOBITS, 0, code.len())
        },
        section(".eh_frame", elf::SHT_PROGBITS, table_at, table.len()),
        Section {
            sh_link: U32::new(NativeEndian, STRINGS_INDEX.into()),
            // The index of the first global symbol.
            sh_info: U32::new(NativeEndian, 1),
            sh_entsize: word(size_of::<Symbol>()),
            ..section(".symtab", elf::SHT_SYMTAB, symbols_at, symbols.len())
        },
        section(".strtab", elf::SHT_STRTAB, table_at + table.len(), strings.len()),
    ];
    let (mut sections, mut contents) =
        (fixed.to_vec(), [symbols, table, strings.as_bytes()].concat());
    for (name, bytes) in dwarf {
        sections.push(section(name, elf::SHT_PROGBITS, symbols_at + contents.len(), bytes.len()));
        contents.extend(bytes);
    }
    Ok([bytes_of(&header(count)), bytes_of_slice(&sections), &contents].concat())
}

/// An image that describes nothing.
pub(super) fn empty() -> Vec<u8> {
    describing("", Span::default(), &[], &[]).unwrap_or_default()
}

fn word(value: usize) -> U64<NativeEndian> {
    U64::new(NativeEndian, value as u64)
}

fn section(name: &str, kind: u32, offset: usize, len: usize) -> Section {
    Section {
        sh_name: U32::new(NativeEndian, NAMES.find(name).unwrap_or_default() as u32),
        sh_type: U32::new(NativeEndian, kind),
        sh_flags: word(0),
        sh_addr: word(0),
        sh_offset: word(offset),
        sh_size: word(len),
        sh_link: U32::default(),
        sh_info: U32::default(),
        sh_addralign: word(0),
        sh_entsize: word(0),
    }
}

fn header(sections: usize) -> Header {
    let half = |value: usize| U16::new(NativeEndian, value as u16);
    Header {
        e_ident: elf::Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: if cfg!(target_endian = "little") { elf::ELFDATA2LSB } else { elf::ELFDATA2MSB },
            version: elf::EV_CURRENT,
            os_abi: elf::ELFOSABI_NONE,
            abi_version: 0,
            padding: [0; 7],
        },
        e_type: U16::new(NativeEndian, elf::ET_REL),
        e_machine: U16::new(NativeEndian, MACHINE),
        e_version: U32::new(NativeEndian, elf::EV_CURRENT.into()),
        e_entry: word(0),
        e_phoff: word(0),
        e_shoff: word(size_of::<Header>()),
        e_flags: U32::default(),
        e_ehsize: half(size_of::<Header>()),
        e_phentsize: half(0),
        e_phnum: half(0),
        e_shentsize: half(size_of::<Section>()),
        e_shnum: half(sections),
        e_shstrndx: U16::new(NativeEndian, STRINGS_INDEX),
    }
}
