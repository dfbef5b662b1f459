//! From an address to its function, in two loads.
//!
//! Each granule of the heap has a word: the address of the record of the function that is there,
//! and in the low bits the last byte of the granule that is its code. Words come in leaves, which
//! are made when they are first needed and then kept.
//!
//! A look-up counts itself in one of two counters, by the parity of a phase. The phase advances when
//! the other counter is seen to be zero, so two advances outlast every look-up from before them.
//!
//! A fork strands the counts of the threads that it leaves behind. So the high half of a counter
//! names the generation that it counts for, and to any other it reads as zero.

use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::collections::{Apart, List};
use crate::memory::heap::GRANULE;
use crate::platform::{Addr, PlatformError, RuntimePlatform, Span, records};
use crate::sync::{AtomicPtr, AtomicUsize};

const LEAF_WORDS: usize = if cfg!(loom) { 16 } else { 4096 };

/// Tests leave the generation no more bits than a 32-bit host does.
const COUNT_BITS: u32 = if cfg!(test) { usize::BITS - 16 } else { usize::BITS / 2 };
/// The most look-ups in one counter. It leaves room for those that are about to be refused.
const MOST_LOOKUPS: usize = 1 << (COUNT_BITS - 1);

/// What a counter holds when it counts no look-up of `generation`. High bits may be lost, so a far
/// ancestor's count can pass for its own, which only holds reclamation up.
#[inline]
fn idle(generation: u32) -> usize {
    (generation as usize) << COUNT_BITS
}

/// How many look-ups a counter's `word` counts, unless it is of another generation than `idle`.
#[inline]
fn counted(word: usize, idle: usize) -> Option<usize> {
    Some(word ^ idle).filter(|count| count >> COUNT_BITS == 0)
}

type Leaf<F> = [AtomicPtr<F>; LEAF_WORDS];

pub(super) struct Index<F, P: RuntimePlatform> {
    range: Span,
    leaves: List<AtomicPtr<Leaf<F>>, P>,
    /// It changes under the runtime's lock.
    phase: Apart<AtomicUsize>,
    counts: Apart<[AtomicUsize; 2]>,
}

impl<F, P: RuntimePlatform> Index<F, P> {
    pub(super) fn new(platform: &P, range: Span) -> Result<Self, PlatformError> {
        const { assert!(align_of::<F>() >= GRANULE) };
        let leaves = range.len().div_ceil(LEAF_WORDS * GRANULE);
        let leaves = List::from_fn(platform, leaves, |_| AtomicPtr::new(ptr::null_mut()))?;
        let counts = Apart([idle(platform.generation()); 2].map(AtomicUsize::new));
        Ok(Self { range, leaves, phase: Apart(AtomicUsize::new(0)), counts })
    }

    /// Makes the leaves for `code`, which is in the heap and not empty.
    pub(super) fn prepare(&self, code: Span) -> Result<(), PlatformError> {
        let first = self.offset_of(code.start());
        let [first, last] = [first, first + code.len() - 1].map(|at| at / (LEAF_WORDS * GRANULE));
        for slot in self.leaves[first..=last].iter().filter(|slot| slot.load(Acquire).is_null()) {
            let leaf = records::allocate(self.leaves.platform(), size_of::<Leaf<F>>())?;
            let words = leaf.cast::<AtomicPtr<F>>();
            // SAFETY: the block is new and fits a leaf. If another thread was first, it stays unseen.
            unsafe {
                (0..LEAF_WORDS).for_each(|at| words.add(at).write(AtomicPtr::new(ptr::null_mut())));
                let (none, leaf) = (ptr::null_mut(), leaf.cast());
                if slot.compare_exchange(none, leaf.as_ptr(), AcqRel, Acquire).is_err() {
                    self.free(leaf);
                }
            }
        }
        Ok(())
    }

    /// Lists a function that was [prepared](Self::prepare) for. It must be removed before it goes.
    pub(super) fn insert(&self, function: &F, code: Span) {
        let record = ptr::from_ref(function).cast_mut();
        self.fill(code, |last| record.map_addr(|addr| addr | last));
    }

    pub(super) fn remove(&self, code: Span) {
        self.fill(code, |_| ptr::null_mut());
    }

