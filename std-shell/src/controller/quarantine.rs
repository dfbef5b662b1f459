//! Keeping the addresses of released slabs from being used again soon, so that a stale one is an
//! error and does not reach another function.
//!
//! jitport's executor does that itself for small slabs. Any other slab goes into this first-in,
//! first-out queue, as freed memory does in AddressSanitizer. There it stays reserved in the
//! executor, and the controller refuses its addresses.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use jitport_core::platform::{Addr, Span};

use crate::os::lock;

/// The most memory that the slabs may hold. That is 4,096 slabs of one small page.
const MAX_COST: usize = 16 << 20;

/// An empty slab holds only address space, which is plentiful, so its cost is divided by this.
const EMPTY_DISCOUNT: usize = 256;

/// Once the cost is over the limit, it is cut to this, so that one message releases many slabs.
const COST_AFTER_EVICTION: usize = MAX_COST - MAX_COST / 16;

#[derive(Default)]
pub(super) struct Quarantine {
    slabs: Mutex<Slabs>,
    /// Lets calls skip the lock while nothing was ever added, as is usual with jitport's executor.
    /// It can be relaxed: an address is stale only for a thread that is ordered after its release.
    was_used: AtomicBool,
}

#[derive(Default)]
struct Slabs {
    by_start: BTreeMap<Addr, Span>,
    /// The start and the cost of each, oldest first.
    by_age: VecDeque<(Addr, usize)>,
    cost: usize,
}

impl Quarantine {
    /// Adds a slab, and returns the starts of the old ones that are to be released now.
    pub(super) fn add(&self, slab: Span, is_empty: bool) -> Vec<Addr> {
        self.was_used.store(true, Ordering::Relaxed);
        let cost = if is_empty { slab.len() / EMPTY_DISCOUNT } else { slab.len() };
        let cost = cost.clamp(4096, COST_AFTER_EVICTION);
        let mut slabs = lock(&self.slabs);
        slabs.by_start.insert(slab.start(), slab);
        slabs.by_age.push_back((slab.start(), cost));
        slabs.cost += cost;
        if slabs.cost > MAX_COST { slabs.evict_down_to(COST_AFTER_EVICTION) } else { Vec::new() }
    }

    /// Gives up all the slabs, and returns their starts.
    pub(super) fn clear(&self) -> Vec<Addr> {
        lock(&self.slabs).evict_down_to(0)
    }

    pub(super) fn was_used(&self) -> bool {
        self.was_used.load(Ordering::Relaxed)
    }

    /// A slab that has any of the `len` bytes from `start` on.
    pub(super) fn find(&self, start: Addr, len: usize) -> Option<Span> {
        let last = Addr::new(start.get().saturating_add(len.checked_sub(1)? as u64));
        let slabs = lock(&self.slabs);
        slabs.by_start.range(..=last).next_back().map(|(_, &it)| it).filter(|it| it.end() > start)
    }
}

impl Slabs {
    fn evict_down_to(&mut self, most: usize) -> Vec<Addr> {
        let mut evicted = Vec::new();
        while let Some((start, cost)) = self.by_age.pop_front_if(|_| self.cost > most) {
            self.cost -= cost;
            self.by_start.remove(&start);
            evicted.push(start);
        }
        evicted
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded::seeded;

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn slabs_are_found_until_they_leave_oldest_first(
            slabs in prop::collection::vec((12..35u32, any::<bool>()), 1..100),
        ) {
            let (quarantine, mut held, mut next) = (Quarantine::default(), VecDeque::new(), 4096);
            for (log_len, is_empty) in slabs {
                let len = 1 << if is_empty { log_len } else { log_len.min(20) };
                let slab = Span::new(Addr::new(next), len).unwrap();
                next = slab.end().get() + 1;
                held.push_back((slab, is_empty));
                for start in quarantine.add(slab, is_empty) {
                    prop_assert_eq!(held.pop_front().unwrap().0.start(), start);
                    prop_assert_eq!(quarantine.find(start, 1), None);
                }
                let last = Addr::new(slab.end().get() - 1);
                let before = Addr::new(slab.start().get() - 1);
                let found = [(last, 1), (before, 2), (before, 1), (slab.end(), 9), (last, 0)];
                let found = found.map(|(start, len)| quarantine.find(start, len));
                prop_assert_eq!(found, [Some(slab), Some(slab), None, None, None]);
                let in_memory = held.iter().filter(|it| !it.1).map(|it| it.0.len());
                prop_assert!(in_memory.sum::<usize>() <= MAX_COST);
            }
            prop_assert!(quarantine.clear().into_iter().eq(held.iter().map(|it| it.0.start())));
        }
    }
}
