//! How a function's exits are packed: one array of each kind of record, shared by them all.

use core::ops::Range;

use super::{Epilogue, ExitError, LiveValue, Location, Ownership, Register, Representation};
use crate::collections::List;
use crate::platform::Platform;
use crate::runtime::FrameState;
use crate::runtime::profile::histogram::{Counters, Histogram, ROWS};
use crate::sync::{AtomicU32, AtomicUsize};

/// In place of a value's index: an empty slot, or no guilty value.
pub(super) const NO_VALUE: u16 = u16::MAX;

pub(super) struct Tables<P: Platform> {
    pub(super) exits: List<PackedExit, P>,
    pub(super) frames: List<PackedFrame, P>,
    /// Each frame's locals and then its operand stack, as indices among its exit's values.
    pub(super) slots: List<u16, P>,
    pub(super) values: List<PackedValue, P>,
    /// The constants that 32 signed bits cannot hold.
    pub(super) constants: List<u64, P>,
    pub(super) epilogues: List<Epilogue, P>,
    /// Return offsets in order, each with the index of its exit.
    pub(super) by_return: List<(u32, u32), P>,
}

/// A range of one of the arrays, in fewer bytes than a `Range`.
#[derive(Clone, Copy, Default)]
pub(super) struct Run {
    pub(super) start: u32,
    pub(super) len: u16,
}

impl Run {
    pub(super) fn range(self) -> Range<usize> {
        self.start as usize..self.start as usize + usize::from(self.len)
    }

    /// An empty run at the end of `array`, whose items are `what`.
    pub(super) fn after<T>(array: &[T], what: &'static str) -> Result<Self, ExitError> {
        Ok(Self { start: next_index(array, what)?, len: 0 })
    }

    /// The run with one more of `what`.
    pub(super) fn grown(self, what: &'static str) -> Result<Self, ExitError> {
        let too_many = ExitError::TooMany { what, limit: u16::MAX.into() };
        Ok(Self { len: self.len.checked_add(1).ok_or(too_many)?, ..self })
    }
}

/// The index of what is next pushed to `array`, whose items are `what`.
pub(super) fn next_index<T>(array: &[T], what: &'static str) -> Result<u32, ExitError> {
    const LIMIT: u32 = i32::MAX as u32;
    let index = u32::try_from(array.len()).ok().filter(|&index| index < LIMIT);
    index.ok_or(ExitError::TooMany { what, limit: LIMIT })
}

/// What the compiler says of an exit, which never changes afterwards.
#[derive(Clone, Copy)]
pub(super) struct Description {
    pub(super) reason: u32,
    pub(super) values: Run,
    pub(super) frames: Run,
    pub(super) stored_len: u32,
    pub(super) return_offset: Option<u32>,
    pub(super) epilogue: Option<u16>,
    pub(super) guilty: u16,
}

pub(super) struct PackedExit {
    pub(super) description: Description,
    pub(super) failures: AtomicU32,
    counters: Counters,
    offenders: [AtomicUsize; ROWS],
}

impl PackedExit {
    pub(super) fn new(description: Description) -> Self {
        let (failures, counters, offenders) = Default::default();
        Self { description, failures, counters, offenders }
    }

    pub(super) fn offenders(&self) -> Histogram<'_> {
        Histogram::new(&self.counters, &self.offenders)
    }
}

#[derive(Clone, Copy)]
pub(super) struct PackedFrame {
    pub(super) bytecode_offset: u32,
    pub(super) slots: Run,
    pub(super) locals: u16,
    pub(super) state: FrameState,
}

#[derive(Clone, Copy)]
enum Kind {
    Register,
    Stack,
    Address,
    Stored,
    SmallConstant,
    LargeConstant,
    Dead,
}

#[derive(Clone, Copy)]
pub(super) struct PackedValue {
    /// An offset, a small constant, or the index of a large one.
    number: i32,
    pub(super) uses: u16,
    kind: Kind,
    register: Register,
    representation: Representation,
    ownership: Ownership,
}

#[cfg(not(loom))]
const _: () = assert!(
    size_of::<PackedValue>() == 12
        && size_of::<PackedFrame>() == 16
        && size_of::<PackedExit>() <= 112
);

impl<P: Platform> Tables<P> {
    pub(super) fn new(platform: &P) -> Self {
        Self {
            exits: List::new(platform),
            frames: List::new(platform),
            slots: List::new(platform),
            values: List::new(platform),
            constants: List::new(platform),
            epilogues: List::new(platform),
            by_return: List::new(platform),
        }
    }

    /// Appends a value that has been checked. On failure nothing changes.
    pub(super) fn push_value(&mut self, value: LiveValue) -> Result<(), ExitError> {
        self.values.reserve(1)?;
        let LiveValue { location, representation, ownership, uses } = value;
        let unused = Register::RESULTS[0];
        let (kind, register, number) = match location {
            Location::Register(register) => (Kind::Register, register, 0),
            Location::Stack(base, offset) => (Kind::Stack, base, offset),
            Location::Address(base, offset) => (Kind::Address, base, offset),
            Location::Stored(offset) => (Kind::Stored, unused, offset.cast_signed()),
            Location::Dead => (Kind::Dead, unused, 0),
            Location::Constant(bits) => match i32::try_from(bits.cast_signed()) {
                Ok(small) => (Kind::SmallConstant, unused, small),
                Err(_) => {
                    let index = next_index(&self.constants, "constants in a function")?;
                    self.constants.push(bits)?;
                    (Kind::LargeConstant, unused, index.cast_signed())
                }
            },
        };
        let packed = PackedValue { number, uses, kind, register, representation, ownership };
        Ok(self.values.push(packed)?)
    }

    pub(super) fn unpack(&self, value: PackedValue) -> LiveValue {
        let PackedValue { number, uses, kind, register, representation, ownership } = value;
        let location = match kind {
            Kind::Register => Location::Register(register),
            Kind::Stack => Location::Stack(register, number),
            Kind::Address => Location::Address(register, number),
            Kind::Stored => Location::Stored(number.cast_unsigned()),
            Kind::SmallConstant => Location::Constant(i64::from(number).cast_unsigned()),
            Kind::LargeConstant => Location::Constant(self.constants[number as usize]),
            Kind::Dead => Location::Dead,
        };
        LiveValue { location, representation, ownership, uses }
    }

    /// Where `offset` is in `by_return`, or where it belongs.
    pub(super) fn search(&self, offset: u32) -> Result<usize, usize> {
        self.by_return.binary_search_by_key(&offset, |&(offset, _)| offset)
    }

    pub(super) fn checkpoint(&self) -> Checkpoint {
        Checkpoint([self.frames.len(), self.slots.len(), self.values.len(), self.constants.len()])
    }

    /// Drops the frames and values that came after `checkpoint`.
    pub(super) fn roll_back(&mut self, Checkpoint([frames, slots, values, constants]): Checkpoint) {
        self.frames.truncate(frames);
        self.slots.truncate(slots);
        self.values.truncate(values);
        self.constants.truncate(constants);
    }
}

/// The lengths of the arrays at one moment, to [roll back](Tables::roll_back) to.
#[derive(Clone, Copy)]
pub(super) struct Checkpoint([usize; 4]);
