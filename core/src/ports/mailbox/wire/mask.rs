//! Sets of lanes.

use core::fmt;

/// Some of a wave's lanes, which are numbered from 0 to 63. It iterates in that order.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Mask(u64);

impl Mask {
    /// The lanes whose bits are set.
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The lanes below `count`.
    #[inline]
    pub const fn first(count: usize) -> Self {
        Self(if count < 64 { (1 << count) - 1 } else { u64::MAX })
    }

    /// One bit for each lane.
    #[inline]
    pub const fn bits(self) -> u64 {
        self.0
    }

    /// Whether `lane` is among them.
    #[inline]
    pub const fn contains(self, lane: usize) -> bool {
        lane < 64 && self.0 >> lane & 1 != 0
    }

    /// How many there are.
    #[inline]
    pub const fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    /// Whether there are none.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl fmt::Debug for Mask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(*self).finish()
    }
}

impl IntoIterator for Mask {
    type Item = usize;
    type IntoIter = MaskIter;

    #[inline]
    fn into_iter(self) -> MaskIter {
        MaskIter(self.0)
    }
}

/// The lanes of a [`Mask`], from the lowest.
#[derive(Clone, Debug)]
pub struct MaskIter(u64);

impl Iterator for MaskIter {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        let lane = self.0.trailing_zeros() as usize;
        self.0 &= self.0.checked_sub(1)?;
        Some(lane)
    }
}
