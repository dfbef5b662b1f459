//! Slabs of address space, in which a linker places regions of segments.

#![allow(unsafe_code, reason = "writes and protects pages; the table's rules say who may")]

mod error;
mod load;
mod operations;
mod range;
mod region;
mod request;
mod table;
#[cfg(test)]
mod tests;

use core::fmt;

pub use error::SlabError;
pub(crate) use operations::Slabs;
pub use request::{Action, ActionPair, ActionRunner, Lifetime, Segment};

use crate::collections::Errors;
use crate::platform::{Addr, Pages, Platform, Span};

/// The usual length of the range that small slabs share: 1.5 GiB, or 128 MiB on a 32-bit host.
///
/// A 32-bit displacement reaches 2 GiB. The rest is for the libraries mapped on either side, whose
/// data a position-independent executable's objects address directly.
pub const DEFAULT_RANGE: usize = if usize::BITS >= 64 { 3 << 29 } else { 1 << 27 };

type Failures<R, P> = Errors<SlabError<<R as ActionRunner>::Error>, P>;

/// Memory for a linker that lays it out itself.
///
/// The linker [reserves](Self::reserve) a *slab*, links against its addresses, and then
/// [initializes](Self::initialize) a *region* of segments inside it. Later it
/// [deinitializes](Self::deinitialize) the region or [releases](Self::release) the whole slab.
/// Dropping the map [shuts it down](Self::shutdown).
///
/// Any thread may call any method, and so may an action. Each takes logarithmic time in the
/// number of slabs and regions. Records come from `P`, and slabs from `M`.
///
/// The child of a `fork` has a copy of the map, if `M` [holds forks off](Pages::hold_off_forks). A
/// slab that another thread was changing at the fork stays [busy](SlabError::Busy) there.
///
/// A released slab's addresses are used again only after a quarter of the range has been released
/// since, or when nothing else fits, so a stale address faults. A segment gets the access that the
/// linker asks for, even both write and execute.
pub struct SlabMap<P: Platform, R: ActionRunner, M: Pages = P> {
    slabs: Slabs<P, M>,
    runner: R,
}

impl<P: Platform, R: ActionRunner> SlabMap<P, R> {
    /// A map whose small slabs share one range of [`DEFAULT_RANGE`] bytes.
    pub fn new(platform: &P, runner: R) -> Self {
        Self::with_pages(platform, runner, platform.clone(), DEFAULT_RANGE)
    }
}

impl<P: Platform, R: ActionRunner, M: Pages> SlabMap<P, R, M> {
    /// A map that takes its slabs from `pages`.
    ///
    /// Slabs of up to an eighth of the range share it. It is reserved on first use: `range_len`
    /// bytes, or under an address-space limit at most half of what is left. Zero gives every slab
    /// a reservation of its own, and so do pages that [cost memory](Pages::reserving_is_free) to
    /// reserve.
    pub fn with_pages(platform: &P, runner: R, pages: M, range_len: usize) -> Self {
        Self { slabs: Slabs::new(platform, pages, range_len), runner }
    }

    /// Reserves a slab of at least `len` bytes: writable, zero, and taking memory as it is used.
    ///
    /// A slab of no bytes is at address zero, and needs no release.
    ///
    /// # Errors
    ///
    /// [`SlabError::OutOfReach`] if the slab is small and the range is full,
    /// [`SlabError::Detached`], or the platform's refusal.
    pub fn reserve(&self, len: usize) -> Result<Span, SlabError<R::Error>> {
        self.slabs.reserve(len)
    }

    /// Makes a region of `segments`, all in one slab, and returns its key: the address of the
    /// lowest standard segment that is not empty.
    ///
    /// The segments are filled and protected, the finalize actions run in order, and then the
    /// finalize-only segments are freed.
    ///
    /// # Errors
    ///
    /// A malformed request is refused before memory is touched. After a later failure the dealloc
    /// actions of the earlier pairs have run, last to first, and the pages are free again.
    pub fn initialize(
        &self,
        segments: &[Segment<'_>],
        actions: &[ActionPair<'_>],
    ) -> Result<Addr, Failures<R, P>> {
        self.slabs.initialize(&self.runner, segments, actions)
    }

    /// Ends the regions with these keys, last to first.
    ///
    /// A region's dealloc actions run last to first. Then its pages give their memory back, and are
    /// as [`reserve`](Self::reserve) left them.
    ///
    /// # Errors
    ///
    /// All keys are tried, and every error is returned: [`SlabError::UnknownRegion`],
    /// [`SlabError::Detached`], a failed action or the platform's refusal.
    pub fn deinitialize(&self, keys: &[Addr]) -> Result<(), Failures<R, P>> {
        self.slabs.deinitialize(&self.runner, keys)
    }

    /// Frees the slabs that start at `bases`, last to first.
    ///
    /// First the dealloc actions of a slab's regions run, from the newest region to the oldest.
    ///
    /// # Errors
    ///
    /// All slabs are tried, and every error is returned: [`SlabError::UnknownSlab`],
    /// [`SlabError::Busy`], [`SlabError::Detached`], a failed action or the platform's refusal.
    pub fn release(&self, bases: &[Addr]) -> Result<(), Failures<R, P>> {
        self.slabs.release(&self.runner, bases)
    }

    /// Keeps everything as it is until [`shutdown`](Self::shutdown), for when the linker has gone
    /// and its code runs on. Every later request is refused.
    pub fn detach(&self) {
        self.slabs.detach();
    }

    /// Detaches, and frees everything.
    ///
    /// The dealloc actions of all regions run first, from the newest region to the oldest, since
    /// one may be code in another slab. Then the slabs go, from the highest address to the lowest.
    ///
    /// # Errors
    ///
    /// Every failed action and refusal, and [`SlabError::Busy`] for each slab that is left because
    /// a request is using it.
    pub fn shutdown(&self) -> Result<(), Failures<R, P>> {
        self.slabs.shutdown(&self.runner)
    }
}

impl<P: Platform, R: ActionRunner, M: Pages> Drop for SlabMap<P, R, M> {
    fn drop(&mut self) {
        // Whoever wants the errors calls `shutdown` first.
        let _ = self.shutdown();
    }
}

impl<P: Platform, R: ActionRunner, M: Pages> fmt::Debug for SlabMap<P, R, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SlabMap").finish_non_exhaustive()
    }
}
