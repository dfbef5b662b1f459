//! From an address to the block that holds it.

use super::geometry::Extent;
use super::shards::section_of;
use super::{Heap, HeapError, Section};
use crate::platform::{Addr, HeapPlatform, Span};

/// A published block, as [`Heap::find`] sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Found {
    /// The addresses of its bytes.
    pub span: Span,
    /// What it holds.
    pub section: Section,
}

/// A byte of a published block.
pub(super) struct Place {
    pub(super) offset: usize,
    pub(super) block: Extent,
    pub(super) section: Section,
}

impl<P: HeapPlatform> Heap<P> {
    /// The published block that holds `addr`. An empty block holds its own address.
    ///
    /// This takes no lock and makes no system call, so a signal handler may call it, even one that
    /// interrupts the heap. Its time does not grow with the heap or the block.
    pub fn find(&self, addr: Addr) -> Option<Found> {
        let Place { block, section, .. } = self.place_at(self.offset_of(addr)?)?;
        Some(Found { span: self.common.backing.span(&block), section })
    }

    /// The place of `addr`, which may also be the address that the byte is written at.
    pub(super) fn place_to_write(&self, addr: Addr) -> Result<Place, HeapError> {
        let backing = &self.common.backing;
        let place = match self.offset_of(addr) {
            Some(offset) => self.place_at(offset),
            None => (backing.offset_of_alias(addr).and_then(|offset| self.place_at(offset)))
                .filter(|place| backing.is_in_file(place.section)),
        };
        place.ok_or(HeapError::NotInBlock(addr))
    }

    /// The error for an `addr` at which no block runs: `otherwise`, unless one is written there.
    #[cold]
    pub(super) fn explain_miss(&self, addr: Addr, otherwise: HeapError) -> HeapError {
        let is_alias = self.offset_of(addr).is_none() && self.place_to_write(addr).is_ok();
        if is_alias { HeapError::WritableAddress(addr) } else { otherwise }
    }

    pub(super) fn place_at(&self, offset: usize) -> Option<Place> {
        let (block, owner) = self.common.table.block_at(offset)?;
        Some(Place { offset, block, section: section_of(owner) })
    }
}
