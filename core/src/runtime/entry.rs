//! The word through which a function is called.

use core::fmt;

use super::entry_word::EntryWord;
use super::function::Use;
use super::{Builder, Function, Guard, Hold, Runtime, RuntimeError};
use crate::collections::Shared;
use crate::platform::{Addr, RuntimePlatform};

/// A word that holds the entry of whichever function was last [installed](Builder::install_in)
/// there, or else a fallback: the interpreter, or a stub that compiles.
///
/// The word is writable data of the heap, so all of the heap's code can reach it. It lives while
/// any clone of this handle, or any function that uses it, does.
///
/// Code must load it with acquire ordering: `ldar` on AArch64. A branch does not keep the callee's
/// loads from coming first, and those could miss the end of its record.
pub struct EntryCell<P: RuntimePlatform>(Shared<EntryWord<Function<P>>, P>);

impl<P: RuntimePlatform> Runtime<P> {
    /// A cell that holds `fallback` whenever no function is installed.
    pub fn entry_cell(&self, fallback: Addr) -> Result<EntryCell<P>, RuntimeError> {
        Ok(EntryCell(Shared::new(self.hub.platform(), EntryWord::new(&self.hub, fallback)?)?))
    }
}

impl<P: RuntimePlatform> Builder<'_, P> {
    /// Makes publishing store its entry in `cell`, and retire the function that was there. A
    /// function has one cell, which is the last that it is given.
    pub fn install_in(&mut self, cell: &EntryCell<P>) -> Result<(), RuntimeError> {
        self.function.cell = Some(cell.of(self.runtime)?.0.clone());
        Ok(())
    }

    /// Says that its code calls through `cell`, and gives the address of the cell's word.
    pub fn calls_through(&mut self, cell: &EntryCell<P>) -> Result<Addr, RuntimeError> {
        self.keep(Use::Entry(cell.of(self.runtime)?.0.clone())).map(|()| cell.addr())
    }
}

impl<P: RuntimePlatform> EntryCell<P> {
    /// Where the word is.
    pub fn addr(&self) -> Addr {
        self.0.addr()
    }

    /// What the word holds. A function there can be run until the guard is dropped.
    ///
    /// # Panics
    ///
    /// If the guard is of another runtime.
    #[inline]
    pub fn load(&self, guard: &Guard<'_, P>) -> Addr {
        assert!(guard.is_in(&self.0.hub), "the guard is of another runtime");
        self.0.load()
    }

    /// The function that is installed.
    pub fn function(&self) -> Option<Hold<P>> {
        self.0.hub.locked(|_| self.0.occupant()?.hold())
    }

    /// Changes what the word holds whenever no function is installed.
    pub fn set_fallback(&self, fallback: Addr) {
        self.0.hub.locked(|_| self.0.set_fallback(fallback));
    }

    fn of(&self, runtime: &Runtime<P>) -> Result<&Self, RuntimeError> {
        self.0.hub.is(&runtime.hub).then_some(self).ok_or(RuntimeError::Foreign("entry cell"))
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
