//! What the language and the compiler know about one address, and how a builder records it.

use core::{fmt, iter};

use super::table::{OffsetTable, Rows, TableBuilder, bit_width};
use crate::platform::{Addr, RuntimePlatform};
use crate::runtime::deopt::Exit;
use crate::runtime::function::{Form, Record};
use crate::runtime::{Builder, FrameState, Function, Key, RuntimeError};

/// One frame that the language would show in a backtrace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SourceFrame {
    /// Which of the function's frame states it is.
    pub state: FrameState,
    /// The key of the function, or of the inlined callee.
    pub function: Option<Key>,
    /// Where it is in that function's bytecode.
    pub bytecode_offset: u32,
}

/// A call that was inlined. Frame state `n` is that of the callee of a function's call `n - 1`.
#[derive(Clone, Copy)]
pub(crate) struct InlinedCall {
    callee: Key,
    caller: FrameState,
    call_offset: u32,
}

/// A location is stored as `(bytecode offset + 1) << bits | frame state`, or as zero for none. The
/// builder uses this many bits, and publishing narrows them to what the function needs.
const STATE_BITS: u32 = u16::BITS;

impl<P: RuntimePlatform> Builder<'_, P> {
    /// Adds the frame state of `callee`, whose call at `call_offset` in the bytecode of `caller`
    /// was inlined. A function can have 65,535 of them.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::NoSuchFrameState`], or [`RuntimeError::TooLarge`].
    pub fn inline(
        &mut self,
        caller: FrameState,
        call_offset: u32,
        callee: Key,
    ) -> Result<FrameState, RuntimeError> {
        self.function.check_state(caller)?;
        let inlined = &mut self.extras()?.inlined;
        let state = u16::try_from(inlined.len() + 1)
            .map_err(|_| RuntimeError::TooLarge("a function has over 65,535 inlined calls"))?;
        inlined.push(InlinedCall { callee, caller, call_offset })?;
        Ok(FrameState(state))
    }

    /// Says that the code from `offset` on is for `bytecode_offset` of `state`. Offsets ascend.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::NoSuchFrameState`], or [`RuntimeError::OutOfOrder`].
    pub fn location(
        &mut self,
        offset: u32,
        state: FrameState,
        bytecode_offset: u32,
    ) -> Result<(), RuntimeError> {
        self.function.check_state(state)?;
        let location = (u64::from(bytecode_offset) + 1) << STATE_BITS | u64::from(state.0);
        self.locations.push(offset, location)
    }

    /// Says that the code from `offset` on has no location.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::OutOfOrder`].
    pub fn no_location(&mut self, offset: u32) -> Result<(), RuntimeError> {
        self.locations.push(offset, 0)
    }

    /// Says that a fault of the instruction at `offset` means `code`. Offsets ascend.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::OutOfOrder`].
    pub fn trap(&mut self, offset: u32, code: u32) -> Result<(), RuntimeError> {
        self.traps.push(offset, code.into())
    }

    /// Says which stack `slots` hold references during the call that returns to `offset`. What a
    /// slot's number means is up to the compiler. Offsets ascend.
    ///
    /// # Errors
    ///
    /// [`RuntimeError::OutOfOrder`].
    pub fn safepoint(&mut self, offset: u32, slots: &[u32]) -> Result<(), RuntimeError> {
        let count = u32::try_from(slots.len())
            .map_err(|_| RuntimeError::TooLarge("a safepoint has over 4 billion slots"))?;
        let all = &mut self.extras()?.slots;
        let start = all.len() as u64;
        all.push(count)?;
        all.extend_from_slice(slots)?;
        self.safepoints.push(offset, start)
    }
}

impl<P: RuntimePlatform> Function<P> {
    /// The frames of `state` at `bytecode_offset`, from that one to the function's own. There are
    /// none if the function has no such state.
    pub fn frames(
        &self,
        state: FrameState,
        bytecode_offset: u32,
    ) -> impl Iterator<Item = SourceFrame> {
        frames(self.extra_list(|extras| &extras.inlined), self.key(), state, bytecode_offset)
    }

    /// The key of the inlined callee that `state` is a frame of, or of the function itself.
    pub fn key_of(&self, state: FrameState) -> Option<Key> {
        self.frames(state, 0).next()?.function
    }

    /// The bytes of its tables of locations, traps and safepoints.
    #[cfg(test)]
    pub(crate) fn table_bytes(&self) -> usize {
        let safepoints = self.safepoints().map_or(0, |(rows, _)| rows.bytes());
        self.locations().0.bytes() + self.traps().bytes() + safepoints
    }

    /// Its locations, and how many low bits of each are the frame state.
    #[inline]
    fn locations(&self) -> (Rows<'_>, u8) {
        match self.form() {
            Form::Record(record) => (record.locations.rows(), record.state_bits),
            Form::Batch(batch) => (batch.details_of(self).locations, 0),
        }
    }

