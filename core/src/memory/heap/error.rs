//! The heap's errors.

use crate::platform::{Addr, PlatformError};

/// Why a heap could not do what was asked. The heap and all its blocks are as they were.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HeapError {
    /// The heap's range has no gap for the block, and anywhere else would be out of reach.
    #[error("out of reach: no gap of {len} bytes is left in the heap's range of {range} bytes")]
    #[non_exhaustive]
    OutOfReach {
        /// The length of the block.
        len: usize,
        /// The length of the range.
        range: usize,
    },
    /// No free address space is within reach of the address that the heap should lie near.
    #[error("out of reach: no room for a heap near {0}")]
    NoRoomNear(Addr),
    /// The block would take the heap past its budget.
    #[error(
        "over budget: {len} more bytes, in whole chunks of {chunk}, would take the heap past its \
         budget of {budget} bytes"
    )]
    #[non_exhaustive]
    OverBudget {
        /// The length of the block.
        len: usize,
        /// The unit in which the heap commits memory.
        chunk: usize,
        /// The most that the heap may commit.
        budget: usize,
    },
    /// The platform has no more memory, address space or mappings.
    #[error(transparent)]
    OutOfMemory(PlatformError),
    /// The platform said no for another reason.
    #[error(transparent)]
    Refused(PlatformError),
    /// An alignment is not a power of two.
    #[error("the alignment {0} is not a power of two")]
    BadAlignment(usize),
    /// A write or a new length goes past the end of a draft, or a patch past that of its block.
    #[error("bytes that end at offset {end} do not fit a block of {len}")]
    #[non_exhaustive]
    PastTheEnd {
        /// The offset that would have been reached.
        end: usize,
        /// The length of the draft or the block.
        len: usize,
    },
    /// No published block of this heap starts at the address.
    #[error(
        "{0} is not the start of a live block of this heap (a draft is not live until published)"
    )]
    NotLive(Addr),
    /// No published block of this heap holds the address.
    #[error("{0} is not in a live block of this heap (a draft is not live until published)")]
    NotInBlock(Addr),
    /// The address is one that a block is written at, and the call needs the one that it runs at.
    #[error("{0} is where a block is written; subtract the write offset to get its own address")]
    WritableAddress(Addr),
    /// A write was to end at the border of two blocks, and only the one below is open.
    #[error(
        "{0} is just past a block that this thread has open, and starts one that it has not; pass \
         an address further inside the one that is meant"
    )]
    BetweenBlocks(Addr),
    /// `JITPORT_HEAP_STRATEGY` holds something other than the name of a strategy.
    #[error(
        "JITPORT_HEAP_STRATEGY must be guarded-views, two-views, switched-pages or flipped-pages"
    )]
    UnknownStrategy,
    /// The platform refused the strategy that `JITPORT_HEAP_STRATEGY` names.
    #[error("JITPORT_HEAP_STRATEGY names a strategy that this host refuses: {0}")]
    StrategyRefused(PlatformError),
}

impl From<PlatformError> for HeapError {
    fn from(error: PlatformError) -> Self {
        if error.is_out_of_memory() { Self::OutOfMemory(error) } else { Self::Refused(error) }
    }
}
