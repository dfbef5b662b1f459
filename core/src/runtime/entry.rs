//! The word through which a function is called.

use core::cell::Cell;
use core::fmt;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{Acquire, Release};

use super::hub::Hub;
use super::{Function, Guard, Hold, Runtime, RuntimeError};
use crate::collections::Shared;
use crate::memory::heap::Section;
use crate::platform::{Addr, RuntimePlatform};
use crate::sync::AtomicUsize;

/// A word that holds the entry of whichever function was last [installed](super::Builder::install_in)
/// there, or else a fallback: the interpreter, or a stub that compiles.
///
/// The word is writable data of the heap, so all of the heap's code can reach it. It lives while
/// any clone of this handle, or any function that uses it, does.
pub struct EntryCell<P: RuntimePlatform>(Shared<Record<P>, P>);

struct Record<P: RuntimePlatform> {
    word: NonNull<AtomicUsize>,
    fallback: Cell<Addr>,
    /// It is not retired, and so not freed.
    occupant: Cell<Option<NonNull<Function<P>>>>,
    hub: Shared<Hub<P>, P>,
}

// SAFETY: the word is atomic, and the runtime's lock guards the cells (R1).
unsafe impl<P: RuntimePlatform> Send for Record<P> {}
// SAFETY: the same.
unsafe impl<P: RuntimePlatform> Sync for Record<P> {}

impl<P: RuntimePlatform> Runtime<P> {
    /// A cell that holds `fallback` whenever no function is installed.
    pub fn entry_cell(&self, fallback: Addr) -> Result<EntryCell<P>, RuntimeError> {
        let block = self.heap().draft(Section::Writable, size_of::<AtomicUsize>())?.publish()?;
        let word = NonNull::new(block.into_addr().as_ptr()).expect("no block is at address zero");
        // SAFETY: the block is new, writable and aligned.
        unsafe { NonNull::write(word, AtomicUsize::new(fallback.get() as usize)) };
        let (fallback, occupant) = (Cell::new(fallback), Cell::new(None));
        let record = Record { word, fallback, occupant, hub: self.hub.clone() };
        Ok(EntryCell(Shared::new(self.hub.platform(), record)?))
    }
}

impl<P: RuntimePlatform> EntryCell<P> {
    /// Where the word is.
    pub fn addr(&self) -> Addr {
        Addr::from_ptr(self.0.word.as_ptr())
    }

    /// What the word holds. A function there can be run until the guard is dropped.
    ///
    /// # Panics
    ///
    /// If the guard is of another runtime.
    #[inline]
    pub fn load(&self, guard: &Guard<'_, P>) -> Addr {
        assert!(guard.is_in(&self.0.hub), "the guard is of another runtime");
        Addr::new(self.word().load(Acquire) as u64)
    }

    /// The function that is installed.
    pub fn function(&self) -> Option<Hold<P>> {
        self.0.hub.locked(|_| self.occupant()?.hold())
    }

    /// Changes what the word holds whenever no function is installed.
    pub fn set_fallback(&self, fallback: Addr) {
        self.0.hub.locked(|_| {
            self.0.fallback.set(fallback);
            if self.occupant().is_none() {
                self.store(fallback);
            }
        });
    }

    pub(super) fn of(&self, runtime: &Runtime<P>) -> Result<&Self, RuntimeError> {
        self.0.hub.is(&runtime.hub).then_some(self).ok_or(RuntimeError::Foreign("entry cell"))
    }

    /// Installs `function` and returns the last one. The caller holds the lock.
    pub(super) fn occupy<'a>(&self, function: &'a Function<P>) -> Option<&'a Function<P>> {
        self.store(function.code.start());
        // SAFETY: an occupant is not freed while the lock is held.
        self.0.occupant.replace(Some(function.into())).map(|last| unsafe { last.as_ref() })
    }

    /// Goes back to the fallback, if `function` is installed. The caller holds the lock.
    pub(super) fn vacate(&self, function: &Function<P>) {
        if self.occupant().is_some_and(|occupant| ptr::eq(occupant, function)) {
            self.0.occupant.set(None);
            self.store(self.0.fallback.get());
        }
    }

    /// The caller holds the lock.
    fn occupant(&self) -> Option<&Function<P>> {
        // SAFETY: an occupant is not freed while the lock is held.
        self.0.occupant.get().map(|occupant| unsafe { occupant.as_ref() })
    }

    fn store(&self, entry: Addr) {
        self.word().store(entry.get() as usize, Release);
    }

    #[inline]
    fn word(&self) -> &AtomicUsize {
        // SAFETY: the record owns the block.
        unsafe { self.0.word.as_ref() }
    }
}

impl<P: RuntimePlatform> Drop for Record<P> {
    fn drop(&mut self) {
        // SAFETY: the record took the block's handle, and code that uses the cell has a clone.
        unsafe { self.hub.free_block(Addr::from_ptr(self.word.as_ptr())) }
    }
}

impl<P: RuntimePlatform> Clone for EntryCell<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: RuntimePlatform> fmt::Debug for EntryCell<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "EntryCell({})", self.addr())
    }
}
