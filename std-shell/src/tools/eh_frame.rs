//! A function's `.eh_frame` section, checked and copied.

use std::slice;

use gimli::{
    BaseAddresses, CieOrFde, CommonInformationEntry, EhFrame, EndianSlice, NativeEndian,
    UnwindSection,
};
use jitport_core::platform::{PlatformError, Span};

use super::unwinder::entries::{self, check_length};

const RELATIVE: &str = "its addresses are relative";

/// It is stored in words, for the alignment that unwinders assume, and ends with a zero length.
pub(super) struct UnwindTable(Vec<u64>);

impl UnwindTable {
    /// A copy of `bytes`, unless they describe nothing. An unwinder reads every table on its way to
    /// any frame, so one bad table would break exceptions that never come near its code.
    pub(super) fn checked(bytes: &[u8], code: Span) -> Result<Option<Self>, PlatformError> {
        let mut words = vec![0; (bytes.len() + size_of::<u32>()).div_ceil(size_of::<u64>())];
        for (word, chunk) in words.iter_mut().zip(bytes.chunks(size_of::<u64>())) {
            let mut padded = [0; size_of::<u64>()];
            padded[..chunk.len()].copy_from_slice(chunk);
            *word = u64::from_ne_bytes(padded);
        }
        let functions = count_entries(bytes, code).map_err(|reason| {
            PlatformError::new("registering an unwind table", libc::EINVAL, reason)
        })?;
        Ok((functions > 0).then_some(Self(words)))
    }

    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: words are bytes.
        unsafe { slice::from_raw_parts(self.0.as_ptr().cast(), size_of_val(&*self.0)) }
    }
}

fn count_entries(bytes: &[u8], code: Span) -> Result<usize, &'static str> {
    let explain = |error| match error {
        gimli::Error::PcRelativePointerButSectionBaseIsUndefined => RELATIVE,
        _ => "it is not an .eh_frame section",
    };
    let (section, no_bases) = (EhFrame::new(bytes, NativeEndian), BaseAddresses::default());
    let (mut entries, mut count) = (section.entries(&no_bases), 0);
    while let Some(entry) = entries.next().map_err(explain)? {
        let entry = match entry {
            CieOrFde::Cie(common) => {
                check_cie(&common, bytes)?;
                continue;
            }
            CieOrFde::Fde(entry) => entry.parse(EhFrame::cie_from_offset).map_err(explain)?,
        };
        check_length(&bytes[entry.offset()..])?;
        // An FDE may point to a CIE that lies inside another entry, where this loop does not find it.
        check_cie(entry.cie(), bytes)?;
        let (start, end) = (entry.initial_address(), code.end().get());
        if !(code.start().get()..end).contains(&start) || entry.len() > end - start {
            return Err("it describes addresses outside the function");
        }
        // libgcc's binary search can stop at an empty entry, and miss the one beside it.
        if entry.len() == 0 {
            return Err("it has an entry for no address");
        }
        count += 1;
    }
    Ok(count)
}

/// A copy can hold only absolute addresses.
fn check_cie(
    common: &CommonInformationEntry<EndianSlice<'_, NativeEndian>>,
    section: &[u8],
) -> Result<(), &'static str> {
    entries::check_cie(common, section)?;
    let words = match size_of::<usize>() {
        8 => [gimli::DW_EH_PE_absptr, gimli::DW_EH_PE_udata8, gimli::DW_EH_PE_sdata8],
        _ => [gimli::DW_EH_PE_absptr, gimli::DW_EH_PE_udata4, gimli::DW_EH_PE_sdata4],
    };
    match common.fde_address_encoding() {
        Some(encoding) if encoding.application() == gimli::DW_EH_PE_pcrel => Err(RELATIVE),
        Some(encoding) if !words.contains(&encoding) => Err("its addresses are not plain words"),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use jitport_core::platform::Addr;
    use proptest::prelude::*;

    use super::*;
    use crate::seeded::seeded;

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn a_damaged_table_is_refused_or_copied_and_terminated(
            damage in prop::collection::vec((0..40usize, any::<u8>()), 0..3),
            len in prop_oneof![Just(40), 0..40usize],
        ) {
            let mut bytes = [12, 0, 0x7801_0001, 16, 20, 20, 0x1000, 0, 8, 0].map(u32::to_le_bytes);
            let bytes = bytes.as_flattened_mut();
            damage.iter().for_each(|&(at, byte)| bytes[at] = byte);
            let code = Span::new(Addr::new(0x1000), 8).unwrap();
            match UnwindTable::checked(&bytes[..len], code) {
                Ok(Some(table)) => {
                    prop_assert!(table.bytes().starts_with(&[&bytes[..len], &[0; 4]].concat()));
                }
                _ => prop_assert!(len < 40 || !damage.is_empty()),
            }
        }
    }
}
