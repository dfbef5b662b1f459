//! `%s` and `%ls`, whose text lies on the device.

use super::field::{Output, Style};
use super::{PrintfError, before_nul};

/// A GPU's `wchar_t`.
const UNIT: usize = size_of::<u32>();

/// A string to fetch from the device.
///
/// When it is asked for an address, a device sends the bytes from there up to and including the
/// first zero. That is the whole of a `%s`. But each 4-byte character of a `%ls` contains zeros, so
/// it takes up to three requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceString {
    pub(super) address: u64,
    /// If it is wide, the most characters that can be printed.
    pub(super) wide: Option<usize>,
}

impl DeviceString {
    /// Where it starts. This is not null.
    pub fn address(self) -> u64 {
        self.address
    }

    /// The address to ask for next, unless the replies that were `fetched` so far are all of it.
    pub fn rest(self, fetched: &[u8]) -> Option<u64> {
        let (units, part) = fetched.as_chunks::<UNIT>();
        let has_ended = units.len() >= self.wide? || units.last() == Some(&[0; UNIT]);
        let address = self.address.checked_add(fetched.len() as u64);
        address.filter(|_| !has_ended || !part.is_empty())
    }
}

pub(super) fn narrow(output: &mut Output, style: Style, bytes: &[u8]) -> Result<(), PrintfError> {
    let text = before_nul(bytes);
    output.word(style, style.precision.and_then(|longest| text.get(..longest)).unwrap_or(text))
}

/// Prints UTF-8. The width and the precision count bytes, and no character is cut.
pub(super) fn wide(output: &mut Output, style: Style, bytes: &[u8]) -> Result<(), PrintfError> {
    let codes = bytes.as_chunks::<UNIT>().0.iter().map(|&unit| u32::from_le_bytes(unit));
    let longest = style.precision.unwrap_or(usize::MAX);
    let (mut count, mut len) = (0, 0);
    for code in codes.clone().take_while(|&code| code != 0) {
        // The array need not be terminated if the precision ends first, so do not decode further.
        if len == longest {
            break;
        }
        let longer = len + character(code)?.len_utf8();
        if longer > longest {
            break;
        }
        (count, len) = (count + 1, longer);
    }
    output.characters(style, len, codes.take(count).filter_map(char::from_u32))
}

pub(super) fn character(code: u32) -> Result<char, PrintfError> {
    char::from_u32(code).ok_or(PrintfError::NotACharacter(code))
}
