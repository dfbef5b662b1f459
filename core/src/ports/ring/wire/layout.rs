//! Where everything lies in a port's region.
//!
//! The region is 32-bit words in the machine's byte order, in lines of 64 bytes. It holds no
//! address, so each side maps it where it likes.
//!
//! | Line | Words |
//! |---|---|
//! | 0 | magic, version, bytes in a ring, most bytes in a message, bytes in a loan area; from word 8, one for the creator's doorbell and one for the opener's |
//! | 1 | the call line. CPUs fetch lines in pairs, so its neighbour is one that is seldom used. |
//! | 2 | the [`Control`] words of the ring that the creator reads |
//! | 3 | the same for the ring that the creator writes |
//! | 4 on | the two rings and then their loan areas, in the same order |
//!
//! The magic number is `0x4752706a`, and the first position is `0xfffffffc`. The control words are,
//! in order: the position released, reader asleep, the reader's state, writer asleep, writer
//! closed, whether the reader takes loans and the call line, and the number of loans returned.
//!
//! The call line holds a message of up to 48 bytes, and starts with the word 2. The stamp of a
//! record there is the ring position that it comes before, shifted left by two. The writer adds 2
//! in every second record, and 1 if the record is for the client.
//!
//! A reader overwrites the first word of each line of a ring that it has read with an old
//! position. It does so only for speed.

use core::ops::Deref;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::record::HEADER_WORDS;
use crate::ports::copy::{LINE, WORD};
use crate::sync::AtomicU32;

const MAGIC: u32 = u32::from_le_bytes(*b"jpRG");
const VERSION: u32 = 2;

/// Whether this build uses the call line and loans. One for a bare board leaves them out to save
/// space, which its peer learns from [`Control::takes_shortcuts`].
pub(crate) const HAS_SHORTCUTS: bool = cfg!(not(target_os = "none"));

pub(crate) const LINE_WORDS: usize = LINE / WORD;
pub(crate) const CELL: usize = 16;
pub(crate) const LINE_CELLS: u32 = (LINE / CELL) as u32;

const DOORBELL_WORD: usize = 8;
const CALL_LINE: usize = 1;
const CONTROL_LINE: usize = 2;
const FIRST_RING_LINE: usize = 4;

/// How many cells ahead a side prefetches: more than a busy writer fills during one cache miss.
const PREFETCH_DISTANCE: u32 = 32 * LINE_CELLS;

/// Positions start just before they wrap, so that every port exercises the wrapping at once.
pub(crate) const FIRST_POSITION: u32 = line_start(u32::MAX);

/// The position at which the line of `position` starts.
#[inline]
pub(crate) const fn line_start(position: u32) -> u32 {
    position & !(LINE_CELLS - 1)
}

/// The header of the record in `line`, and the words after it.
#[inline]
pub(crate) fn split_line(
    line: &[AtomicU32; LINE_WORDS],
) -> (&[AtomicU32; HEADER_WORDS], &[AtomicU32]) {
    line.split_first_chunk().expect("a line is longer than a header")
}

/// What a region is made of: `core`'s `AtomicU32`, or under `--cfg loom`, loom's.
pub type Word = AtomicU32;

/// A handle on the shared words of one port, such as `&'static [Word]`.
///
/// Every clone must give the same words. For speed, align them to 64 bytes.
pub trait Region: Deref<Target = [Word]> + Clone {}

impl<R: Deref<Target = [Word]> + Clone> Region for R {}

/// Why a region cannot be a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LayoutError {
    /// The region does not begin with the magic number.
    #[error("the region is not a jitport ring")]
    Magic,
    /// The region was laid out by this other version of the protocol.
    #[error("the peer's ring version is {0}, not {VERSION}: build both with one jitport")]
    Version(u32),
    /// A ring cannot have this length.
    #[error("a ring's length must be a power of two from 128 bytes to 1 GiB, not {0}")]
    RingLength(usize),
    /// A loan area cannot have this length.
    #[cfg(not(target_os = "none"))]
    #[error("the room for loans must be a multiple of 64 bytes up to 512 MiB, not {0}")]
    LoanLength(usize),
    /// The region is shorter than its rings.
    #[error("the region has {len} bytes, and the port needs {needed}")]
    #[non_exhaustive]
    TooSmall {
        /// The region's length.
        len: usize,
        /// What the port takes.
        needed: usize,
    },
}

/// The sizes of a port. Its creator chooses them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Limits {
    ring_len: usize,
    max_message: u32,
    #[cfg(not(target_os = "none"))]
    loan_len: usize,
}

impl Limits {
    /// Rings of 512 KiB, messages of up to 64 MiB, and no room for loans.
    pub const fn new() -> Self {
        Self {
            ring_len: 512 << 10,
            max_message: 64 << 20,
            #[cfg(not(target_os = "none"))]
            loan_len: 0,
        }
    }

    /// Sets the bytes in each of the two rings: a power of two from 128 to 1 GiB.
    pub const fn ring_len(self, ring_len: usize) -> Self {
        Self { ring_len, ..self }
    }

