//! Why a slab map refused or failed.

use crate::platform::{Addr, PlatformError, Span};

/// An error of a [`SlabMap`](super::SlabMap) whose actions fail with `E`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SlabError<E> {
    /// The range that keeps small slabs within reach of each other has no gap large enough.
    #[error("no gap of {wanted} bytes is left within branch reach, in {range}")]
    #[non_exhaustive]
    OutOfReach {
        /// The size of the slab.
        wanted: usize,
        /// The range.
        range: Span,
    },
    /// A segment does not start on a page boundary.
    #[error("segment {0} does not start on a page boundary")]
    Misaligned(Span),
    /// A segment's content is longer than the segment.
    #[error("{content_len} bytes of content do not fit in segment {segment}")]
    #[non_exhaustive]
    ContentTooLong {
        /// The segment.
        segment: Span,
        /// The length of its content.
        content_len: usize,
    },
    /// A segment is not inside the slab that holds its region's key.
    #[error("segment {0} lies outside its slab")]
    OutsideSlab(Span),
    /// A segment shares a page with another, of the same request or an earlier one.
    #[error("segment {segment} overlaps {other}, which is in use")]
    #[non_exhaustive]
    Overlap {
        /// The pages of the segment.
        segment: Span,
        /// The pages of the other.
        other: Span,
    },
    /// The request has no standard segment with any bytes, so it has no key.
    #[error("the request has no standard segment")]
    NoStandardSegment,
    /// No slab starts at this address.
    #[error("no slab starts at {0}")]
    UnknownSlab(Addr),
    /// No region has this key.
    #[error("no region has the key {0}")]
    UnknownRegion(Addr),
    /// A region of this slab is being initialized or deinitialized right now.
    #[error("the slab at {0} is in use by another request")]
    Busy(Addr),
    /// The map was detached or shut down.
    #[error("the slab map is detached")]
    Detached,
    /// An action failed.
    #[error("the action at {function} failed: {error}")]
    #[non_exhaustive]
    Action {
        /// The action's function.
        function: Addr,
        /// What the runner said.
        error: E,
    },
    /// The platform refused.
    #[error(transparent)]
    Platform(#[from] PlatformError),
}
