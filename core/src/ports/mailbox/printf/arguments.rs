//! Where a device puts the arguments of a variadic call.

use super::PrintfError;
use super::directive::{Amount, Directive, Flags};
use super::field::Style;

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

/// Reads an argument block from its start.
#[derive(Clone, Debug)]
pub(super) struct Arguments<'a> {
    block: &'a [u8],
    packing: Packing,
    offset: usize,
}

impl<'a> Arguments<'a> {
    pub(super) fn new(block: &'a [u8], packing: Packing) -> Self {
        Self { block, packing, offset: 0 }
    }

    /// Takes all that `directive` consumes: its style with the stars filled in, and its value.
    pub(super) fn take(&mut self, directive: &Directive) -> Result<(Style, u64), PrintfError> {
        let mut flags = directive.flags;
        let width = match directive.width {
            Amount::Absent => 0,
            Amount::Written(width) => width,
            Amount::Passed => {
                let width = self.item(4)? as i32;
                if width < 0 {
                    flags |= Flags::LEFT;
                }
                width.unsigned_abs() as usize
            }
        };
        let precision = match directive.precision {
            Amount::Absent => None,
            Amount::Written(precision) => Some(precision),
            Amount::Passed => usize::try_from(self.item(4)? as i32).ok(),
        };
        Ok((Style { flags, width, precision }, self.item(directive.conversion.size())?))
    }

    fn item(&mut self, size: usize) -> Result<u64, PrintfError> {
        self.offset = self.packing.end_of(size, self.offset);
        let item = self.block.get(self.offset - size..self.offset);
        let bytes = item.ok_or(PrintfError::TooFewArguments)?.iter().rev();
        Ok(bytes.fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }
}
