//! From an address to a position, on any thread or in a signal handler.

use core::fmt;

use super::index::Reader;
use super::{Function, Position, Runtime};
use crate::platform::{Addr, RuntimePlatform};

impl<P: RuntimePlatform> Runtime<P> {
    /// Starts looking addresses up, on any thread, inside or not.
    ///
    /// This, all that a [`Lookup`] does and all that a [`Position`] does are safe in a signal handler,
    /// whatever it interrupts: none of them locks, allocates or waits. So is reading the
    /// [`Function`], but not holding, retiring, invalidating or patching it, nor anything that calls
    /// a hook or visits its references.
    ///
    /// # Panics
    ///
    /// It may if 2³¹ look-ups are under way or were leaked, or 2¹⁵ on a 32-bit host.
    #[inline]
    pub fn lookup(&self) -> Lookup<'_, P> {
        Lookup { reader: self.hub.index.read() }
    }
}

/// Finds functions by address, retired ones too. What it finds is not freed until it is dropped, so
/// keep it briefly, and not across a `fork`.
#[must_use]
pub struct Lookup<'runtime, P: RuntimePlatform> {
    reader: Reader<'runtime, Function<P>, P>,
}

impl<P: RuntimePlatform> Lookup<'_, P> {
    /// The instruction that `addr` is part of, such as one that was sampled or that faulted.
    #[inline]
    pub fn at(&self, addr: Addr) -> Option<Position<'_, P>> {
        Some(Position::new(self.reader.find(addr)?, addr))
    }

    /// The call that returns to `addr`, which may lie just past its function.
    #[inline]
    pub fn returning_to(&self, addr: Addr) -> Option<Position<'_, P>> {
        self.at(Addr::new(addr.get().checked_sub(1)?))
    }
}

impl<P: RuntimePlatform> fmt::Debug for Lookup<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lookup({})", self.reader.range())
    }
}
