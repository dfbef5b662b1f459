//! The record of an [`EntryCell`](super::EntryCell), which its handles and its functions share.

use core::cell::Cell;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{Acquire, Release};

use super::RuntimeError;
use super::group::Member;
use super::hub::Hub;
use crate::collections::Shared;
use crate::memory::heap::Section;
use crate::platform::Addr;
use crate::sync::AtomicUsize;

pub(super) struct EntryWord<F: Member> {
    word: NonNull<AtomicUsize>,
    fallback: Cell<Addr>,
    /// It is not retired, and so not freed.
    occupant: Cell<Option<NonNull<F>>>,
    pub(super) hub: Shared<Hub<F>, F::Platform>,
}

// SAFETY: the word is atomic, and the runtime's lock guards the cells (R1).
unsafe impl<F: Member> Send for EntryWord<F> {}
// SAFETY: the same.
unsafe impl<F: Member> Sync for EntryWord<F> {}

impl<F: Member> EntryWord<F> {
    pub(super) fn new(
        hub: &Shared<Hub<F>, F::Platform>,
        fallback: Addr,
    ) -> Result<Self, RuntimeError> {
        let block = hub.heap.draft(Section::Writable, size_of::<AtomicUsize>())?.publish()?;
        let word = NonNull::new(block.into_addr().as_ptr()).expect("no block is at address zero");
        // SAFETY: the block is new, writable and aligned.
        unsafe { NonNull::write(word, AtomicUsize::new(fallback.get() as usize)) };
        Ok(Self {
            word,
            fallback: Cell::new(fallback),
            occupant: Cell::new(None),
            hub: hub.clone(),
        })
    }

    pub(super) fn addr(&self) -> Addr {
        Addr::from_ptr(self.word.as_ptr())
    }

    #[inline]
    pub(super) fn load(&self) -> Addr {
        Addr::new(self.word().load(Acquire) as u64)
    }

    /// The caller holds the lock.
    pub(super) fn set_fallback(&self, fallback: Addr) {
        self.fallback.set(fallback);
        if self.occupant().is_none() {
            self.store(fallback);
        }
    }

    /// Installs `function`, which starts at `entry`, and returns the last one. The caller holds the
    /// lock.
    pub(super) fn occupy<'a>(&self, function: &'a F, entry: Addr) -> Option<&'a F> {
        self.store(entry);
        // SAFETY: an occupant is not freed while the lock is held.
        self.occupant.replace(Some(function.into())).map(|last| unsafe { last.as_ref() })
    }

    /// Goes back to the fallback, if `function` is installed. The caller holds the lock.
    pub(super) fn vacate(&self, function: &F) {
        if self.occupant().is_some_and(|occupant| ptr::eq(occupant, function)) {
            self.occupant.set(None);
            self.store(self.fallback.get());
        }
    }

    /// The caller holds the lock.
    pub(super) fn occupant(&self) -> Option<&F> {
        // SAFETY: an occupant is not freed while the lock is held.
        self.occupant.get().map(|occupant| unsafe { occupant.as_ref() })
    }

    fn store(&self, entry: Addr) {
        self.word().store(entry.get() as usize, Release);
    }

    #[inline]
    fn word(&self) -> &AtomicUsize {
        // SAFETY: the record owns the block.
        unsafe { self.word.as_ref() }
    }
}

impl<F: Member> Drop for EntryWord<F> {
    fn drop(&mut self) {
        // SAFETY: the record took the block's handle, and code that uses the cell has a share.
        unsafe { self.hub.free_block(self.addr()) }
    }
}
