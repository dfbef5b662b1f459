//! `printf` for a device that sends its format and arguments to the host.
//!
//! The host learns from the [`Format`] how long the argument block is, then which strings to fetch,
//! and prints. Nothing here allocates or follows a pointer, and `%n` writes nothing.
//!
//! ```
//! use jitport_core::ports::mailbox::printf::{Format, Packing};
//!
//! let format = Format::new(b"%d %s\0", Packing::Packed);
//! assert_eq!(format.block_len(), 12);
//!
//! let block = [&7u32.to_le_bytes()[..], &0x1000u64.to_le_bytes()].concat();
//! assert!(format.strings(&block).eq([0x1000]));
//!
//! let mut text = Vec::new();
//! format.print(&block, [&b"seas\0"[..]], 80, |part| text.extend_from_slice(part))?;
//! assert_eq!(text, b"7 seas");
//! # Ok::<(), jitport_core::ports::mailbox::printf::PrintfError>(())
//! ```

mod arguments;
mod directive;
mod field;
mod float;
mod integer;
mod rounding;
#[cfg(test)]
mod tests;

use core::ffi::CStr;

use arguments::Arguments;
pub use arguments::Packing;
use directive::{Amount, Conversion, Directive, Piece, Pieces};
use field::{Output, Style};

/// Why a format could not be printed to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PrintfError {
    /// The argument block ends too soon, or a string is missing.
    #[error("the format has more conversions than arguments")]
    TooFewArguments,
    /// The text would be longer than `limit` bytes.
    #[error("the text is longer than the limit of {limit} bytes")]
    TooLong {
        /// The limit in force.
        limit: usize,
    },
    /// The value of a `%lc` is no character.
    #[error("the value of %lc, {0:#x}, is not a character")]
    NotACharacter(u32),
    /// The format has a `%ls`. A device sends strings only up to their first zero byte.
    #[error("wide strings (%ls) cannot be fetched from a device")]
    WideString,
}

/// A C format string, from a device with 64-bit pointers.
///
/// It prints as glibc does in the C locale, except that `%lc` gives UTF-8, and that what is not a
/// conversion (`%m` and `%1$d` among them) is printed as it is written.
#[derive(Clone, Copy, Debug)]
pub struct Format<'a> {
    text: &'a [u8],
    packing: Packing,
}

impl<'a> Format<'a> {
    /// The format in `text`, which ends at its first NUL if it has one.
    pub fn new(text: &'a [u8], packing: Packing) -> Self {
        Self { text: before_nul(text), packing }
    }

    /// The bytes of arguments that the format consumes.
    pub fn block_len(self) -> usize {
        let star = |amount| if amount == Amount::Passed { 4 } else { 0 };
        self.directives().fold(0, |offset, it| {
            let sizes = [star(it.width), star(it.precision), it.conversion.size()];
            sizes.into_iter().fold(offset, |offset, size| self.packing.end_of(size, offset))
        })
    }

    /// The device's addresses of the strings to fetch: each `%s` in `block` that is not null.
    pub fn strings(self, block: &[u8]) -> impl Iterator<Item = u64> {
        let mut arguments = Arguments::new(block, self.packing);
        self.directives()
            .map_while(move |it| Some((it.conversion, arguments.take(&it).ok()?.1)))
            .filter(|&(conversion, address)| conversion == Conversion::String && address != 0)
            .map(|(_, address)| address)
    }

    /// Hands the text to `emit`, a part at a time, and returns its length.
    ///
    /// `strings` are what lies at the addresses that [`strings`](Self::strings) gave, in that
    /// order. Each ends at its first NUL if it has one. No more than `limit` bytes are emitted, nor
    /// more than an `int` can count. After an error, the text before it has been emitted.
    pub fn print<'s>(
        self,
        block: &[u8],
        strings: impl IntoIterator<Item = &'s [u8]>,
        limit: usize,
        mut emit: impl FnMut(&[u8]),
    ) -> Result<usize, PrintfError> {
        let mut arguments = Arguments::new(block, self.packing);
        let mut strings = strings.into_iter();
        let mut output = Output::new(limit, &mut emit);
        for piece in Pieces(self.text) {
            match piece {
                Piece::Text(text) => output.text(text)?,
                Piece::Directive(directive) => {
                    let (style, value) = arguments.take(&directive)?;
                    convert(&mut output, &directive, style, value, &mut strings)?;
                }
            }
        }
        Ok(output.written())
    }

    fn directives(self) -> impl Iterator<Item = Directive<'a>> {
        Pieces(self.text).filter_map(|piece| match piece {
            Piece::Directive(directive) => Some(directive),
            Piece::Text(_) => None,
        })
    }
}

fn convert(
    output: &mut Output,
    directive: &Directive,
    style: Style,
    value: u64,
    strings: &mut dyn Iterator<Item = &[u8]>,
) -> Result<(), PrintfError> {
    const NULL: &[u8] = b"(null)";
    let longest = style.precision.unwrap_or(usize::MAX);
    match directive.conversion {
        Conversion::Signed { bits } => integer::signed(output, style, value, bits),
        Conversion::Unsigned { bits, radix } => {
            integer::unsigned(output, style, value, bits, radix)
        }
        Conversion::Pointer => integer::pointer(output, style, value),
        Conversion::Float(notation) => float::print(output, style, f64::from_bits(value), notation),
        Conversion::Byte => output.word(style, &[value as u8]),
        Conversion::WideCharacter => {
            let code = value as u32;
            let character = char::from_u32(code).ok_or(PrintfError::NotACharacter(code))?;
            output.word(style, character.encode_utf8(&mut [0; 4]).as_bytes())
        }
        Conversion::String if value == 0 => {
            output.word(style, if longest < NULL.len() { b"" } else { NULL })
        }
        Conversion::String => {
            let string = before_nul(strings.next().ok_or(PrintfError::TooFewArguments)?);
            output.word(style, string.get(..longest).unwrap_or(string))
        }
        Conversion::WideString => Err(PrintfError::WideString),
        Conversion::Count => Ok(()),
        Conversion::Percent => output.text(b"%"),
        Conversion::Unknown => output.text(directive.source),
    }
}

fn before_nul(bytes: &[u8]) -> &[u8] {
    CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes)
}
