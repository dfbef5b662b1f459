//! What is known of one function of a batch, and how that is packed.
//!
//! ```text
//!  | padding | Counts | slots | locations | traps | safepoints | exception table | name |
//! ```
//!
//! These are its *details*. A function that has only a name has only the last part.

use core::{iter, slice};

use crate::runtime::RuntimeError;
use crate::runtime::lookup::{Rows, Shape};

/// One function for [`Runtime::publish_batch`](crate::runtime::Runtime::publish_batch). The offsets
/// in its tables count from its own start, and ascend.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Member<'a> {
    /// What tools call it.
    pub name: &'a str,
    /// Where its code starts in the batch's block.
    pub offset: u32,
    /// How long its code is.
    pub len: u32,
    /// The bytes of its stack frame.
    pub frame_size: u32,
    /// The bytecode offset, or none, of the code from each offset on.
    pub locations: &'a [(u32, Option<u32>)],
    /// If this is not empty, tools are told that the locations are lines of this file.
    pub source_file: &'a str,
    /// What a fault of the instruction at each offset means.
    pub traps: &'a [(u32, u32)],
    /// The stack slots that hold references during the call that returns to each offset.
    pub safepoints: &'a [(u32, &'a [u32])],
    /// Where its exception handlers are, in any format. The runtime only keeps a copy.
    pub exception_table: &'a [u8],
    pub(super) unwind_table: &'a [u8],
}

/// The lengths of the parts that follow it.
#[derive(Clone, Copy)]
struct Counts {
    frame_size: u32,
    slots: u32,
    tables: [Shape; 3],
    exception_bytes: u32,
}

pub(super) const TOO_LARGE: RuntimeError =
    RuntimeError::TooLarge("the names and tables of a batch take over 1 GiB");

impl<'a> Member<'a> {
    /// The most functions of one batch.
    pub const MAX_COUNT: usize = u8::MAX as usize;
    /// The greatest [`offset`](Self::offset).
    pub const MAX_OFFSET: u32 = u16::MAX as u32;

    /// A function of which nothing more is known.
    #[inline]
    pub const fn new(name: &'a str, offset: u32, len: u32) -> Self {
        Self {
            name,
            offset,
            len,
            frame_size: 0,
            locations: &[],
            source_file: "",
            traps: &[],
            safepoints: &[],
            exception_table: &[],
            unwind_table: &[],
        }
    }

    /// Gives the table that the runtime's observer is told of.
    ///
    /// # Safety
    ///
    /// As for [`Builder::unwind_table`](crate::runtime::Builder::unwind_table).
    pub const unsafe fn unwind_table(&mut self, table: &'a [u8]) {
        self.unwind_table = table;
    }

    #[inline]
    pub(super) fn has_only_a_name(&self) -> bool {
        let rows = self.locations.len() | self.traps.len() | self.safepoints.len();
        rows | self.exception_table.len() == 0 && self.frame_size == 0
    }

    /// Checks its tables, and gives where its details end if they start at `start`.
    #[inline]
    pub(super) fn end_of_details(&self, start: usize) -> Result<usize, RuntimeError> {
        let name_start = if self.has_only_a_name() { start } else { self.end_of_tables(start)? };
        Ok(name_start.saturating_add(self.name.len()))
    }

    fn end_of_tables(&self, start: usize) -> Result<usize, RuntimeError> {
        let counts = self.counts()?;
        let slots = (counts.slots as usize).saturating_mul(size_of::<u32>());
        let parts = [size_of::<Counts>(), slots, self.exception_table.len()];
        let parts = parts.into_iter().chain(counts.tables.map(Shape::bytes));
        Ok(parts.fold(start.next_multiple_of(align_of::<Counts>()), usize::saturating_add))
    }

    /// Writes its details, which have been [checked](Self::end_of_details), to the start of `room`.
    /// Returns how many bytes they take.
    #[inline]
    pub(super) fn write_details(&self, room: &mut [u8]) -> usize {
        let start = if self.has_only_a_name() { 0 } else { self.write_tables(room) };
        room[start..][..self.name.len()].copy_from_slice(self.name.as_bytes());
        start + self.name.len()
    }

