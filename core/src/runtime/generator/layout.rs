//! The layout of a generator's frames: their size, and a stack map for each yield point.

use core::ops::Range;

use super::frame_cache::block_len;
use crate::collections::List;
use crate::platform::RuntimePlatform;
use crate::runtime::RuntimeError;

const WORD: u32 = size_of::<usize>() as u32;

pub(crate) struct FrameLayout<P: RuntimePlatform> {
    pub(super) spill_len: usize,
    /// What is allocated for a frame: the spill area and the footer, rounded up to a size class.
    pub(super) block_len: usize,
    pub(super) resume_entry: u32,
    points: List<YieldPoint, P>,
    /// The slots of all the yield points, each of which has a range of them.
    slots: List<u32, P>,
}

pub(super) struct YieldPoint {
    pub(super) resume: u32,
    pub(super) delegate: Option<u32>,
    slots: Range<usize>,
}

impl<P: RuntimePlatform> FrameLayout<P> {
    pub(super) fn new(platform: &P, spill_len: usize, resume_entry: u32) -> Self {
        let (points, slots) = (List::new(platform), List::new(platform));
        Self { spill_len, block_len: block_len(spill_len), resume_entry, points, slots }
    }

    /// Gives the new point's number.
    pub(super) fn add_point(
        &mut self,
        resume: u32,
        slots: &[u32],
        delegate: Option<u32>,
    ) -> Result<u32, RuntimeError> {
        let is_bad = |slot: &&u32| !slot.is_multiple_of(WORD) || **slot as usize >= self.spill_len;
        if let Some(&slot) = slots.iter().chain(&delegate).find(is_bad) {
            return Err(RuntimeError::BadSlot(slot));
        }
        let number = u32::try_from(self.points.len())
            .map_err(|_| RuntimeError::TooLarge("a generator has over 4 billion yield points"))?;
        let start = self.slots.len();
        self.slots.extend_from_slice(slots)?;
        self.points.push(YieldPoint { resume, delegate, slots: start..start + slots.len() })?;
        Ok(number)
    }

    pub(super) fn point(&self, number: u32) -> Option<&YieldPoint> {
        self.points.get(number as usize)
    }

    pub(super) fn slots_of(&self, point: &YieldPoint) -> &[u32] {
        &self.slots[point.slots.clone()]
    }

    /// Checks that every offset is within `len` bytes of code.
    pub(crate) fn check(&self, len: usize) -> Result<(), RuntimeError> {
        let points = self.points.iter().map(|point| ("yield point", point.resume));
        match points.chain([("resume entry", self.resume_entry)]).find(|at| at.1 as usize >= len) {
            Some((what, offset)) => Err(RuntimeError::OutsideCode { what, offset, len }),
            None => Ok(()),
        }
    }
}
