//! The allocator of the memory that is reserved for `malloc` in device code.
//!
//! The driver cannot allocate or free while a kernel runs: it may wait for that kernel, which is
//! waiting for the answer. So slabs come from memory that was allocated beforehand, by first fit.

use std::collections::{BTreeMap, HashMap};
use std::mem;

use crate::device::backend::SLAB;

#[derive(Default)]
pub(super) struct Heap {
    /// Where each of the driver's allocations starts.
    regions: Vec<u64>,
    capacity: u64,
    /// Runs of slabs, from their starts to their lengths.
    free: BTreeMap<u64, u64>,
    live: HashMap<u64, u64>,
}

impl Heap {
    /// How much to ask of the driver, if the heap is smaller than `size`. It includes a slab for
    /// alignment. Some of that is always left at the end, so runs never join across regions.
    pub(super) fn shortfall(&self, size: u64) -> Option<u64> {
        let missing = size.saturating_sub(self.capacity).div_ceil(SLAB);
        (missing > 0).then(|| (missing + 1).saturating_mul(SLAB))
    }

    /// Adds the region that the driver gave for a [`shortfall`](Self::shortfall) of `len`.
    pub(super) fn add(&mut self, start: u64, len: u64) {
        self.regions.push(start);
        self.free.insert(start.next_multiple_of(SLAB), len - SLAB);
        self.capacity += len - SLAB;
    }

    pub(super) fn allocate(&mut self, len: u64) -> Option<u64> {
        let len = len.max(1).checked_next_multiple_of(SLAB)?;
        let (&start, &room) = self.free.iter().find(|&(_, &room)| room >= len)?;
        self.free.remove(&start);
        self.free.extend((room > len).then_some((start + len, room - len)));
        self.live.insert(start, len);
        Some(start)
    }

    /// Fails unless `start` is live.
    pub(super) fn free(&mut self, start: u64) -> Option<()> {
        let mut len = self.live.remove(&start)?;
        len += self.free.remove(&(start + len)).unwrap_or(0);
        match self.free.range_mut(..start).next_back() {
            Some((before, room)) if before + *room == start => *room += len,
            _ => _ = self.free.insert(start, len),
        }
        Some(())
    }

    pub(super) fn is_unused(&self) -> bool {
        self.live.is_empty()
    }

    /// Empties the heap, and returns what to give back to the driver.
    pub(super) fn take_regions(&mut self) -> Vec<u64> {
        mem::take(self).regions
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::seeded::seeded;

    proptest! {
        #![proptest_config(seeded(128))]

        #[test]
        fn a_request_gets_the_first_free_slabs_of_one_region(
            offset in prop_oneof![Just(0), 0..SLAB],
            steps in vec((any::<bool>(), 0..5 * SLAB), 0..60),
        ) {
            // The regions touch, and each has room for eight slabs.
            let (mut heap, first) = (Heap::default(), offset.next_multiple_of(SLAB));
            for nth in 0..2 {
                heap.add(offset + nth * 9 * SLAB, heap.shortfall((nth + 1) * 8 * SLAB - 1).unwrap());
            }
            assert_eq!(heap.shortfall(16 * SLAB), None);
            let mut is_free: Vec<_> = (0..17).map(|slab| slab != 8).collect();
            let mut held: Vec<(usize, usize)> = Vec::new();
            let address = |slab: usize| first + slab as u64 * SLAB;
            for (frees, number) in steps {
                if frees && !held.is_empty() {
                    let (slab, count) = held.swap_remove(number as usize % held.len());
                    assert_eq!([(); 2].map(|()| heap.free(address(slab))), [Some(()), None]);
                    is_free[slab..][..count].fill(true);
                } else {
                    let count = number.div_ceil(SLAB).max(1) as usize;
                    let slab = is_free.windows(count).position(|run| !run.contains(&false));
                    assert_eq!(heap.allocate(number), slab.map(address));
                    if let Some(slab) = slab {
                        is_free[slab..][..count].fill(false);
                        held.push((slab, count));
                    }
                }
                assert_eq!(heap.is_unused(), held.is_empty());
            }
        }
    }
}