    fn write_tables(&self, mut room: &mut [u8]) -> usize {
        let (counts, len) = (self.counts().expect("they were checked"), room.len());
        let padding = padding_at(room.as_ptr());
        let mut take = |len| room.split_off_mut(..len).expect("the room was measured");
        take(padding);
        // SAFETY: those bytes are aligned, and as many as it has.
        unsafe { take(size_of::<Counts>()).as_mut_ptr().cast::<Counts>().write(counts) };
        for (_, slots) in self.safepoints {
            for word in iter::once(slots.len() as u32).chain(slots.iter().copied()) {
                take(size_of::<u32>()).copy_from_slice(&word.to_ne_bytes());
            }
        }
        let [locations, traps, safepoints] = counts.tables;
        locations.write(self.location_rows(), take(locations.bytes()));
        traps.write(self.trap_rows(), take(traps.bytes()));
        safepoints.write(self.safepoint_rows(), take(safepoints.bytes()));
        take(self.exception_table.len()).copy_from_slice(self.exception_table);
        len - room.len()
    }

    fn counts(&self) -> Result<Counts, RuntimeError> {
        let len = self.len as usize;
        let slots: u64 = self.safepoints.iter().map(|(_, slots)| 1 + slots.len() as u64).sum();
        Ok(Counts {
            frame_size: self.frame_size,
            slots: slots.try_into().map_err(|_| TOO_LARGE)?,
            tables: [
                Shape::of("location", self.location_rows(), len)?,
                Shape::of("trap", self.trap_rows(), len)?,
                Shape::of("safepoint", self.safepoint_rows(), len)?,
            ],
            exception_bytes: self.exception_table.len().try_into().map_err(|_| TOO_LARGE)?,
        })
    }

    // The rows have the same values as in a record that has no inlined calls.

    fn location_rows(&self) -> impl Iterator<Item = (u32, u64)> {
        self.locations
            .iter()
            .map(|&(at, location)| (at, location.map_or(0, |it| u64::from(it) + 1)))
    }

    fn trap_rows(&self) -> impl Iterator<Item = (u32, u64)> {
        self.traps.iter().map(|&(at, code)| (at, code.into()))
    }

    fn safepoint_rows(&self) -> impl Iterator<Item = (u32, u64)> {
        self.safepoints.iter().scan(0, |next, &(at, slots)| {
            Some((at, core::mem::replace(next, *next + 1 + slots.len() as u64)))
        })
    }
}

/// The details of a function, unpacked.
#[derive(Default)]
pub(crate) struct Details<'a> {
    pub(crate) name: &'a str,
    pub(crate) frame_size: u32,
    pub(crate) locations: Rows<'a>,
    pub(crate) traps: Rows<'a>,
    pub(crate) safepoints: Rows<'a>,
    pub(crate) slots: &'a [u32],
    pub(crate) exception_table: &'a [u8],
}

impl<'a> Details<'a> {
    /// # Safety
    ///
    /// [`Member::write_details`] wrote exactly these `len` bytes, for a member that had only a name
    /// or more as `has_only_a_name` says. They do not change during `'a`.
    pub(super) unsafe fn read(start: *const u8, len: usize, has_only_a_name: bool) -> Self {
        let (mut details, mut at) = (Self::default(), start);
        // SAFETY: the caller's promise. The counts are aligned, and so are the slots after them.
        unsafe {
            if !has_only_a_name {
                at = at.add(padding_at(at));
                let counts = at.cast::<Counts>().read();
                at = at.add(size_of::<Counts>());
                details.frame_size = counts.frame_size;
                details.slots = slice::from_raw_parts(at.cast(), counts.slots as usize);
                at = at.add(size_of_val(details.slots));
                let mut take = |len| {
                    let part = slice::from_raw_parts(at, len);
                    at = at.add(len);
                    part
                };
                [details.locations, details.traps, details.safepoints] =
                    counts.tables.map(|shape| shape.read(take(shape.bytes())));
                details.exception_table = take(counts.exception_bytes as usize);
            }
            let name = slice::from_raw_parts(at, len - at.offset_from_unsigned(start));
            details.name = str::from_utf8_unchecked(name);
        }
        details
    }
}

/// How many bytes come before the [`Counts`] of details that begin at `start`.
fn padding_at(start: *const u8) -> usize {
    start.addr().wrapping_neg() % align_of::<Counts>()
}
