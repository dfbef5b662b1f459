//! `printf` for a device that sends its format and arguments to the host.
//!
//! The host learns from the [`Format`] how long the argument block is, then which strings to fetch,
//! and prints. Nothing here allocates or follows a pointer, and `%n` writes nothing.
//!
//! ```
//! use jitport_core::internal::mailbox::printf::{Format, Packing};
//!
//! let format = Format::new(b"%d %s\0", Packing::Packed);
//! assert_eq!(format.block_len(), 12);
//!
//! let block = [&7u32.to_le_bytes()[..], &0x1000u64.to_le_bytes()].concat();
//! assert!(format.strings(&block).map(|string| string.address()).eq([0x1000]));
//!
//! let mut text = Vec::new();
//! format.print(&block, [&b"seas\0"[..]], 80, |part| text.extend_from_slice(part))?;
//! assert_eq!(text, b"7 seas");
//! # Ok::<(), jitport_core::internal::mailbox::printf::PrintfError>(())
//! ```

mod arguments;
mod directive;
mod field;
mod float;
mod integer;
mod rounding;
mod string;
#[cfg(test)]
mod tests;

use core::ffi::CStr;

pub use arguments::Packing;
use arguments::{Arguments, MOST_NUMBERED};
use directive::{Conversion, Directive, Piece, Pieces, Position};
use field::{Output, Style};
pub use string::DeviceString;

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
    /// A value in a `%lc` or a `%ls` is no character.
    #[error("{0:#x} is not a character")]
    NotACharacter(u32),
    /// The format has a `%1$d` or the like, and does not tell where its arguments lie.
    #[error(
        "a format that numbers one argument must number all, each with one size, \
         from 1 to at most {MOST_NUMBERED} without a gap"
    )]
    Numbering,
}

/// A C format string, from a device with 64-bit pointers.
///
/// It prints as glibc does in the C locale, except that `%lc` and `%ls` give UTF-8, and that what
/// is not a conversion (`%m` among them) is printed as it is written.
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
        match arguments::numbered(self).as_deref() {
            Ok([]) => self.items().fold(0, |offset, (_, size)| self.packing.end_of(size, offset)),
            Ok([.., end]) => usize::from(*end),
            Err(_) => 0,
        }
    }

    /// The strings to fetch: one for each `%s` and `%ls` whose pointer in `block` is not null.
    pub fn strings(self, block: &[u8]) -> impl Iterator<Item = DeviceString> {
        let mut arguments = Arguments::new(self, block).ok();
        self.directives()
            .map_while(move |it| Some((it.conversion, arguments.as_mut()?.take(&it).ok()?)))
            .filter_map(|(conversion, (style, address))| {
                let wide = match conversion {
                    Conversion::String => None,
                    Conversion::WideString => Some(style.precision.unwrap_or(usize::MAX)),
                    _ => return None,
                };
                (address != 0).then_some(DeviceString { address, wide })
            })
    }

    /// Hands the text to `emit`, a part at a time, and returns its length.
    ///
    /// `strings` are the bytes of those that [`strings`](Self::strings) gave, in that
    /// order. Each ends at its first NUL if it has one. No more than `limit` bytes are emitted, nor
    /// more than an `int` can count. After an error, the text before it has been emitted.
    pub fn print<'s>(
        self,
        block: &[u8],
        strings: impl IntoIterator<Item = &'s [u8]>,
        limit: usize,
        mut emit: impl FnMut(&[u8]),
    ) -> Result<usize, PrintfError> {
        let mut arguments = Arguments::new(self, block)?;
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

    fn items(self) -> impl Iterator<Item = (Position, usize)> {
        self.directives().flat_map(Directive::items)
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
    let mut fetched = || strings.next().ok_or(PrintfError::TooFewArguments);
    match directive.conversion {
        Conversion::Signed { bits } => integer::signed(output, style, value, bits),
        Conversion::Unsigned { bits, radix } => {
            integer::unsigned(output, style, value, bits, radix)
        }
        Conversion::Pointer => integer::pointer(output, style, value),
        Conversion::Float(notation) => float::print(output, style, f64::from_bits(value), notation),
        Conversion::Byte => output.word(style, &[value as u8]),
        Conversion::WideCharacter => {
            output.word(style, string::character(value as u32)?.encode_utf8(&mut [0; 4]).as_bytes())
        }
        Conversion::String | Conversion::WideString if value == 0 => {
            let is_cut = style.precision.is_some_and(|longest| longest < NULL.len());
            output.word(style, if is_cut { b"" } else { NULL })
        }
        Conversion::String => string::narrow(output, style, fetched()?),
        Conversion::WideString => string::wide(output, style, fetched()?),
        Conversion::Count => Ok(()),
        Conversion::Percent => output.text(b"%"),
        Conversion::Unknown => output.text(directive.source),
    }
}

/// The C string in `bytes`, which is all of them if there is no NUL.
pub fn before_nul(bytes: &[u8]) -> &[u8] {
    CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes)
}
