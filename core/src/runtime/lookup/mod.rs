//! From an address to a position in a function, on any thread or in a signal handler.
//!
//! [`index`] finds the function, and [`table`] the row for an offset in it, which [`position`]
//! decodes. [`readers`] keeps the function from being freed meanwhile. None of them locks,
//! allocates or retries, since a signal may interrupt the very thread that is changing them.

mod index;
mod position;
mod readers;
mod table;

use core::fmt;
use core::marker::PhantomData;

pub(super) use index::Index;
pub(super) use position::{InlinedCall, frames};
pub use position::{Position, SourceFrame};
use readers::Reader;
pub(super) use readers::Readers;
pub(super) use table::{OffsetTable, Rows, Shape, TableBuilder};

use super::inner::RuntimeInner;
use crate::platform::{Addr, RuntimePlatform};

/// Finds functions by address, retired ones too. What it finds is not freed until it is dropped, so
/// keep it briefly. It stays on the thread that made it.
#[must_use]
pub struct Lookup<'runtime, P: RuntimePlatform> {
    index: &'runtime Index<P>,
    _reader: Reader<'runtime>,
    /// The child of a fork decides by the thread that made a look-up whether it still has it.
    not_send: PhantomData<*const ()>,
}

impl<'runtime, P: RuntimePlatform> Lookup<'runtime, P> {
    #[inline]
    pub(super) fn new(runtime: &'runtime RuntimeInner<P>) -> Self {
        let reader = runtime.readers.register(runtime.platform());
        Self { index: &runtime.index, _reader: reader, not_send: PhantomData }
    }

    /// The instruction that `addr` is part of, such as one that was sampled or that faulted.
    #[inline]
    pub fn at(&self, addr: Addr) -> Option<Position<'_, P>> {
        // SAFETY: the result borrows this look-up, which is registered.
        Some(Position::new(unsafe { self.index.find(addr) }?, addr))
    }

    /// The call that returns to `addr`, which may lie just past its function.
    #[inline]
    pub fn returning_to(&self, addr: Addr) -> Option<Position<'_, P>> {
        self.at(Addr::new(addr.get().checked_sub(1)?))
    }
}

impl<P: RuntimePlatform> fmt::Debug for Lookup<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lookup({})", self.index.range())
    }
}
