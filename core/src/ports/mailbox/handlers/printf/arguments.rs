//! Where a device puts the arguments of a variadic call.

use core::mem;

use super::directive::{Amount, Directive, Flags, Position};
use super::field::Style;
use super::{Format, PrintfError};

/// How the items of an argument block follow each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Packing {
    /// Each is at a multiple of its size, as on NVIDIA's GPUs.
    Aligned,
    /// There are no gaps, as on AMD's.
    Packed,
}

impl Packing {
    /// Where an item of 0, 4 or 8 bytes ends, if the one before it ends at `offset`.
    pub(super) fn end_of(self, size: usize, offset: usize) -> usize {
        let gap = match self {
            Self::Aligned if size > 0 => offset.wrapping_neg() & (size - 1),
            _ => 0,
        };
        offset.saturating_add(gap + size)
    }
}

/// The most arguments of a format that numbers them, as in LLVM's libc on a host.
pub(super) const MOST_NUMBERED: usize = 128;

/// Where the arguments of a format that numbers them end in its block.
type Ends = heapless::Vec<u16, MOST_NUMBERED>;

/// Works out where each argument ends, for a format that numbers them (`%2$d`). The result is empty
/// for any other format.
///
/// Only the format tells the arguments' sizes, so it must name every argument up to the last, and
/// give each only one size.
pub(super) fn numbered(format: Format) -> Result<Ends, PrintfError> {
    let mut ends = Ends::new();
    if !format.text.contains(&b'$') || format.items().all(|(position, _)| position.is_none()) {
        return Ok(ends);
    }
    for (position, size) in format.items() {
        let position = position.ok_or(PrintfError::Numbering)?;
        ends.resize(ends.len().max(position.saturating_add(1)), 0)
            .map_err(|_| PrintfError::Numbering)?;
        if ![0, size as u16].contains(&mem::replace(&mut ends[position], size as u16)) {
            return Err(PrintfError::Numbering);
        }
    }
    let mut offset = 0;
    for size in &mut ends {
        if *size == 0 {
            return Err(PrintfError::Numbering);
        }
        offset = format.packing.end_of(usize::from(*size), offset);
        *size = offset as u16;
    }
    Ok(ends)
}

/// Reads a format's argument block.
#[derive(Clone, Debug)]
pub(super) struct Arguments<'a> {
    block: &'a [u8],
    packing: Packing,
    /// The end of the item that was taken last.
    offset: usize,
    numbered: Ends,
}

impl<'a> Arguments<'a> {
    pub(super) fn new(format: Format, block: &'a [u8]) -> Result<Self, PrintfError> {
        Ok(Self { block, packing: format.packing, offset: 0, numbered: numbered(format)? })
    }

    /// Takes all that `directive` consumes: its style with the stars filled in, and its value.
    pub(super) fn take(&mut self, directive: &Directive) -> Result<(Style, u64), PrintfError> {
        let mut flags = directive.flags;
        let width = match directive.width {
            Amount::Absent => 0,
            Amount::Written(width) => width,
            Amount::Passed(position) => {
                let width = self.item(position, 4)? as i32;
                if width < 0 {
                    flags |= Flags::LEFT;
                }
                width.unsigned_abs() as usize
            }
        };
        let precision = match directive.precision {
            Amount::Absent => None,
            Amount::Written(precision) => Some(precision),
            Amount::Passed(position) => usize::try_from(self.item(position, 4)? as i32).ok(),
        };
        let value = self.item(directive.position, directive.conversion.size())?;
        Ok((Style { flags, width, precision }, value))
    }

    fn item(&mut self, position: Position, size: usize) -> Result<u64, PrintfError> {
        self.offset = match position {
            Some(position) if size > 0 => self.numbered[position].into(),
            _ => self.packing.end_of(size, self.offset),
        };
        let item = self.block.get(self.offset - size..self.offset);
        let bytes = item.ok_or(PrintfError::TooFewArguments)?.iter().rev();
        Ok(bytes.fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }
}
