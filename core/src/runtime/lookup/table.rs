//! A sorted table from code offsets to numbers, in as few bytes as its largest entries allow.
//!
//! Rows are bit-packed to one width and found by a branchless binary search. Delta encoding, as in
//! DWARF's line tables, would be smaller, but has to be decoded from the start for each look-up.

use core::ptr::NonNull;
use core::slice;

use crate::collections::List;
use crate::platform::{Platform, records};
use crate::runtime::RuntimeError;

/// A table that is being filled.
pub(crate) struct TableBuilder<P: Platform> {
    what: &'static str,
    rows: List<(u32, u64), P>,
}

impl<P: Platform> TableBuilder<P> {
    /// An empty table. Its errors call a row a `what`.
    pub(crate) fn new(platform: &P, what: &'static str) -> Self {
        Self { what, rows: List::new(platform) }
    }

    /// Adds a row, or replaces the last if it has the same offset.
    pub(crate) fn push(&mut self, offset: u32, value: u64) -> Result<(), RuntimeError> {
        match self.rows.last_mut() {
            Some(&mut (previous, _)) if previous > offset => {
                return Err(RuntimeError::OutOfOrder { what: self.what, offset, previous });
            }
            Some(last) if last.0 == offset => last.1 = value,
            _ => self.rows.push((offset, value))?,
        }
        Ok(())
    }

    /// Packs what `encode` makes of each value, for `len` bytes of code.
    pub(crate) fn pack(
        &self,
        len: usize,
        encode: impl Fn(u64) -> u64,
    ) -> Result<OffsetTable<P>, RuntimeError> {
        let mut table = OffsetTable::empty(self.rows.platform());
        let rows = self.rows.iter().map(|&(offset, value)| (offset, encode(value)));
        let shape = Shape::of(self.what, rows.clone(), len)?;
        if shape.bytes() > 0 {
            table.bytes = records::allocate_zeroed(&table.platform, shape.bytes())?;
            table.shape = shape;
            // SAFETY: the block is new, and that long.
            shape.write(rows, unsafe {
                slice::from_raw_parts_mut(table.bytes.as_ptr(), shape.bytes())
            });
        }
        Ok(table)
    }
}

pub(crate) fn bit_width(value: u64) -> u32 {
    u64::BITS - value.leading_zeros()
}

/// There are `len` rows of `stride` bytes, little-endian, each with its offset in its low bits.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shape {
    len: u32,
    stride: u8,
    offset_bits: u8,
}

impl Shape {
    /// The smallest that holds `rows`, for `code_len` bytes of code. Errors call a row a `what`.
    pub(crate) fn of(
        what: &'static str,
        rows: impl Iterator<Item = (u32, u64)>,
        code_len: usize,
    ) -> Result<Self, RuntimeError> {
        let (mut len, mut previous, mut all_values) = (0usize, 0, 0);
        for (offset, value) in rows {
            if offset < previous {
                return Err(RuntimeError::OutOfOrder { what, offset, previous });
            }
            (len, previous, all_values) = (len + 1, offset, all_values | value);
        }
        if previous as usize > code_len {
            return Err(RuntimeError::OutsideCode { what, offset: previous, len: code_len });
        }
        let offset_bits = bit_width(previous.into());
        let stride = (offset_bits + bit_width(all_values)).div_ceil(8).max(1);
        if stride > u64::BITS / 8 {
            return Err(RuntimeError::TooLarge("an entry of an address table needs over 64 bits"));
        }
        let len = u32::try_from(len)
            .map_err(|_| RuntimeError::TooLarge("an address table has over 4 billion entries"))?;
        Ok(Self { len, stride: stride as u8, offset_bits: offset_bits as u8 })
    }

    #[inline]
    pub(crate) fn bytes(self) -> usize {
        self.len as usize * usize::from(self.stride)
    }

    /// Packs the `rows` that it is the shape of.
    pub(crate) fn write(self, rows: impl Iterator<Item = (u32, u64)>, bytes: &mut [u8]) {
        for ((offset, value), to) in rows.zip(bytes.chunks_exact_mut(self.stride.into())) {
            let row = value << self.offset_bits | u64::from(offset);
            to.copy_from_slice(&row.to_le_bytes()[..to.len()]);
        }
    }

