//! A sorted array in which an insertion or a removal changes few slots.
//!
//! It is a *packed-memory array* (Itai, Konheim and Rodeh, 1981): the values have gaps between
//! them, and where gaps run out or grow long, the smallest enclosing window of fair density is
//! spread out evenly. That changes O(log² n) slots for each operation, amortized. Here a gap repeats
//! its neighbour, so any binary search works on the slots as they are.

use std::ops::Range;

/// The length of the smallest window.
const LEAF: usize = 16;

/// The share of a window's slots that may hold distinct values, in a leaf and in the whole array.
const MOST_DENSE: [f32; 2] = [1.0, 0.7];
const LEAST_DENSE: [f32; 2] = [0.07, 0.3];

pub(super) struct PackedArray<T>(Vec<T>);

impl<T: Copy + Ord> PackedArray<T> {
    pub(super) const fn new() -> Self {
        Self(Vec::new())
    }

    pub(super) fn as_slice(&self) -> &[T] {
        &self.0
    }

    /// Adds a value that is not there, and returns the slots that changed.
    pub(super) fn insert(&mut self, value: T) -> Range<usize> {
        if self.0.last().is_none_or(|&last| last < value) {
            self.0.extend([value; 2]);
            return self.0.len() - 2..self.0.len();
        }
        let at = self.0.partition_point(|&slot| slot < value);
        self.spread_around(at, Some(value))
    }

    /// Removes a value that is there, and returns the slots that changed. The array may shrink.
    pub(super) fn remove(&mut self, value: T) -> Range<usize> {
        let run = self.run_of(value);
        assert!(!run.is_empty());
        if run.end == self.0.len() {
            self.0.truncate(run.start);
            self.give_memory_back();
            return 0..0;
        }
        let neighbour = self.0[run.start.checked_sub(1).unwrap_or(run.end)];
        self.0[run.clone()].fill(neighbour);
        // A long run would make the removal of its value slow.
        let joined = self.run_of(neighbour);
        if joined.len() <= 4 * LEAF {
            return run;
        }
        let window = self.spread_around(joined.start.midpoint(joined.end), None);
        window.start.min(run.start)..window.end.max(run.end).min(self.0.len())
    }

    fn run_of(&self, value: T) -> Range<usize> {
        let start = self.0.partition_point(|&slot| slot < value);
        start..start + self.0[start..].iter().take_while(|&&slot| slot == value).count()
    }

    /// Evens out a window that holds slot `at`: one with room for `added`, or without that, one that
    /// is not too sparse. If there is none, the array gets a new length.
    fn spread_around(&mut self, at: usize, added: Option<T>) -> Range<usize> {
        let len = self.0.len();
        let height = len.div_ceil(LEAF).next_power_of_two().ilog2();
        let fair = (0..=height).find_map(|level| {
            let (size, towards_root) = (LEAF << level, level as f32 / height.max(1) as f32);
            let window = at / size * size..len.min(at / size * size + size);
            let limit = |[leaf, root]: [f32; 2]| {
                window.len() as f32 * (leaf + (root - leaf) * towards_root)
            };
            let count = self.0[window.clone()].chunk_by(T::eq).count();
            let is_fair = match added {
                Some(_) => count < window.len() && (count as f32) < limit(MOST_DENSE),
                None => count as f32 >= limit(LEAST_DENSE),
            };
            is_fair.then_some(window)
        });
        let mut values = self.0[fair.clone().unwrap_or(0..len)].to_vec();
        values.dedup();
        if let Some(added) = added {
            values.insert(values.partition_point(|&value| value < added), added);
        }
        let window = fair.unwrap_or_else(|| {
            self.0.resize(2 * values.len(), values[0]);
            self.give_memory_back();
            0..self.0.len()
        });
        // Slot `i` gets value `i * values / slots`, found here without a division.
        let (mut index, mut remainder) = (0, 0);
        for slot in &mut self.0[window.clone()] {
            *slot = values[index];
            remainder += values.len();
            if remainder >= window.len() {
                (index, remainder) = (index + 1, remainder - window.len());
            }
        }
        window
    }

    fn give_memory_back(&mut self) {
        if self.0.capacity() > 4 * self.0.len() + LEAF {
            self.0.shrink_to(2 * self.0.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;
    use crate::seeded::seeded;

    proptest! {
        #![proptest_config(seeded(60))]

        /// Each step adds or removes a run of values, so that dense and sparse windows both occur.
        #[test]
        fn the_slots_hold_the_values_in_order_and_every_change_is_reported(
            steps in prop::collection::vec((any::<bool>(), 0..400u32, 1..150u32), 1..20),
        ) {
            let (mut slots, mut model, mut mirror) = (PackedArray::new(), BTreeSet::new(), Vec::new());
            for (adds, first, count) in steps {
                for value in first..first + count {
                    let changed = match adds {
                        true if model.insert(value) => slots.insert(value),
                        false if model.remove(&value) => slots.remove(value),
                        _ => continue,
                    };
                    mirror.resize(slots.0.len(), u32::MAX);
                    mirror[changed.clone()].copy_from_slice(&slots.0[changed]);
                    prop_assert_eq!(&mirror, &slots.0);
                }
                prop_assert!(slots.0.chunk_by(u32::eq).map(|run| &run[0]).eq(&model));
            }
        }
    }

    /// The slots that change for each value, as `count` values are added and removed in an order.
    fn changes(count: u64, order: fn(u64, u64) -> u64) -> u64 {
        let (mut slots, values) = (PackedArray::new(), (0..count).map(|index| order(index, count)));
        let added: usize = values.clone().map(|value| slots.insert(value).len()).sum();
        let removed: usize = values.map(|value| slots.remove(value).len()).sum();
        assert!(slots.0.is_empty());
        (added + removed) as u64 / count
    }

    #[test]
    fn ten_times_the_values_at_most_double_the_changes_for_each() {
        let rising = |index, _| index;
        let falling = |index, count| count - index;
        let scattered = |index, count| index * 7919 % count;
        let outwards = |index, count| if index % 2 == 0 { count + index } else { count - index };
        for order in [rising, falling, scattered, outwards] {
            let [few, many] = [10_000, 100_000].map(|count| changes(count, order));
            assert!(many <= 2 * few, "{few} and {many}");
        }
    }
}
