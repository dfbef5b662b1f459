//! A two-level page table from an address to its function, like the page map of a `malloc`.
//!
//! Each granule of the heap has one word: the address of the first function of the block that is
//! there, with the offset of the granule's last byte of code in its low bits. For a batch those bits
//! are zero, so any other value gives the answer without a cache miss on the function.
//!
//! Words are grouped in leaves, which are allocated when first needed and kept. A search tree would
//! be smaller, but this is read in two loads and is consistent after every store, so a reader needs
//! no lock.

use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use crate::collections::List;
use crate::memory::heap::GRANULE;
use crate::platform::{Addr, PlatformError, RuntimePlatform, Span, records};
use crate::runtime::Function;
use crate::runtime::function::{Form, Record};
use crate::sync::AtomicPtr;

const LEAF_WORDS: usize = if cfg!(loom) { 16 } else { 4096 };

type Leaf<P> = [AtomicPtr<Function<P>>; LEAF_WORDS];

pub(crate) struct Index<P: RuntimePlatform> {
    range: Span,
    leaves: List<AtomicPtr<Leaf<P>>, P>,
}

impl<P: RuntimePlatform> Index<P> {
    pub(crate) fn new(platform: &P, range: Span) -> Result<Self, PlatformError> {
        const { assert!(align_of::<Record<P>>() >= GRANULE) };
        let leaves = range.len().div_ceil(LEAF_WORDS * GRANULE);
        let leaves = List::from_fn(platform, leaves, |_| AtomicPtr::new(ptr::null_mut()))?;
        Ok(Self { range, leaves })
    }

    pub(crate) fn range(&self) -> Span {
        self.range
    }

    /// Makes the leaves for `code`, which is in the heap and not empty.
    pub(crate) fn prepare(&self, code: Span) -> Result<(), PlatformError> {
        let first = self.offset_of(code.start());
        let [first, last] = [first, first + code.len() - 1].map(|at| at / (LEAF_WORDS * GRANULE));
        for slot in self.leaves[first..=last].iter().filter(|slot| slot.load(Acquire).is_null()) {
            let leaf = records::allocate(self.leaves.platform(), size_of::<Leaf<P>>())?;
            let words = leaf.cast::<AtomicPtr<Function<P>>>();
            // SAFETY: the block is new and fits a leaf. It is freed only if it was never shared.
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

    /// Adds `code`, which was [prepared](Self::prepare), and whose `first` function is aligned to a
    /// granule. It must be removed before it is freed.
    pub(crate) fn insert(&self, first: &Function<P>, code: Span) {
        let is_batch = matches!(first.form(), Form::Batch(_));
        let first = ptr::from_ref(first).cast_mut();
        debug_assert!(first.addr().is_multiple_of(GRANULE));
        self.fill(code, |last| if is_batch { first } else { first.map_addr(|addr| addr | last) });
    }

    pub(crate) fn remove(&self, code: Span) {
        self.fill(code, |_| ptr::null_mut());
    }

    /// The function that has code at `addr`.
    ///
    /// # Safety
    ///
    /// A look-up is registered with the runtime's [`Readers`](super::Readers) while the result is
    /// used, or the caller keeps that function from being freed.
    #[inline]
    pub(crate) unsafe fn find(&self, addr: Addr) -> Option<&Function<P>> {
        let offset = self.offset_of(addr);
        let word = self.word(offset)?.load(Acquire);
        let last = word.addr() % GRANULE;
        // SAFETY: a function is freed only after the look-ups that could find it here have ended.
        let first = unsafe { Self::first_function(word) }?;
        if last == 0
            && let Form::Batch(batch) = first.form()
        {
            return batch.function_at(addr);
        }
        (offset % GRANULE <= last).then_some(first)
    }

    /// Calls `visit` with the first function of each block, which it may remove and free.
    ///
    /// # Safety
    ///
    /// No other thread frees a function meanwhile.
    pub(crate) unsafe fn for_each_block(&self, mut visit: impl FnMut(NonNull<Function<P>>)) {
        // SAFETY: a leaf lives as long as the index.
        let leaves = self.leaves.iter().filter_map(|slot| unsafe { slot.load(Acquire).as_ref() });
        let mut last = None;
        for word in leaves.flatten() {
            // SAFETY: the caller's promise.
            let first = unsafe { Self::first_function(word.load(Acquire)) }.map(NonNull::from);
            first.filter(|_| first != last).into_iter().for_each(&mut visit);
            last = first;
        }
    }

    /// # Safety
    ///
    /// The function of `word`, if it has one, is not freed during `'a`.
    #[inline]
    unsafe fn first_function<'a>(word: *mut Function<P>) -> Option<&'a Function<P>> {
        // SAFETY: the caller's promise.
        unsafe { word.map_addr(|word| word - word % GRANULE).as_ref() }
    }

    /// Sets the word of each granule of `code`, from the offset of the last byte of `code` in it.
    fn fill(&self, code: Span, word: impl Fn(usize) -> *mut Function<P>) {
        let start = self.offset_of(code.start());
        for offset in (0..code.len()).step_by(GRANULE) {
            let last = (code.len() - offset).min(GRANULE) - 1;
            self.word(start + offset).expect("the leaf was prepared").store(word(last), Release);
        }
    }

    /// The offset of `addr` in the heap. For an address outside, it is past the heap's end.
    #[inline]
    fn offset_of(&self, addr: Addr) -> usize {
        usize::try_from(addr.get().wrapping_sub(self.range.start().get())).unwrap_or(usize::MAX)
    }

    #[inline]
    fn word(&self, offset: usize) -> Option<&AtomicPtr<Function<P>>> {
        let granule = offset / GRANULE;
        // SAFETY: a leaf lives as long as the index.
        let leaf = unsafe { self.leaves.get(granule / LEAF_WORDS)?.load(Acquire).as_ref() }?;
        Some(&leaf[granule % LEAF_WORDS])
    }

    /// # Safety
    ///
    /// `prepare` made `leaf`, and nothing uses it.
    unsafe fn free(&self, leaf: NonNull<Leaf<P>>) {
        // SAFETY: the caller's promise.
        unsafe { records::free(self.leaves.platform(), leaf.cast(), size_of::<Leaf<P>>()) }
    }
}

impl<P: RuntimePlatform> Drop for Index<P> {
    fn drop(&mut self) {
        for leaf in self.leaves.iter().filter_map(|slot| NonNull::new(slot.load(Acquire))) {
            // SAFETY: nothing uses an index that is dropped.
            unsafe { self.free(leaf) };
        }
    }
}
