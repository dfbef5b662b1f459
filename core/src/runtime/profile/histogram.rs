//! A histogram of the first few tuples of types seen at one place, kept without a lock.
//!
//! A row has a tuple and a count, and is vacant when its first type is zero. Each row's types are
//! protected by a seqlock: a writer makes the row's version odd while it changes them, and a reader
//! accepts them only if the version was even, and the same, before and after it read them. Unlike
//! in the usual seqlock no one waits or retries, and a busy row is skipped. Counting ignores the
//! version altogether, for speed, so a race may lose a hit or count it for the wrong row.

use core::cmp::Reverse;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::runtime::Key;
use crate::sync::{AtomicU32, AtomicUsize, fence};

/// How many distinct tuples are named.
pub(crate) const ROWS: usize = 4;

/// The most types in a tuple.
pub(super) const MAX_ARITY: usize = 16;

pub(super) type Tuple = heapless::Vec<Key, MAX_ARITY>;

/// All of a histogram but its types, whose number varies.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Counters {
    pub(super) counts: [AtomicU32; ROWS],
    pub(super) overflow: AtomicU32,
    versions: [AtomicU32; ROWS],
}

#[derive(Clone, Copy)]
pub(crate) struct Histogram<'a> {
    counters: &'a Counters,
    /// [`ROWS`] tuples, one after another.
    types: &'a [AtomicUsize],
}

/// A separate load and store, since an atomic addition would cost more than all the rest of
/// recording.
#[inline]
fn add(counter: &AtomicU32, hits: u32) {
    counter.store(counter.load(Relaxed).saturating_add(hits), Relaxed);
}

impl<'a> Histogram<'a> {
    #[inline]
    pub(crate) fn new(counters: &'a Counters, types: &'a [AtomicUsize]) -> Self {
        Self { counters, types }
    }

    /// Counts a hit for `tuple`, in a row of its own if one is vacant.
    pub(crate) fn record(self, tuple: &[Key]) {
        if !self.count_known(tuple) && !(0..ROWS).any(|row| self.claim(row, tuple)) {
            self.count_overflow();
        }
    }

    /// Counts a hit if `tuple`, which is of this histogram's arity, has a row.
    #[inline]
    pub(super) fn count_known(self, tuple: &[Key]) -> bool {
        let mut rows = self.types.chunks_exact(tuple.len()).zip(&self.counters.counts);
        let is_same = |(kept, seen): (&AtomicUsize, &Key)| kept.load(Relaxed) == seen.get();
        let known = rows.find(|(types, _)| types.iter().zip(tuple).all(is_same));
        known.map(|(_, count)| add(count, 1)).is_some()
    }

    #[inline]
    pub(super) fn count_overflow(self) {
        add(&self.counters.overflow, 1);
    }

    pub(super) fn overflow(self) -> u32 {
        self.counters.overflow.load(Relaxed)
    }

    #[inline]
    pub(super) fn vacant_row(self) -> Option<usize> {
        (0..ROWS).find(|&row| self.is_vacant(row))
    }

    /// The row with the fewest hits, and how many that is.
    pub(super) fn coldest_row(self) -> (usize, u32) {
        let hits = |row: usize| (row, self.counters.counts[row].load(Relaxed));
        (1..ROWS).map(hits).fold(hits(0), |best, next| if next.1 < best.1 { next } else { best })
    }

    /// Gives `row` to `tuple`, with one hit, unless it is taken or busy.
    pub(super) fn claim(self, row: usize, tuple: &[Key]) -> bool {
        let version = self.counters.versions[row].load(Acquire);
        self.is_vacant(row)
            && self.rewrite(row, version, || {
                self.counters.counts[row].store(1, Relaxed);
                for (kept, seen) in self.row(row).iter().zip(tuple).rev() {
                    kept.store(seen.get(), Relaxed);
                }
            })
    }

    /// Vacates `row` if its tuple is `unwanted`, and returns that. Its hits become overflow.
    pub(super) fn evict(self, row: usize, unwanted: impl FnOnce(&[Key]) -> bool) -> Option<Tuple> {
        let (version, tuple) = self.read_row(row).filter(|(_, tuple)| unwanted(tuple))?;
        // Losing this race means that another thread is vacating the row.
        self.rewrite(row, version, || {
            self.row(row)[0].store(0, Relaxed);
            add(&self.counters.overflow, self.counters.counts[row].swap(0, Relaxed));
        })
        .then_some(tuple)
    }

    pub(crate) fn forget(self, key: Key) {
        for row in 0..ROWS {
            self.evict(row, |tuple| tuple.contains(&key));
        }
    }

    pub(crate) fn clear(self) {
        for row in 0..ROWS {
            self.evict(row, |_| true);
        }
        self.counters.overflow.store(0, Relaxed);
    }

    pub(crate) fn read(self) -> TypeCounts {
        let mut seen = TypeCounts::default();
        for row in 0..ROWS {
            let Some((_, tuple)) = self.read_row(row) else { continue };
            let hits = self.counters.counts[row].load(Relaxed);
            // Threads that meet a new tuple at once may each claim a row for it.
            match seen.rows.iter_mut().find(|(known, _)| *known == tuple) {
                Some((_, known)) => *known = known.saturating_add(hits),
                None => seen.rows.extend([(tuple, hits)]),
            }
        }
        seen.rows.sort_unstable_by_key(|(_, hits)| Reverse(*hits));
        seen.overflow = self.overflow();
        seen
    }

    #[inline]
    fn row(self, row: usize) -> &'a [AtomicUsize] {
        let arity = self.types.len() / ROWS;
        &self.types[row * arity..][..arity]
    }

    #[inline]
    fn is_vacant(self, row: usize) -> bool {
        self.row(row)[0].load(Relaxed) == 0
    }

    /// The version and tuple of a row that is neither vacant nor busy.
    fn read_row(self, row: usize) -> Option<(u32, Tuple)> {
        let version = &self.counters.versions[row];
        let before = version.load(Acquire);
        let types = self.row(row).iter().map(|kept| Key::new(kept.load(Relaxed)));
        let tuple = types.collect::<Option<Tuple>>()?;
        fence(Acquire);
        (before.is_multiple_of(2) && version.load(Relaxed) == before).then_some((before, tuple))
    }

    /// Runs `change` if the row is still at `seen` and no one else is changing it.
    fn rewrite(self, row: usize, seen: u32, change: impl FnOnce()) -> bool {
        let version = &self.counters.versions[row];
        let is_ours = seen.is_multiple_of(2)
            && version.compare_exchange(seen, seen + 1, Acquire, Relaxed).is_ok();
        if is_ours {
            fence(Release);
            change();
            version.store(seen.wrapping_add(2), Release);
        }
        is_ours
    }
}

/// A copy of what a profile or an exit has counted.
///
/// Each count stops at `u32::MAX`, and threads that count at once may lose hits. Every tuple that
/// is named was really seen.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TypeCounts {
    rows: heapless::Vec<(Tuple, u32), ROWS>,
    overflow: u32,
}

impl TypeCounts {
    /// Up to four tuples of types, each with its hits, the most frequent first.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&[Key], u32)> {
        self.rows.iter().map(|(tuple, hits)| (&tuple[..], *hits))
    }

    /// The hits of tuples that are not named: there was no room, or they were forgotten.
    pub fn overflow(&self) -> u32 {
        self.overflow
    }

    /// All hits, named or not.
    pub fn hits(&self) -> u64 {
        self.iter().map(|(_, hits)| u64::from(hits)).sum::<u64>() + u64::from(self.overflow)
    }
}
