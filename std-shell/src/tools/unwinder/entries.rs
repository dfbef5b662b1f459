//! Finding the functions that an `.eh_frame` section describes, where it lies.

use gimli::{
    BaseAddresses, CieOrFde, CommonInformationEntry, EhFrame, EndianSlice, NativeEndian,
    UnwindSection,
};
use jitport_core::platform::{Addr, Span};

/// One function's entry in a section (FDE). Entries are ordered by their functions' addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Entry {
    pub(super) function: Addr,
    pub(super) address: Addr,
}

const MALFORMED: &str = "it is not an .eh_frame section";

/// The entries of `section`, or none if it cannot be parsed.
pub(super) fn of(section: &[u8]) -> Box<[Entry]> {
    let mut entries = Vec::new();
    let outcome = for_each(section, |function, offset| {
        let address = Addr::from_ptr(&raw const section[offset]);
        entries.push(Entry { function: function.start(), address });
    });
    outcome.map(|()| entries.into()).unwrap_or_default()
}

/// The section at the start of `bytes`, with its terminator, and its functions.
#[cfg(feature = "tools")]
pub(in crate::tools) fn first_section(bytes: &[u8]) -> Result<(&[u8], Vec<Span>), &'static str> {
    let mut rest = bytes;
    loop {
        let (len, body) = rest.split_first_chunk().ok_or("it does not end with four zero bytes")?;
        match u32::from_ne_bytes(*len) {
            0 => break,
            len => rest = body.get(len as usize..).ok_or(MALFORMED)?,
        }
    }
    let (section, mut functions) =
        (&bytes[..bytes.len() - rest.len() + size_of::<u32>()], Vec::new());
    for_each(section, |function, _| functions.push(function)).map(|()| (section, functions))
}

/// Calls `visit` with each function and the offset of its entry.
fn for_each(bytes: &[u8], mut visit: impl FnMut(Span, usize)) -> Result<(), &'static str> {
    let section = EhFrame::new(bytes, NativeEndian);
    let bases = BaseAddresses::default().set_eh_frame(Addr::from_ptr(bytes).get());
    let mut entries = section.entries(&bases);
    while let Some(entry) = entries.next().map_err(|_| MALFORMED)? {
        let CieOrFde::Fde(entry) = entry else { continue };
        let entry = entry.parse(EhFrame::cie_from_offset).map_err(|_| MALFORMED)?;
        check_length(&bytes[entry.offset()..])?;
        check_cie(entry.cie(), bytes)?;
        let len = usize::try_from(entry.len()).map_err(|_| MALFORMED)?;
        let function = Span::new(Addr::new(entry.initial_address()), len).ok_or(MALFORMED)?;
        // A linker leaves one of these for a function that it has dropped.
        if !function.is_empty() && !function.start().is_null() {
            visit(function, entry.offset());
        }
    }
    Ok(())
}

/// Refuses a CIE that gimli accepts but that an unwinder would read differently.
pub(in crate::tools) fn check_cie(
    common: &CommonInformationEntry<EndianSlice<'_, NativeEndian>>,
    section: &[u8],
) -> Result<(), &'static str> {
    const AUGMENTATION_OFFSET: usize = 9;
    let bytes = &section[common.offset()..];
    check_length(bytes)?;
    if !matches!(common.version(), 1 | 3) {
        return Err("its version is neither 1 nor 3");
    }
    let mut letters = bytes[AUGMENTATION_OFFSET..].iter().take_while(|&&letter| letter != 0);
    let Some(encoding) = common.fde_address_encoding() else { return Ok(()) };
    // Of two encodings libgcc takes the first and gimli the last, and libgcc stops looking at `S`.
    let is_unambiguous = letters.find(|letter| matches!(letter, b'R' | b'S')) == Some(&b'R')
        && !letters.any(|&letter| letter == b'R');
    let is_leb = matches!(encoding.format(), gimli::DW_EH_PE_uleb128 | gimli::DW_EH_PE_sleb128);
    if !is_unambiguous || is_leb || encoding.is_indirect() {
        return Err("its addresses are not plain words");
    }
    Ok(())
}

/// libgcc reads the marker of a 64-bit length as a length, and continues 4 GiB further on.
pub(in crate::tools) fn check_length(entry: &[u8]) -> Result<(), &'static str> {
    if entry.starts_with(&[0xff; 4]) { Err("an entry has a 64-bit length") } else { Ok(()) }
}
