//! Device memory for `malloc` in device code.
//!
//! LLVM's device-side allocator finds a slab by masking an address, so it needs blocks that are
//! aligned to 2 MiB. Neither vendor promises that, but both usually give it, so a block is
//! over-allocated only after the first try has come back misaligned.

#![allow(unsafe_code, reason = "frees a driver's memory")]

use std::collections::HashMap;
use std::mem;
use std::sync::MutexGuard;

use jitport_core::platform::{Addr, PlatformError};

use crate::fork_locks::PerProcess;

const ALIGNMENT: u64 = 2 << 20;

const TOO_LARGE: PlatformError =
    PlatformError::new("allocate", PlatformError::OUT_OF_MEMORY, "larger than the address space");
const NOT_LIVE: PlatformError =
    PlatformError::new("free", libc::EINVAL, "not an address that this device has handed out");

/// A vendor's allocator of device memory.
pub(super) trait Pool {
    /// Whether `free` may wait for kernels, which may in turn be waiting for a handler.
    const FREE_WAITS: bool;

    fn allocate(&self, len: usize) -> Result<u64, PlatformError>;

    /// # Safety
    ///
    /// `start` came from `allocate`, and has not been freed.
    unsafe fn free(&self, start: u64) -> Result<(), PlatformError>;
}

/// One of the pool's allocations. Having it is the right to free it.
struct Block {
    start: u64,
    len: u64,
}

impl Block {
    /// Where `len` aligned bytes would start, if it has room for them.
    fn fit(&self, len: u64) -> Option<u64> {
        let aligned = self.start.checked_next_multiple_of(ALIGNMENT)?;
        (self.len.checked_sub(aligned - self.start)? >= len).then_some(aligned)
    }
}

#[derive(Default)]
struct Blocks {
    /// By the address that the device was given.
    live: HashMap<u64, Block>,
    /// Blocks that the device has freed and the pool has not yet been given back. They are reused.
    spare: Vec<Block>,
}

/// Aligned blocks from a [`Pool`]. Only [`trim`](Self::trim) and dropping ever wait for a kernel.
pub(super) struct Heap<P: Pool> {
    pool: P,
    blocks: PerProcess<Blocks>,
}

impl<P: Pool> Heap<P> {
    pub(super) fn new(pool: P) -> Self {
        Self { pool, blocks: PerProcess::default() }
    }

    pub(super) fn pool(&self) -> &P {
        &self.pool
    }

    pub(super) fn allocate(&self, len: u64) -> Result<Addr, PlatformError> {
        let len = len.max(1).checked_next_multiple_of(ALIGNMENT).ok_or(TOO_LARGE)?;
        // A much larger spare block is taken only when the pool has nothing.
        let block = match self.spare(len, len.saturating_mul(2)) {
            Some(block) => block,
            None => self.grow(len).or_else(|error| self.spare(len, u64::MAX).ok_or(error))?,
        };
        let address = block.fit(len).ok_or(TOO_LARGE)?;
        self.blocks().live.insert(address, block);
        Ok(Addr::new(address))
    }

    pub(super) fn free(&self, address: Addr) -> Result<(), PlatformError> {
        let block = self.blocks().live.remove(&address.get());
        self.recycle(block.ok_or(NOT_LIVE)?)
    }

    /// Frees the spare blocks. No one is left to tell of a failure.
    pub(super) fn trim(&self) {
        let spare = mem::take(&mut self.blocks().spare);
        spare.into_iter().for_each(|block| _ = self.release(block));
    }

    /// A spare block of at most `most` bytes that has room for `len`.
    fn spare(&self, len: u64, most: u64) -> Option<Block> {
        let spare = &mut self.blocks().spare;
        let at = spare.iter().rposition(|block| block.len <= most && block.fit(len).is_some())?;
        Some(spare.swap_remove(at))
    }

    /// A new block that has room for `len` bytes.
    fn grow(&self, len: u64) -> Result<Block, PlatformError> {
        let block = self.fresh(len)?;
        if block.fit(len).is_some() {
            return Ok(block);
        }
        self.recycle(block)?;
        self.fresh(len.checked_add(ALIGNMENT).ok_or(TOO_LARGE)?)
    }

    fn fresh(&self, len: u64) -> Result<Block, PlatformError> {
        let start = self.pool.allocate(usize::try_from(len).map_err(|_| TOO_LARGE)?)?;
        Ok(Block { start, len })
    }

