//! The units that a heap's range is divided into.

use core::ops::Range;

use crate::platform::Access;

/// Blocks start and end on granules. One is a cache line, so writing a block never disturbs a core
/// that runs its neighbour.
pub(crate) const GRANULE: usize = 64;

/// Once a section is this large it grows by aligned pieces of this size, which a host can back
/// with one large page.
pub(super) const LARGE_PAGE: usize = 2 << 20;

/// The most that a call commits or copies in small pages beyond what it needs. It takes some 0.5 ms.
pub(super) const LONGEST_SMALL_STEP: usize = 512 << 10;

const LARGEST_RANGE: usize = 1 << 31;
const LARGEST_CHUNK: usize = 64 << 10;
/// A range with fewer chunks than this gets smaller ones, down to a page.
const PLENTY_OF_CHUNKS: usize = 256;

/// Bytes of the range, by their offsets from its start.
pub(super) type Extent = Range<usize>;

/// Chunks of the range, by their numbers.
pub(super) type Run = Range<usize>;

/// What a block holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Section {
    /// Machine code: readable and executable.
    Code,
    /// Constants: readable.
    ReadOnly,
    /// Variables: readable and writable, in memory that is private to the process.
    Writable,
    /// Machine code on whole pages of its own, which open and close in place under every strategy.
    /// It is for an emitter that writes at the address that it runs at.
    CodeInPlace,
    /// Constants on such pages.
    ReadOnlyInPlace,
}

impl Section {
    pub(super) const ALL: [Self; 5] =
        [Self::Code, Self::ReadOnly, Self::Writable, Self::CodeInPlace, Self::ReadOnlyInPlace];

    /// Whether its blocks can be run.
    #[inline]
    pub fn is_code(self) -> bool {
        matches!(self, Self::Code | Self::CodeInPlace)
    }

    pub(super) fn access(self) -> Access {
        match self {
            Self::Code | Self::CodeInPlace => Access::READ_EXECUTE,
            Self::ReadOnly | Self::ReadOnlyInPlace => Access::READ,
            Self::Writable => Access::READ_WRITE,
        }
    }
}

/// The length of a range, and of the chunks in which it is committed and shared out.
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    chunk_shift: u32,
    pub(super) chunks: usize,
}

impl Geometry {
    /// As many whole chunks as fit in `len` bytes, which may be none.
    pub(super) fn new(len: usize, page_size: usize) -> Self {
        let len = len.min(LARGEST_RANGE);
        let chunk_shift = (len / PLENTY_OF_CHUNKS).min(LARGEST_CHUNK).max(page_size).ilog2();
        Self { chunk_shift, chunks: len >> chunk_shift }
    }

    pub(super) fn len(self) -> usize {
        self.chunks << self.chunk_shift
    }

    #[inline]
    pub(super) fn chunk_len(self) -> usize {
        1 << self.chunk_shift
    }

    /// How many chunks make a large page, and at least one.
    #[inline]
    pub(super) fn large_page(self) -> usize {
        self.chunk_at(LARGE_PAGE).max(1)
    }

    /// What the start of the range is a multiple of.
    pub(super) fn alignment(self) -> usize {
        if self.len() >= 8 * LARGE_PAGE {
            LARGE_PAGE.max(self.chunk_len())
        } else {
            self.chunk_len()
        }
    }

    #[inline]
    pub(super) fn chunk_at(self, offset: usize) -> usize {
        offset >> self.chunk_shift
    }

    #[inline]
    pub(super) fn extent_of(self, run: &Run) -> Extent {
        run.start << self.chunk_shift..run.end << self.chunk_shift
    }

    /// The chunks that hold a part of `extent`.
    #[inline]
    pub(super) fn touched_by(self, extent: &Extent) -> Run {
        self.chunk_at(extent.start)..self.chunk_at(extent.end + self.chunk_len() - 1)
    }

    /// The chunks that lie wholly in `extent`, if there are any.
    #[inline]
    pub(super) fn inside(self, extent: &Extent) -> Option<Run> {
        let run = self.chunk_at(extent.start + self.chunk_len() - 1)..self.chunk_at(extent.end);
        (!run.is_empty()).then_some(run)
    }

    /// Where `section` starts to look for chunks. Keeping the sections apart lets the kernel merge
    /// the mappings of each.
    pub(super) fn search_start(self, section: Section) -> usize {
        match section {
            Section::Code => 0,
            Section::CodeInPlace => self.chunks / 2,
            Section::ReadOnly => self.chunks / 8 * 6,
            Section::ReadOnlyInPlace => self.chunks / 16 * 13,
            Section::Writable => self.chunks / 8 * 7,
        }
    }
}

/// An alignment of addresses, applied to offsets or chunk numbers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Alignment {
    /// A power of two.
    pub(super) unit: usize,
    /// The address of position zero, in the unit that positions count in.
    pub(super) origin: usize,
}

impl Alignment {
    /// The first aligned position that is not below `position`.
    #[inline]
    pub(super) fn round_up(self, position: usize) -> usize {
        position.saturating_add(self.origin.wrapping_add(position).wrapping_neg() & (self.unit - 1))
    }

    /// The same alignment, for positions that count in `len` bytes.
    pub(super) fn in_units_of(self, len: usize) -> Self {
        Self { unit: self.unit.div_ceil(len), origin: self.origin / len }
    }
}