    /// Starts a look-up.
    #[inline]
    pub(super) fn read(&self) -> Reader<'_, F, P> {
        let generation = self.generation();
        let (count, idle) = (&self.counts[self.phase() % 2], idle(generation));
        let others = counted(count.fetch_add(1, Acquire), idle)
            .unwrap_or_else(|| count_after_fork(count, idle));
        let reader = Reader { index: self, count, generation };
        assert!(others < MOST_LOOKUPS, "too many look-ups were leaked");
        reader
    }

    pub(super) fn phase(&self) -> usize {
        self.phase.load(Relaxed)
    }

    /// Whether every look-up that began by `phase` has ended.
    pub(super) fn is_past(&self, phase: usize) -> bool {
        self.phase().wrapping_sub(phase) >= 2
    }

    /// Advances the phase as far as look-ups allow and is of use. The caller holds the lock.
    pub(super) fn wait_out_lookups(&self) {
        let idle = idle(self.generation());
        for _ in 0..2 {
            let next = self.phase().wrapping_add(1);
            // An update, so that a look-up which it misses is ordered after it, and sees the removals.
            if counted(self.counts[next % 2].fetch_add(0, AcqRel), idle).unwrap_or(0) == 0 {
                self.phase.store(next, Relaxed);
            }
        }
    }

    #[inline]
    fn generation(&self) -> u32 {
        self.leaves.platform().generation()
    }

    /// Gives each granule of `code` the word for the last byte that is used of it.
    fn fill(&self, code: Span, word: impl Fn(usize) -> *mut F) {
        let start = self.offset_of(code.start());
        for offset in (0..code.len()).step_by(GRANULE) {
            let last = (code.len() - offset).min(GRANULE) - 1;
            self.word(start + offset).expect("the leaf was prepared").store(word(last), Release);
        }
    }

    /// Past the end of the range for any address outside it.
    #[inline]
    fn offset_of(&self, addr: Addr) -> usize {
        usize::try_from(addr.get().wrapping_sub(self.range.start().get())).unwrap_or(usize::MAX)
    }

    #[inline]
    fn word(&self, offset: usize) -> Option<&AtomicPtr<F>> {
        let granule = offset / GRANULE;
        // SAFETY: a leaf lives as long as the index.
        let leaf = unsafe { self.leaves.get(granule / LEAF_WORDS)?.load(Acquire).as_ref() }?;
        Some(&leaf[granule % LEAF_WORDS])
    }

    /// # Safety
    ///
    /// `prepare` made `leaf`, and nothing uses it.
    unsafe fn free(&self, leaf: NonNull<Leaf<F>>) {
        // SAFETY: the caller's promise.
        unsafe { records::free(self.leaves.platform(), leaf.cast(), size_of::<Leaf<F>>()) }
    }
}

impl<F, P: RuntimePlatform> Drop for Index<F, P> {
    fn drop(&mut self) {
        for leaf in self.leaves.iter().filter_map(|slot| NonNull::new(slot.load(Acquire))) {
            // SAFETY: nothing uses an index that is dropped.
            unsafe { self.free(leaf) };
        }
    }
}

/// Takes `count` over from an ancestor, unless another look-up just has, and adds one to it.
#[cold]
fn count_after_fork(count: &AtomicUsize, idle: usize) -> usize {
    let take_over = |word| counted(word, idle).is_none().then_some(idle);
    let _ = count.fetch_update(Relaxed, Relaxed, take_over);
    count.fetch_add(1, Acquire) ^ idle
}

/// A look-up that is counted.
pub(super) struct Reader<'index, F, P: RuntimePlatform> {
    index: &'index Index<F, P>,
    count: &'index AtomicUsize,
    /// All of it, so that no descendant takes this look-up off a count of its own.
    generation: u32,
}

impl<F, P: RuntimePlatform> Reader<'_, F, P> {
    /// The function that has code at `addr`.
    #[inline]
    pub(super) fn find(&self, addr: Addr) -> Option<&F> {
        let offset = self.index.offset_of(addr);
        let word = self.index.word(offset)?.load(Acquire);
        if offset % GRANULE > word.addr() % GRANULE {
            return None;
        }
        // SAFETY: a function that is in the index outlives every look-up that can find it (R4).
        unsafe { word.map_addr(|word| word - word % GRANULE).as_ref() }
    }

    pub(super) fn range(&self) -> Span {
        self.index.range
    }
}

impl<F, P: RuntimePlatform> Drop for Reader<'_, F, P> {
    #[inline]
    fn drop(&mut self) {
        // The child of a fork never counted it.
        if self.generation == self.index.generation() {
            self.count.fetch_sub(1, Release);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;
    use crate::platform::fake::Fake;

    #[test]
    fn leaked_look_ups_cannot_wrap_their_count() {
        let index = Index::<Apart<u8>, _>::new(&Fake::with_page_size(4096), Span::of(&[])).unwrap();
        let count = index.read().count;
        count.store(MOST_LOOKUPS, Relaxed);
        assert!(catch_unwind(AssertUnwindSafe(|| index.read())).is_err());
        assert_eq!(count.load(Relaxed), MOST_LOOKUPS);
    }
}