    /// Sets the most bytes in one message. It may be far more than a ring holds.
    pub const fn max_message(self, max_message: u32) -> Self {
        Self { max_message, ..self }
    }

    /// Sets the bytes, in each direction, for messages that are written in place: a multiple of 64
    /// up to 512 MiB.
    #[cfg(not(target_os = "none"))]
    pub const fn loan_len(self, loan_len: usize) -> Self {
        Self { loan_len, ..self }
    }

    const fn loan_area_len(self) -> usize {
        cfg_select! {
            target_os = "none" => 0,
            _ => self.loan_len,
        }
    }

    /// The bytes that a port with these limits takes.
    ///
    /// # Errors
    ///
    /// If a ring or a loan area cannot have the length that was set.
    pub const fn region_len(self) -> Result<usize, LayoutError> {
        #[cfg(not(target_os = "none"))]
        if !self.loan_len.is_multiple_of(LINE) || self.loan_len > 1 << 29 {
            return Err(LayoutError::LoanLength(self.loan_len));
        }
        if self.ring_len.is_power_of_two() && self.ring_len >= 2 * LINE && self.ring_len <= 1 << 30
        {
            Ok(FIRST_RING_LINE * LINE + 2 * (self.ring_len + self.loan_area_len()))
        } else {
            Err(LayoutError::RingLength(self.ring_len))
        }
    }

    fn check_fit(self, region: &[AtomicU32]) -> Result<(), LayoutError> {
        let (len, needed) = (region.len() * WORD, self.region_len()?);
        if len < needed { Err(LayoutError::TooSmall { len, needed }) } else { Ok(()) }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self::new()
    }
}

/// One end of a pair of rings, before it becomes a client, a server's port or a byte stream.
#[derive(Debug)]
pub struct Port<R> {
    region: R,
    /// A private copy, since the peer could change the header after it has been checked.
    limits: Limits,
    /// 0 for the creator and 1 for the opener. Each reads the ring of its number.
    side: usize,
}

impl<R: Region> Port<R> {
    /// Lays out a new port in `region`, whatever that holds, and returns the first end.
    ///
    /// # Errors
    ///
    /// If a ring cannot have that length, or `region` is too small.
    pub fn create(region: R, limits: Limits) -> Result<Self, LayoutError> {
        limits.check_fit(&region)?;
        let port = Self { region, limits, side: 0 };
        let (magic, rest) = (&port.region[0], &port.region[1..FIRST_RING_LINE * LINE_WORDS]);
        let header =
            [VERSION, limits.ring_len as u32, limits.max_message, limits.loan_area_len() as u32];
        for (index, word) in rest.iter().enumerate() {
            word.store(header.get(index).copied().unwrap_or(0), Relaxed);
        }
        for ring in [port.incoming(), port.outgoing()] {
            ring.control().released.store(FIRST_POSITION, Relaxed);
            ring.stamp(FIRST_POSITION).store(!FIRST_POSITION, Relaxed);
        }
        // The peer may lend before this side has begun to read.
        if HAS_SHORTCUTS {
            port.incoming().control().takes_shortcuts.store(1, Relaxed);
        }
        // This is no ring's first stamp there.
        rest[CALL_LINE * LINE_WORDS - 1].store(2, Relaxed);
        magic.store(MAGIC, Release);
        Ok(port)
    }

    /// Checks the port that a peer has created in `region`, and returns the second end.
    ///
    /// # Errors
    ///
    /// If `region` holds no port, one of another version, or one that does not fit it.
    pub fn open(region: R) -> Result<Self, LayoutError> {
        let [magic, version, ring_len, max_message, _loan_len] =
            region.first_chunk().ok_or(LayoutError::Magic)?;
        if magic.load(Acquire) != MAGIC {
            return Err(LayoutError::Magic);
        }
        let version = version.load(Relaxed);
        if version != VERSION {
            return Err(LayoutError::Version(version));
        }
        let limits = Limits::new()
            .ring_len(ring_len.load(Relaxed) as usize)
            .max_message(max_message.load(Relaxed));
        #[cfg(not(target_os = "none"))]
        let limits = limits.loan_len(_loan_len.load(Relaxed) as usize);
        limits.check_fit(&region)?;
        Ok(Self { region, limits, side: 1 })
    }

    /// The indices of two words that the protocol leaves to doorbells, such as futexes: this end's,
    /// and the other's. They start as zero.
    pub fn doorbell_words(&self) -> [usize; 2] {
        [self.side, 1 - self.side].map(|side| DOORBELL_WORD + side)
    }

    pub(crate) fn max_message(&self) -> usize {
        self.limits.max_message as usize
    }

    pub(crate) fn incoming(&self) -> Ring<R> {
        self.ring(self.side == 1)
    }

    pub(crate) fn outgoing(&self) -> Ring<R> {
        self.ring(self.side == 0)
    }