    /// The table that was [written](Self::write) to `bytes`.
    #[inline]
    pub(crate) fn read(self, bytes: &[u8]) -> Rows<'_> {
        Rows { bytes, shape: self }
    }
}

/// A table that owns its bytes. A `List` would take twice the room in a function's record.
pub(crate) struct OffsetTable<P: Platform> {
    bytes: NonNull<u8>,
    shape: Shape,
    platform: P,
}

// SAFETY: it owns its bytes, which never change.
unsafe impl<P: Platform> Send for OffsetTable<P> {}
// SAFETY: the same.
unsafe impl<P: Platform> Sync for OffsetTable<P> {}

impl<P: Platform> OffsetTable<P> {
    pub(crate) fn empty(platform: &P) -> Self {
        Self { bytes: NonNull::dangling(), shape: Shape::default(), platform: platform.clone() }
    }

    #[inline]
    pub(crate) fn rows(&self) -> Rows<'_> {
        // SAFETY: it owns that many bytes.
        self.shape.read(unsafe { slice::from_raw_parts(self.bytes.as_ptr(), self.shape.bytes()) })
    }
}

impl<P: Platform> Drop for OffsetTable<P> {
    fn drop(&mut self) {
        if self.shape.bytes() > 0 {
            // SAFETY: `pack` allocated that many.
            unsafe { records::free(&self.platform, self.bytes, self.shape.bytes()) };
        }
    }
}

/// A table to search. Of several rows with one offset, the last counts.
#[derive(Clone, Copy, Default)]
pub(crate) struct Rows<'a> {
    bytes: &'a [u8],
    shape: Shape,
}

impl Rows<'_> {
    #[cfg(test)]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes.len()
    }

    /// The last row that does not start after `offset`.
    #[inline]
    pub(crate) fn at_or_before(&self, offset: u32) -> Option<(u32, u64)> {
        let (mut found, mut rest) = (0, self.shape.len as usize);
        while rest > 1 {
            let half = rest / 2;
            let is_at_or_before = self.row(found + half).0 <= offset;
            found = core::hint::select_unpredictable(is_at_or_before, found + half, found);
            rest -= half;
        }
        (rest == 1).then(|| self.row(found)).filter(|row| row.0 <= offset)
    }

    pub(crate) fn at(&self, offset: u32) -> Option<u64> {
        self.at_or_before(offset).filter(|row| row.0 == offset).map(|row| row.1)
    }

    #[inline]
    fn row(&self, index: usize) -> (u32, u64) {
        let stride = usize::from(self.shape.stride);
        let end = (index + 1) * stride;
        // Load the eight bytes that end with the row. The first rows have too few before them.
        let row = match self.bytes[..end].last_chunk() {
            Some(&word) => u64::from_le_bytes(word) >> (64 - 8 * stride),
            None => {
                self.bytes[end - stride..end].iter().rfold(0, |row, &b| row << 8 | u64::from(b))
            }
        };
        let bits = self.shape.offset_bits;
        ((row & ((1 << bits) - 1)) as u32, row >> bits)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;
    use crate::platform::fake::Fake;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_table_agrees_with_a_map_in_at_most_eight_bytes_a_row(
            rows in prop::collection::vec(any::<(u32, u64)>(), 0..40),
            offset_bits in 1..=31u32,
            value_bits in 1..=33u32,
        ) {
            let narrow = |(offset, value): (u32, u64)| {
                (offset >> (32 - offset_bits), value >> (64 - value_bits))
            };
            let model: BTreeMap<_, _> = rows.into_iter().map(narrow).collect();
            let mut rows = TableBuilder::new(&Fake::with_page_size(4096), "row");
            for (&offset, &value) in &model {
                rows.push(offset, 0).unwrap();
                rows.push(offset, value).unwrap();
            }
            let table = rows.pack(1 << 31, |value| value).unwrap();
            let table = table.rows();
            let stride = (offset_bits + value_bits).div_ceil(8) as usize;
            prop_assert!(stride <= 8 && table.bytes() <= stride * model.len());
            let near = model.keys().flat_map(|&at| [at.saturating_sub(1), at, at + 1]);
            for offset in near.chain([0, u32::MAX]) {
                let expected = model.range(..=offset).next_back().map(|(&at, &value)| (at, value));
                prop_assert_eq!(table.at_or_before(offset), expected);
                prop_assert_eq!(table.at(offset), model.get(&offset).copied());
            }
        }
    }
}
