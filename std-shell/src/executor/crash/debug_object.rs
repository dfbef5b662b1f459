//! Reading the ELF images that a controller registers for debuggers.
//!
//! An image is the object file with each section's address filled in. Its symbols are still
//! relative to their sections, and its DWARF is not yet relocated.

use std::borrow::Cow;

use gimli::{DwarfSections, EndianSlice, NativeEndian, SectionId};
use jitport_core::platform::Addr;
use object::{
    File, Object, ObjectSection, ObjectSymbol, RelocationKind, RelocationTarget, Symbol, SymbolKind,
};

use super::symbols::demangled;
use crate::StackFrame;
use crate::executor::services::debugger::find_in_images;

/// Adds the function, file and line of the instruction at `inside`, as far as an image has them.
pub(super) fn describe(mut frame: StackFrame, inside: Addr) -> StackFrame {
    let found = find_in_images(|image| {
        let image = File::parse(image).ok()?;
        let (symbol, start) = function_at(&image, inside.get())?;
        Some(((demangled(symbol), start), source_at(&image, inside.get())))
    });
    let (function, source) = found.unzip();
    (frame.function, frame.source) = (function, source.flatten());
    frame
}

fn address_of(image: &File<'_>, symbol: &Symbol<'_, '_>) -> Option<u64> {
    let section = image.section_by_index(symbol.section_index()?).ok()?;
    // Only loaded sections have addresses; an offset into a debug section stays an offset.
    let is_debug = section.name().is_ok_and(|name| name.starts_with(".debug"));
    symbol.address().checked_add(if is_debug { 0 } else { section.address() })
}

fn function_at<'a>(image: &File<'a>, pc: u64) -> Option<(&'a [u8], Addr)> {
    image.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text).find_map(|symbol| {
        let start =
            address_of(image, &symbol).filter(|&start| pc.wrapping_sub(start) < symbol.size())?;
        Some((symbol.name_bytes().ok()?, Addr::new(start)))
    })
}

fn source_at(image: &File<'_>, pc: u64) -> Option<(String, u32)> {
    let load = |id: SectionId| Ok::<_, ()>(relocated(image, id.name()).unwrap_or_default());
    let sections = DwarfSections::load(load).ok()?;
    let dwarf = sections.borrow(|bytes| EndianSlice::new(bytes, NativeEndian));
    let lines = addr2line::Context::from_dwarf(dwarf).ok()?;
    let location = lines.find_location(pc).ok()??;
    Some((location.file?.to_owned(), location.line?))
}

fn relocated<'a>(image: &File<'a>, name: &str) -> Option<Cow<'a, [u8]>> {
    let section = image.section_by_name(name)?;
    let mut bytes = Cow::from(section.data().ok()?);
    for (offset, relocation) in section.relocations() {
        if relocation.kind() == RelocationKind::Absolute
            && let RelocationTarget::Symbol(index) = relocation.target()
            && let Some(target) = address_of(image, &image.symbol_by_index(index).ok()?)
        {
            let value = target.wrapping_add_signed(relocation.addend()).to_le_bytes();
            let value = value.get(..usize::from(relocation.size() / 8))?;
            let place = bytes.to_mut().get_mut(usize::try_from(offset).ok()?..)?;
            place.get_mut(..value.len())?.copy_from_slice(value);
        }
    }
    Some(bytes)
}