    fn ring(&self, is_second: bool) -> Ring<R> {
        let Limits { ring_len, .. } = self.limits;
        Ring {
            region: self.region.clone(),
            is_second,
            start: FIRST_RING_LINE * LINE_WORDS + usize::from(is_second) * (ring_len / WORD),
            cells: (ring_len / CELL) as u32,
            loan_words: (self.limits.loan_area_len() / WORD) as u32,
        }
    }
}

/// The words of one ring.
pub(crate) struct Ring<R> {
    region: R,
    is_second: bool,
    start: usize,
    cells: u32,
    loan_words: u32,
}

/// What a ring's two sides tell each other besides records. These words seldom change, so their
/// line stays in both sides' caches.
pub(crate) struct Control<'a> {
    /// The writer may reuse the lines before this position.
    pub(crate) released: &'a AtomicU32,
    pub(crate) reader_asleep: &'a AtomicU32,
    /// A [`ReaderState`](super::record::ReaderState).
    pub(crate) reader_state: &'a AtomicU32,
    pub(crate) writer_asleep: &'a AtomicU32,
    /// 1 once the last record is written, and 0 before.
    pub(crate) writer_closed: &'a AtomicU32,
    /// 1 if the reader takes records from the call line, and loans.
    pub(crate) takes_shortcuts: &'a AtomicU32,
    /// How many loans the reader has finished with.
    pub(crate) loans_returned: &'a AtomicU32,
}

impl<R: Region> Ring<R> {
    #[inline]
    pub(crate) fn cells(&self) -> u32 {
        self.cells
    }

    #[inline]
    pub(crate) fn control(&self) -> Control<'_> {
        let [
            released,
            reader_asleep,
            reader_state,
            writer_asleep,
            writer_closed,
            takes_shortcuts,
            loans_returned,
            ..,
        ] = &self.first_lines()[CONTROL_LINE + self.number()];
        Control {
            released,
            reader_asleep,
            reader_state,
            writer_asleep,
            writer_closed,
            takes_shortcuts,
            loans_returned,
        }
    }

    /// The header of the record in the call line, and the words after it.
    #[inline]
    pub(crate) fn call_line(&self) -> (&[AtomicU32; HEADER_WORDS], &[AtomicU32]) {
        split_line(self.call_line_words())
    }

    #[inline]
    pub(crate) fn call_line_words(&self) -> &[AtomicU32; LINE_WORDS] {
        &self.first_lines()[CALL_LINE]
    }

    /// The stamp in the call line of a record that comes before `position`, and after `line_records`
    /// others there. The low bits tell it from the one before it, and from the other ring's.
    #[inline]
    pub(crate) fn call_line_stamp(&self, position: u32, line_records: u32) -> u32 {
        position << 2 | (line_records & 1) << 1 | self.number() as u32
    }

    /// Where this ring's writer puts loans.
    pub(crate) fn loan_area(&self) -> &[AtomicU32] {
        &self.region[self.loan_area_start()..][..self.loan_words as usize]
    }

    /// The index in the region of the loan area's first word.
    pub(crate) fn loan_area_start(&self) -> usize {
        let first_area = FIRST_RING_LINE * LINE_WORDS + 2 * self.cells as usize * (CELL / WORD);
        first_area + self.number() * self.loan_words as usize
    }

    /// The first word of the cell at `position`.
    #[inline]
    pub(crate) fn stamp(&self, position: u32) -> &AtomicU32 {
        &self.region[self.index(position)]
    }

    /// The header of the record at `position`, and the words after it. Only those before the ring's
    /// end may be used.
    #[inline]
    pub(crate) fn record(&self, position: u32) -> (&[AtomicU32; HEADER_WORDS], &[AtomicU32]) {
        self.region[self.index(position)..]
            .split_first_chunk()
            .expect("`check_fit` has checked the length")
    }

    /// The words from `position` to the ring's end.
    #[inline]
    pub(crate) fn words_to_end(&self, position: u32) -> &[AtomicU32] {
        &self.region[self.index(position)..self.start + self.cells as usize * (CELL / WORD)]
    }

    /// What a side that is at `position` should prefetch. The pointer must not be dereferenced.
    #[inline]
    pub(crate) fn lines_ahead(&self, position: u32) -> *const AtomicU32 {
        self.region.as_ptr().wrapping_add(self.index(position.wrapping_add(PREFETCH_DISTANCE)))
    }

    #[inline]
    pub(crate) fn cells_to_end(&self, position: u32) -> u32 {
        self.cells - (position & (self.cells - 1))
    }

    #[inline]
    fn number(&self) -> usize {
        self.is_second.into()
    }

    /// The lines before the rings. One bounds check covers every word in them.
    #[inline]
    fn first_lines(&self) -> &[[AtomicU32; LINE_WORDS]; FIRST_RING_LINE] {
        self.region.as_chunks().0.first_chunk().expect("`check_fit` has checked the length")
    }

    #[inline]
    fn index(&self, position: u32) -> usize {
        self.start + (position & (self.cells - 1)) as usize * (CELL / WORD)
    }
}
