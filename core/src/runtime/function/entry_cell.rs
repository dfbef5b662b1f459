//! The word through which a function is called.
//!
//! Calling through a word of data, as through a GOT entry, lets a function be replaced or
//! invalidated by one store. No code is patched, so that cannot fail and works with every strategy
//! of the heap.

use core::cell::Cell;
use core::fmt;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Release};

use super::{Builder, Hold, Record, Resource};
use crate::collections::Shared;
use crate::memory::heap::Section;
use crate::platform::{Addr, RuntimePlatform};
use crate::runtime::inner::{RuntimeInner, RuntimeRef};
use crate::runtime::{Guard, RuntimeError};
use crate::sync::AtomicUsize;

/// A word that holds the entry of whichever function was last [installed](Builder::install_in)
/// there, or else a fallback: the interpreter, or a stub that compiles.
///
/// The word is writable data of the heap, so all of the heap's code can reach it. It lives while
/// any clone of this handle, or any function that uses it, does.
///
/// Code must load it with acquire ordering: `ldar` on AArch64. A branch alone does not order the
/// callee's loads after it, and those could then see its record only partly written.
pub struct EntryCell<P: RuntimePlatform>(Shared<EntryCellInner<P>, P>);

struct EntryCellInner<P: RuntimePlatform> {
    /// A block of the heap, which this owns.
    word: NonNull<AtomicUsize>,
    fallback: Cell<Addr>,
    /// A function is uninstalled, under the lock, before it can be freed. So the lock keeps this
    /// valid.
    installed: Cell<Option<NonNull<Record<P>>>>,
    runtime: Shared<RuntimeInner<P>, P>,
}

// SAFETY: the word is atomic, and the runtime's lock protects the cells.
unsafe impl<P: RuntimePlatform> Send for EntryCellInner<P> {}
// SAFETY: the same.
unsafe impl<P: RuntimePlatform> Sync for EntryCellInner<P> {}

impl<P: RuntimePlatform> Drop for EntryCellInner<P> {
    fn drop(&mut self) {
        // SAFETY: it owns the block, and any function that used the cell had a handle on it.
        unsafe { self.runtime.free_block(Addr::from_ptr(self.word.as_ptr())) }
    }
}

impl<P: RuntimePlatform> EntryCell<P> {
    pub(crate) fn new(runtime: &RuntimeRef<P>, fallback: Addr) -> Result<Self, RuntimeError> {
        let block = runtime.heap.draft(Section::Writable, size_of::<AtomicUsize>())?.publish()?;
        let word = NonNull::new(block.into_addr().as_ptr()).expect("no block is at address zero");
        // SAFETY: the block is new, writable and aligned.
        unsafe { NonNull::write(word, AtomicUsize::new(fallback.get() as usize)) };
        let (fallback, installed) = (Cell::new(fallback), Cell::new(None));
        let inner = EntryCellInner { word, fallback, installed, runtime: runtime.downgrade() };
        Ok(Self(Shared::new(runtime.platform(), inner)?))
    }

    /// Where the word is.
    pub fn addr(&self) -> Addr {
        Addr::from_ptr(self.word())
    }

    /// What the word holds. A function there can be run until the guard is dropped.
    ///
    /// # Panics
    ///
    /// If the guard is of another runtime.
    #[inline]
    pub fn load(&self, guard: &Guard<'_, P>) -> Addr {
        assert!(guard.belongs_to(&self.0.runtime), "the guard is of another runtime");
        Addr::new(self.word().load(Acquire) as u64)
    }

    /// The function that is installed.
    pub fn function(&self) -> Option<Hold<P>> {
        // SAFETY: the installed function is not freed while the lock is held.
        self.0.runtime.locked(|_| unsafe { self.0.installed.get()?.as_ref() }.head.hold())
    }

    /// Changes what the word holds whenever no function is installed.
    pub fn set_fallback(&self, fallback: Addr) {
        self.0.runtime.locked(|_| {
            self.0.fallback.set(fallback);
            if self.0.installed.get().is_none() {
                self.store(fallback);
            }
        });
    }

    /// Installs `function`, and returns the one that it replaces. The caller holds the lock.
    pub(super) fn install<'a>(&self, function: &'a Record<P>) -> Option<&'a Record<P>> {
        self.store(function.code.start());
        // SAFETY: the installed function is not freed while the lock is held.
        self.0.installed.replace(Some(function.into())).map(|last| unsafe { last.as_ref() })
    }

    /// Goes back to the fallback, if `function` is installed. The caller holds the lock.
    pub(crate) fn uninstall(&self, function: &Record<P>) {
        if self.0.installed.get() == Some(function.into()) {
            self.0.installed.set(None);
            self.store(self.0.fallback.get());
        }
    }

    fn store(&self, entry: Addr) {
        self.word().store(entry.get() as usize, Release);
    }

    #[inline]
    fn word(&self) -> &AtomicUsize {
        // SAFETY: the cell owns the block.
        unsafe { self.0.word.as_ref() }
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

impl<P: RuntimePlatform> Builder<'_, P> {
    /// Makes publishing store its entry in `cell`, and retire the function that was there. A
    /// function has one cell, which is the last that it is given.
    pub fn install_in(&mut self, cell: &EntryCell<P>) -> Result<(), RuntimeError> {
        self.function.entry_cell = Some(self.checked_clone(cell)?);
        Ok(())
    }

    /// Says that its code calls through `cell`, and gives the address of the cell's word.
    pub fn calls_through(&mut self, cell: &EntryCell<P>) -> Result<Addr, RuntimeError> {
        self.keep(Resource::EntryCell(self.checked_clone(cell)?)).map(|()| cell.addr())
    }

    fn checked_clone(&self, cell: &EntryCell<P>) -> Result<EntryCell<P>, RuntimeError> {
        let is_ours = cell.0.runtime.is(self.runtime);
        is_ours.then(|| cell.clone()).ok_or(RuntimeError::Foreign("entry cell"))
    }
}
