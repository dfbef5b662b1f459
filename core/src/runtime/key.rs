//! How the runtime names what belongs to the language.

use core::fmt;
use core::num::NonZeroUsize;

/// An object of the language: a type, a name, a code object. The runtime only compares keys and
/// hands them back, so one may be an address, an index or anything else but zero.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct Key(NonZeroUsize);

impl Key {
    /// The key that is `word`. Zero stands for no key in all that machine code reads.
    pub const fn new(word: usize) -> Option<Self> {
        match NonZeroUsize::new(word) {
            Some(word) => Some(Self(word)),
            None => None,
        }
    }

    /// The word that machine code sees.
    pub const fn get(self) -> usize {
        self.0.get()
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({:#x})", self.0)
    }
}

/// One of a function's frames, as the language sees them: its own, or that of an inlined callee.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct FrameState(pub(super) u16);

impl FrameState {
    /// The frame of the function itself.
    pub const OUTERMOST: Self = Self(0);

    /// The state whose number is `index`.
    pub const fn new(index: u16) -> Self {
        Self(index)
    }

    /// Its number: 0 for the outermost, and then in the order in which callees were inlined.
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}
