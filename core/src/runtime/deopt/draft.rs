//! Describing one exit.

use core::fmt;

use super::tables::{
    Checkpoint, Description, NO_VALUE, PackedExit, PackedFrame, Run, Tables, next_index,
};
use super::{Epilogue, ExitError, LiveValue, Location, Operands, Ownership, Representation};
use crate::platform::Platform;
use crate::runtime::FrameState;

/// An exit that is being described. Values are numbered from 0 in the order in which they are
/// added, and frames refer to them by number.
///
/// A step that fails changes nothing. A draft that is dropped unfinished leaves no trace.
///
/// # Errors
///
/// Any step may give [`ExitError::TooMany`] or [`ExitError::Platform`]. The methods name their
/// other errors.
#[must_use = "the exit is added only by `finish`"]
pub struct ExitDraft<'exits, P: Platform> {
    tables: &'exits mut Tables<P>,
    /// Dropping the draft rolls the tables back to this.
    committed: Checkpoint,
    exit: Description,
    epilogue: Option<Epilogue>,
}

impl<'exits, P: Platform> ExitDraft<'exits, P> {
    pub(super) fn new(tables: &'exits mut Tables<P>, reason: u32) -> Result<Self, ExitError> {
        let exit = Description {
            reason,
            values: Run::after(&tables.values, "values in a function")?,
            frames: Run::after(&tables.frames, "frames in a function")?,
            stored_len: 0,
            return_offset: None,
            epilogue: None,
            guilty: NO_VALUE,
        };
        Ok(Self { committed: tables.checkpoint(), tables, exit, epilogue: None })
    }

    /// Adds a live value, and returns its number.
    ///
    /// # Errors
    ///
    /// [`ExitError::TooNarrow`], [`ExitError::VectorAsBase`] or [`ExitError::NotCountable`].
    pub fn value(
        &mut self,
        location: Location,
        representation: Representation,
        ownership: Ownership,
    ) -> Result<u16, ExitError> {
        let value = LiveValue { location, representation, ownership, uses: 0 };
        value.check()?;
        let values = self.exit.values.grown("values in an exit")?;
        self.tables.push_value(value)?;
        if let Location::Stored(offset) = location {
            self.exit.stored_len = self.exit.stored_len.max(offset + representation.size() as u32);
        }
        self.exit.values = values;
        Ok(values.len - 1)
    }

    /// Adds a value that the code will store before it calls a helper, after the others that it
    /// stores. Returns its number, and the offset to store it at, a multiple of its size.
    ///
    /// # Errors
    ///
    /// [`ExitError::NotCountable`].
    pub fn stored(
        &mut self,
        representation: Representation,
        ownership: Ownership,
    ) -> Result<(u16, u32), ExitError> {
        let offset = self.exit.stored_len.next_multiple_of(representation.size() as u32);
        Ok((self.value(Location::Stored(offset), representation, ownership)?, offset))
    }

    /// Adds the `operands` of a stack map's record as values. LLVM knows only where they are, so
    /// `meanings` has an entry for each.
    ///
    /// # Errors
    ///
    /// [`ExitError::OperandCount`], [`ExitError::NotCaptured`], [`ExitError::PartOfRegister`], or
    /// as for [`value`](Self::value).
    pub fn import(
        &mut self,
        operands: Operands<'_>,
        meanings: &[(Representation, Ownership)],
    ) -> Result<(), ExitError> {
        if operands.len() != meanings.len() {
            let (operands, described) = (operands.len(), meanings.len());
            return Err(ExitError::OperandCount { operands, described });
        }
        self.all_or_nothing(|draft| {
            operands.zip(meanings).try_for_each(|(operand, &(representation, ownership))| {
                if representation.size() > operand.size() {
                    return Err(ExitError::TooNarrow { representation, size: operand.size() });
                }
                draft.value(operand.location()?, representation, ownership).map(drop)
            })
        })
    }

    /// Adds a frame that resumes at `bytecode_offset`: the outermost first, then each callee that
    /// was inlined into the last. A slot is the number of a value, or `None` if it is empty.
    ///
    /// A frame has at most 65,535 slots. Frames share the exit's values, so a value that is in
    /// several slots is read once. Publishing checks that the frames form a chain of inlined calls.
    ///
    /// # Errors
    ///
    /// [`ExitError::FrameOrder`], or [`ExitError::NoSuchValue`].
    pub fn frame(
        &mut self,
        state: FrameState,
        bytecode_offset: u32,
        locals: impl IntoIterator<Item = Option<u16>>,
        stack: impl IntoIterator<Item = Option<u16>>,
    ) -> Result<(), ExitError> {
        let caller = self.tables.frames[self.exit.frames.range()].last();
        if !caller.map_or(state == FrameState::OUTERMOST, |caller| caller.state < state) {
            return Err(ExitError::FrameOrder(state));
        }
        self.all_or_nothing(|draft| {
            let first = Run::after(&draft.tables.slots, "slots in a function")?;
            let locals = draft.push_slots(first, locals)?;
            let slots = draft.push_slots(locals, stack)?;
            draft.exit.frames = draft.exit.frames.grown("frames in an exit")?;
            let frame = PackedFrame { bytecode_offset, slots, locals: locals.len, state };
            Ok(draft.tables.frames.push(frame)?)
        })
    }