    fn traps(&self) -> Rows<'_> {
        match self.form() {
            Form::Record(record) => record.traps.rows(),
            Form::Batch(batch) => batch.details_of(self).traps,
        }
    }

    /// Its safepoints, and the slots that they index.
    fn safepoints(&self) -> Option<(Rows<'_>, &[u32])> {
        match self.form() {
            Form::Record(_) => self.extras().map(|it| (it.safepoints.rows(), &it.slots[..])),
            Form::Batch(batch) => Some(batch.details_of(self)).map(|it| (it.safepoints, it.slots)),
        }
    }
}

/// [`Function::frames`] of the function `key`, which has these `inlined` calls.
pub(crate) fn frames(
    inlined: &[InlinedCall],
    key: Option<Key>,
    state: FrameState,
    bytecode_offset: u32,
) -> impl Iterator<Item = SourceFrame> {
    let call_of = |state: FrameState| inlined.get(state.index().checked_sub(1)?);
    let innermost = (state.index() <= inlined.len()).then_some((state, bytecode_offset));
    // A caller's state has a lower number than its callee's, so this ends.
    iter::successors(innermost, move |&(state, _)| {
        call_of(state).map(|call| (call.caller, call.call_offset))
    })
    .map(move |(state, bytecode_offset)| SourceFrame {
        state,
        function: call_of(state).map_or(key, |call| Some(call.callee)),
        bytecode_offset,
    })
}

impl<P: RuntimePlatform> Record<P> {
    pub(crate) fn inlined(&self) -> &[InlinedCall] {
        self.extra_list(|extras| &extras.inlined)
    }

    pub(crate) fn check_state(&self, state: FrameState) -> Result<(), RuntimeError> {
        let exists = state.index() <= self.inlined().len();
        exists.then_some(()).ok_or(RuntimeError::NoSuchFrameState(state.index()))
    }

    /// Packs `rows`, with no more bits for a frame state than this function needs.
    pub(crate) fn pack_locations(
        &mut self,
        rows: &TableBuilder<P>,
    ) -> Result<OffsetTable<P>, RuntimeError> {
        let bits = bit_width(self.inlined().len() as u64);
        self.state_bits = bits as u8;
        rows.pack(self.code.len(), |wide| wide >> STATE_BITS << bits | u64::from(wide as u16))
    }
}

/// A byte of a function's code.
pub struct Position<'lookup, P: RuntimePlatform> {
    function: &'lookup Function<P>,
    addr: Addr,
}

impl<'lookup, P: RuntimePlatform> Position<'lookup, P> {
    #[inline]
    pub(crate) fn new(function: &'lookup Function<P>, addr: Addr) -> Self {
        Self { function, addr }
    }

    /// The function.
    #[inline]
    pub fn function(&self) -> &'lookup Function<P> {
        self.function
    }

    /// How far it is from the function's start. For a return address that is the call's last byte.
    #[inline]
    pub fn offset(&self) -> u32 {
        (self.addr.get() - self.function.code().start().get()) as u32
    }

    /// The bytecode offset in the innermost frame, if the compiler gave one.
    #[inline]
    pub fn bytecode_offset(&self) -> Option<u32> {
        self.location().map(|(_, bytecode_offset)| bytecode_offset)
    }

    /// The inline chain, from the innermost frame to the function's own. It is empty where the
    /// compiler gave no location.
    pub fn frames(&self) -> impl Iterator<Item = SourceFrame> + use<'lookup, P> {
        let function = self.function;
        self.location().into_iter().flat_map(move |(state, offset)| function.frames(state, offset))
    }

    /// The code of the trap whose instruction starts here.
    pub fn trap(&self) -> Option<u32> {
        self.function.traps().at(self.offset()).map(|code| code as u32)
    }

    /// The slots of the safepoint whose call ends here, as one that
    /// [`returning_to`](super::Lookup::returning_to) found does.
    pub fn safepoint(&self) -> Option<&'lookup [u32]> {
        let (safepoints, slots) = self.function.safepoints()?;
        let start = safepoints.at(self.offset() + 1)? as usize;
        let (&count, slots) = slots[start..].split_first()?;
        Some(&slots[..count as usize])
    }

    /// The exit whose call ends here, as one that [`returning_to`](super::Lookup::returning_to)
    /// found does.
    pub fn exit(&self) -> Option<Exit<'lookup, P>> {
        self.function.exits().at_return_offset(self.offset() + 1)
    }

    #[inline]
    fn location(&self) -> Option<(FrameState, u32)> {
        let (locations, bits) = self.function.locations();
        let (_, location) = locations.at_or_before(self.offset())?;
        let state = FrameState((location & ((1 << bits) - 1)) as u16);
        Some((state, (location >> bits).checked_sub(1)? as u32))
    }
}

impl<P: RuntimePlatform> fmt::Debug for Position<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Position({:?} + {:#x})", self.function.name(), self.offset())
    }
}
