//! Device memory for `malloc` in device code.
//!
//! LLVM's device-side allocator finds a slab by masking an address, so it needs blocks that are
//! aligned to 2 MiB. HSA does not promise that, but usually gives it, so a block is over-allocated
//! only after the first try has come back misaligned.

use std::collections::HashMap;
use std::mem;

use jitport_core::platform::{Addr, PlatformError};

use crate::device::backend::{NOT_LIVE, SLAB};
use crate::fork_locks::PerProcess;

const TOO_LARGE: PlatformError =
    PlatformError::new("allocate", PlatformError::OUT_OF_MEMORY, "larger than the address space");

/// An allocator of device memory.
pub(super) trait Pool {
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
        let aligned = self.start.checked_next_multiple_of(SLAB)?;
        (self.len.checked_sub(aligned - self.start)? >= len).then_some(aligned)
    }
}

/// Aligned blocks from a [`Pool`].
pub(super) struct Heap<P: Pool> {
    pool: P,
    /// By the address that the device was given.
    live: PerProcess<HashMap<u64, Block>>,
}

impl<P: Pool> Heap<P> {
    pub(super) fn new(pool: P) -> Self {
        Self { pool, live: PerProcess::default() }
    }

    pub(super) fn allocate(&self, len: u64) -> Result<Addr, PlatformError> {
        let len = len.max(1).checked_next_multiple_of(SLAB).ok_or(TOO_LARGE)?;
        let mut block = self.fresh(len)?;
        if block.fit(len).is_none() {
            self.release(block)?;
            block = self.fresh(len.checked_add(SLAB).ok_or(TOO_LARGE)?)?;
        }
        let address = block.fit(len).ok_or(TOO_LARGE)?;
        self.live.lock().insert(address, block);
        Ok(Addr::new(address))
    }

    pub(super) fn free(&self, address: Addr) -> Result<(), PlatformError> {
        let block = self.live.lock().remove(&address.get());
        self.release(block.ok_or(NOT_LIVE)?)
    }

    fn fresh(&self, len: u64) -> Result<Block, PlatformError> {
        let start = self.pool.allocate(usize::try_from(len).map_err(|_| TOO_LARGE)?)?;
        Ok(Block { start, len })
    }

    fn release(&self, block: Block) -> Result<(), PlatformError> {
        // SAFETY: a `Block` is made only from an allocation, and this consumes it.
        unsafe { self.pool.free(block.start) }
    }
}

impl<P: Pool> Drop for Heap<P> {
    fn drop(&mut self) {
        let live = mem::take(&mut *self.live.lock());
        live.into_values().for_each(|block| _ = self.release(block));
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
    }

    impl Pool for &Fake {
        fn allocate(&self, len: usize) -> Result<u64, PlatformError> {
            let gap = self.gaps.borrow_mut().pop().unwrap_or(Some(0));
            let gap = gap.ok_or(PlatformError::new("fake", 2, "out of memory"))?;
            let start = (self.end.get() + 1).next_multiple_of(SLAB) + gap;
            self.end.set(start + len as u64);
            self.lens.borrow_mut().insert(start, len as u64);
            Ok(start)
        }

        unsafe fn free(&self, start: u64) -> Result<(), PlatformError> {
            self.lens.borrow_mut().remove(&start).expect("a live block");
            Ok(())
        }
    }

    fn churn(gaps: Vec<Option<u64>>, steps: &[(bool, u64)]) {
        let fake = Fake { gaps: gaps.into(), ..Fake::default() };
        let heap = Heap::new(&fake);
        let mut held: Vec<(Addr, u64)> = Vec::new();
        for &(frees, number) in steps {
            if frees && !held.is_empty() {
                let (address, _) = held.swap_remove(number as usize % held.len());
                assert_eq!(heap.free(address), Ok(()));
                assert_eq!(heap.free(address), Err(NOT_LIVE));
            } else if let Ok(address) = heap.allocate(number) {
                let lens = fake.lens.borrow();
                let (&start, len) = lens.range(..=address.get()).next_back().unwrap();
                assert!(address.get() % SLAB == 0 && address.get() + number <= start + len);
                assert!(held.iter().all(|&(_, other)| other != start));
                held.push((address, start));
            }
        }
        assert_eq!(fake.lens.borrow().len(), held.len());
        drop(heap);
        assert!(fake.lens.borrow().is_empty());
    }

    proptest! {
        #![proptest_config(seeded(128))]

        #[test]
        fn blocks_are_aligned_and_apart_and_all_go_back(
            gaps in vec(option::weighted(0.9, prop_oneof![Just(0), 0..SLAB]), 0..40),
            steps in vec((any::<bool>(), 0..4 * SLAB), 0..60),
        ) {
            churn(gaps, &steps);
        }
    }
}
