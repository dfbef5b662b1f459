//! A buddy allocator, which divides a device's slabs among small requests.
//!
//! LLVM 20 sends every `malloc` to the host. Its `aligned_alloc` fails unless the block happens to
//! be aligned, and a buddy allocator aligns each block to its own size. The records are kept on the
//! host, which cannot reach the device's memory.

use std::collections::BTreeSet;

use crate::device::backend::SLAB;

/// The alignment of `max_align_t`.
const SMALLEST: u64 = 16;

/// The free blocks, each as its length and its start.
#[derive(Default)]
pub(super) struct Buddies(BTreeSet<(u64, u64)>);

impl Buddies {
    /// The length of the block for a request of `len` bytes, unless it needs whole slabs.
    pub(super) fn block_len(len: u64) -> Option<u64> {
        (len <= SLAB / 2).then(|| len.max(SMALLEST).next_power_of_two())
    }

    /// Takes a block of a [`block_len`](Self::block_len), from a new slab if no free one has room.
    pub(super) fn take<E>(
        &mut self,
        len: u64,
        new_slab: impl FnOnce() -> Result<u64, E>,
    ) -> Result<u64, E> {
        let (mut room, start) = match self.0.range((len, 0)..).next() {
            Some(&block) => block,
            None => (SLAB, new_slab()?),
        };
        self.0.remove(&(room, start));
        while room > len {
            room /= 2;
            self.0.insert((room, start + room));
        }
        Ok(start)
    }

    /// Frees a block. Returns its slab if all of that is now free, and then forgets the slab.
    pub(super) fn put(&mut self, mut start: u64, mut len: u64) -> Option<u64> {
        while self.0.remove(&(len, start ^ len)) {
            (start, len) = (start & !len, 2 * len);
        }
        if len == SLAB {
            return Some(start);
        }
        self.0.insert((len, start));
        None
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
        fn blocks_are_aligned_and_apart_and_a_slab_goes_back_with_its_last(
            steps in vec((any::<bool>(), 0..=SLAB / 2, 0..18), 0..80),
        ) {
            let (mut buddies, mut slabs) = (Buddies::default(), (1..).map(|nth| nth * SLAB));
            let mut held: Vec<(u64, u64)> = Vec::new();
            let frees = vec![(true, 0, 0); steps.len()];
            for (is_free, number, shift) in steps.into_iter().chain(frees) {
                if !is_free {
                    let len = Buddies::block_len(number >> shift).unwrap();
                    let start = buddies.take(len, || slabs.next().ok_or(())).unwrap();
                    assert!(len >= number >> shift && start % len == 0);
                    assert!(held.iter().all(|&(at, room)| at + room <= start || start + len <= at));
                    held.push((start, len));
                } else if !held.is_empty() {
                    let (start, len) = held.swap_remove(number as usize % held.len());
                    let is_last = held.iter().all(|&(other, _)| other / SLAB != start / SLAB);
                    assert_eq!(buddies.put(start, len), is_last.then_some(start / SLAB * SLAB));
                }
            }
            assert!(buddies.0.is_empty());
        }
    }
}
