//! What the compiler says about a generator's frames.

use core::ops::Range;

use super::Footer;
use crate::collections::List;
use crate::platform::RuntimePlatform;
use crate::runtime::pool::block_len;
use crate::runtime::{Builder, RuntimeError};

/// A footer is aligned as a stack is.
const ALIGN: u32 = 16;
const LARGEST_SPILL: u32 = 1 << 30;
const WORD: u32 = size_of::<usize>() as u32;

pub(in crate::runtime) struct Blueprint<P: RuntimePlatform> {
    pub(super) spill_len: usize,
    pub(super) block_len: usize,
    pub(super) resume_entry: u32,
    points: List<YieldPoint, P>,
    slots: List<u32, P>,
}

pub(super) struct YieldPoint {
    pub(super) resume: u32,
    pub(super) delegate: Option<u32>,
    slots: Range<usize>,
}

impl<P: RuntimePlatform> Blueprint<P> {
    pub(super) fn point(&self, number: u32) -> Option<&YieldPoint> {
        self.points.get(number as usize)
    }

    pub(super) fn slots_of(&self, point: &YieldPoint) -> &[u32] {
        &self.slots[point.slots.clone()]
    }

    pub(in crate::runtime) fn check(&self, len: usize) -> Result<(), RuntimeError> {
        let points = self.points.iter().map(|point| ("yield point", point.resume));
        match points.chain([("resume entry", self.resume_entry)]).find(|at| at.1 as usize >= len) {
            Some((what, offset)) => Err(RuntimeError::OutsideCode { what, offset, len }),
            None => Ok(()),
        }
    }
}

impl<P: RuntimePlatform> Builder<'_, P> {
    /// Makes it a generator, with no yield point yet, whose code is resumed at `resume_entry`.
    ///
    /// Each frame has a spill area of at least `spill_len` bytes, at most 1 GiB, and then a
    /// [`Footer`]. This gives how far before the footer the spill area starts.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::TooLarge`].
    pub fn generator(&mut self, spill_len: u32, resume_entry: u32) -> Result<u32, RuntimeError> {
        if spill_len > LARGEST_SPILL {
            return Err(RuntimeError::TooLarge("a generator's spill area is over 1 GiB"));
        }
        let (platform, spill_len) =
            (self.runtime.hub.platform(), spill_len.next_multiple_of(ALIGN));
        self.extras()?.generator = Some(Blueprint {
            spill_len: spill_len as usize,
            block_len: block_len(spill_len as usize + size_of::<Footer>()),
            resume_entry,
            points: List::new(platform),
            slots: List::new(platform),
        });
        Ok(spill_len)
    }

    /// Adds a yield point, and gives its number: they count from 0.
    ///
    /// The code goes on at `resume`. While a frame is suspended there, each word of `slots` is zero or
    /// a reference that the frame owns, and `delegate` is the word with what it yields from. Slots are
    /// offsets from the start of the spill area.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::NotAGenerator`], or [`RuntimeError::BadSlot`].
    pub fn yield_point(
        &mut self,
        resume: u32,
        slots: &[u32],
        delegate: Option<u32>,
    ) -> Result<u32, RuntimeError> {
        let generator = self.function.extras.as_mut().and_then(|extras| extras.generator.as_mut());
        let generator = generator.ok_or(RuntimeError::NotAGenerator)?;
        let is_bad =
            |slot: &&u32| !slot.is_multiple_of(WORD) || **slot as usize >= generator.spill_len;
        if let Some(&slot) = slots.iter().chain(&delegate).find(is_bad) {
            return Err(RuntimeError::BadSlot(slot));
        }
        let number = u32::try_from(generator.points.len())
            .map_err(|_| RuntimeError::TooLarge("a generator has over 4 billion yield points"))?;
        let start = generator.slots.len();
        generator.slots.extend_from_slice(slots)?;
        generator.points.push(YieldPoint {
            resume,
            delegate,
            slots: start..start + slots.len(),
        })?;
        Ok(number)
    }
}