    fn recycle(&self, block: Block) -> Result<(), PlatformError> {
        if P::FREE_WAITS {
            self.blocks().spare.push(block);
            return Ok(());
        }
        self.release(block)
    }

    fn release(&self, block: Block) -> Result<(), PlatformError> {
        // SAFETY: a `Block` is made only from an allocation, and this consumes it.
        unsafe { self.pool.free(block.start) }
    }

    fn blocks(&self) -> MutexGuard<'_, Blocks> {
        self.blocks.lock()
    }
}

impl<P: Pool> Drop for Heap<P> {
    fn drop(&mut self) {
        let Blocks { live, spare } = mem::take(&mut *self.blocks());
        live.into_values().chain(spare).for_each(|block| _ = self.release(block));
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};
    use std::collections::BTreeMap;

    use proptest::{collection::vec, option, prelude::*};

    use super::*;
    use crate::seeded::seeded;

    /// Places each block at the next of `gaps` past an aligned address; `None` is a refusal.
    #[derive(Default)]
    struct Fake {
        gaps: RefCell<Vec<Option<u64>>>,
        end: Cell<u64>,
        lens: RefCell<BTreeMap<u64, u64>>,
        frees: Cell<usize>,
    }

    struct FakePool<'a, const WAITS: bool>(&'a Fake);

    impl<const WAITS: bool> Pool for FakePool<'_, WAITS> {
        const FREE_WAITS: bool = WAITS;

        fn allocate(&self, len: usize) -> Result<u64, PlatformError> {
            let gap = self.0.gaps.borrow_mut().pop().unwrap_or(Some(0));
            let gap = gap.ok_or(PlatformError::new("fake", 2, "out of memory"))?;
            let start = (self.0.end.get() + 1).next_multiple_of(ALIGNMENT) + gap;
            self.0.end.set(start + len as u64);
            self.0.lens.borrow_mut().insert(start, len as u64);
            Ok(start)
        }

        unsafe fn free(&self, start: u64) -> Result<(), PlatformError> {
            self.0.lens.borrow_mut().remove(&start).expect("a live block");
            self.0.frees.set(self.0.frees.get() + 1);
            Ok(())
        }
    }

    fn churn<const WAITS: bool>(gaps: Vec<Option<u64>>, steps: &[(bool, u64)]) {
        let fake = Fake { gaps: gaps.into(), ..Fake::default() };
        let heap = Heap::new(FakePool::<WAITS>(&fake));
        let mut held: Vec<(Addr, u64)> = Vec::new();
        for &(frees, number) in steps {
            if frees && !held.is_empty() {
                let (address, _) = held.swap_remove(number as usize % held.len());
                assert_eq!(heap.free(address), Ok(()));
                assert_eq!(heap.free(address), Err(NOT_LIVE));
            } else if let Ok(address) = heap.allocate(number) {
                let lens = fake.lens.borrow();
                let (&start, len) = lens.range(..=address.get()).next_back().unwrap();
                assert!(address.get() % ALIGNMENT == 0 && address.get() + number <= start + len);
                assert!(held.iter().all(|&(_, other)| other != start));
                held.push((address, start));
            }
        }
        assert!(!WAITS || fake.frees.get() == 0);
        heap.trim();
        assert_eq!(fake.lens.borrow().len(), held.len());
        drop(heap);
        assert!(fake.lens.borrow().is_empty());
    }

    proptest! {
        #![proptest_config(seeded(128))]

        #[test]
        fn blocks_are_aligned_and_apart_and_all_go_back(
            gaps in vec(option::weighted(0.9, prop_oneof![Just(0), 0..ALIGNMENT]), 0..40),
            steps in vec((any::<bool>(), 0..4 * ALIGNMENT), 0..60),
        ) {
            churn::<true>(gaps.clone(), &steps);
            churn::<false>(gaps, &steps);
        }
    }

    #[test]
    fn a_block_that_cannot_be_freed_yet_serves_a_request_of_its_size_or_any_in_need() {
        let fake = Fake::default();
        let heap = Heap::new(FakePool::<true>(&fake));
        let large = heap.allocate(8 * ALIGNMENT).unwrap();
        heap.free(large).unwrap();
        assert_ne!(heap.allocate(ALIGNMENT), Ok(large));
        assert_eq!(heap.allocate(7 * ALIGNMENT), Ok(large));
        assert_eq!(heap.allocate(u64::MAX), Err(TOO_LARGE));

        heap.free(large).unwrap();
        fake.gaps.borrow_mut().push(None);
        assert_eq!(heap.allocate(ALIGNMENT), Ok(large));
    }
}