    /// Names the value that failed the guard.
    ///
    /// # Errors
    ///
    /// [`ExitError::NoSuchValue`].
    pub fn guilty(&mut self, value: u16) -> Result<(), ExitError> {
        self.exit.guilty = self.existing(value)?;
        Ok(())
    }

    /// Lets [`Exits::at_return_offset`](super::Exits::at_return_offset) find the exit: its call
    /// returns `offset` bytes into the function's code.
    ///
    /// # Errors
    ///
    /// [`ExitError::SameReturnOffset`].
    pub fn return_offset(&mut self, offset: u32) -> Result<(), ExitError> {
        if let Ok(position) = self.tables.search(offset) {
            let exit = self.tables.by_return[position].1;
            return Err(ExitError::SameReturnOffset { offset, exit });
        }
        self.exit.return_offset = Some(offset);
        Ok(())
    }

    /// Says how to return from the exit to the function's caller.
    pub fn epilogue(&mut self, epilogue: Epilogue) {
        self.epilogue = Some(epilogue);
    }

    /// Adds the exit, and returns its index.
    pub fn finish(mut self) -> Result<u32, ExitError> {
        let index = next_index(&self.tables.exits, "exits in a function")?;
        self.count_uses()?;
        self.tables.exits.reserve(1)?;
        self.tables.by_return.reserve(self.exit.return_offset.iter().len())?;
        self.exit.epilogue =
            self.epilogue.take().map(|new| self.intern_epilogue(new)).transpose()?;

        if let Some(offset) = self.exit.return_offset {
            let (Ok(position) | Err(position)) = self.tables.search(offset);
            self.tables.by_return.push((offset, index))?;
            self.tables.by_return[position..].rotate_right(1);
        }
        self.tables.exits.push(PackedExit::new(self.exit))?;
        self.committed = self.tables.checkpoint();
        Ok(index)
    }

    fn existing(&self, index: u16) -> Result<u16, ExitError> {
        let values = self.exit.values.len;
        (index < values).then_some(index).ok_or(ExitError::NoSuchValue { index, values })
    }

    fn push_slots(
        &mut self,
        before: Run,
        slots: impl IntoIterator<Item = Option<u16>>,
    ) -> Result<Run, ExitError> {
        slots.into_iter().try_fold(before, |run, slot| {
            let slot = slot.map_or(Ok(NO_VALUE), |index| self.existing(index))?;
            self.tables.slots.push(slot)?;
            run.grown("slots in a frame")
        })
    }

    fn count_uses(&mut self) -> Result<(), ExitError> {
        let Tables { frames, slots, values, .. } = &mut *self.tables;
        let values = &mut values[self.exit.values.range()];
        for frame in &frames[self.exit.frames.range()] {
            for &slot in slots[frame.slots.range()].iter().filter(|&&slot| slot != NO_VALUE) {
                let uses = &mut values[usize::from(slot)].uses;
                let too_many = ExitError::TooMany { what: "uses of a value", limit: 0xffff };
                *uses = uses.checked_add(1).ok_or(too_many)?;
            }
        }
        Ok(())
    }

    /// The index of `epilogue`, which is added unless an equal one is there. Most functions have
    /// one for all their exits.
    fn intern_epilogue(&mut self, epilogue: Epilogue) -> Result<u16, ExitError> {
        let known = &mut self.tables.epilogues;
        let position = known.iter().rposition(|other| *other == epilogue);
        let index = u16::try_from(position.unwrap_or(known.len()))
            .map_err(|_| ExitError::TooMany { what: "epilogues in a function", limit: 1 << 16 })?;
        if position.is_none() {
            known.push(epilogue)?;
        }
        Ok(index)
    }

    fn all_or_nothing(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<(), ExitError>,
    ) -> Result<(), ExitError> {
        let (checkpoint, exit) = (self.tables.checkpoint(), self.exit);
        step(self).inspect_err(|_| {
            self.tables.roll_back(checkpoint);
            self.exit = exit;
        })
    }
}

impl<P: Platform> Drop for ExitDraft<'_, P> {
    fn drop(&mut self) {
        self.tables.roll_back(self.committed);
    }
}

impl<P: Platform> fmt::Debug for ExitDraft<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExitDraft").field("reason", &self.exit.reason).finish_non_exhaustive()
    }
}
