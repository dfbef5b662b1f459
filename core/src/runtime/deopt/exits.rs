//! A function's exits, as a handler reads them.

use core::fmt;
use core::sync::atomic::Ordering::Relaxed;

use super::tables::{NO_VALUE, PackedExit, Tables};
use super::{Epilogue, ExitDraft, ExitError, LiveValue, Machine, Ownership, ReadError, Value};
use crate::collections::Boxed;
use crate::platform::Platform;
use crate::runtime::{FrameState, Key, TypeCounts};

/// The places at which one function's code can deoptimize, and what is live at each.
///
/// Once shared, only the counts change, and nothing takes a lock or allocates.
pub struct Exits<P: Platform> {
    tables: Option<Boxed<Tables<P>, P>>,
    platform: P,
}

impl<P: Platform> Exits<P> {
    /// No exits. This allocates nothing.
    pub fn new(platform: &P) -> Self {
        Self { tables: None, platform: platform.clone() }
    }

    /// Begins the next exit. The language decides what `reason` means.
    pub fn draft(&mut self, reason: u32) -> Result<ExitDraft<'_, P>, ExitError> {
        let tables = match &mut self.tables {
            Some(tables) => tables,
            none => none.insert(Boxed::new(&self.platform, Tables::new(&self.platform))?),
        };
        ExitDraft::new(tables, reason)
    }

    /// How many exits there are.
    pub fn len(&self) -> usize {
        self.tables.as_ref().map_or(0, |tables| tables.exits.len())
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The exit with this index.
    pub fn get(&self, index: u32) -> Option<Exit<'_, P>> {
        let tables = self.tables.as_deref()?;
        Some(Exit { tables, packed: tables.exits.get(index as usize)?, index })
    }

    /// The exit whose call returns exactly `offset` bytes into the function's code. That is the
    /// length of the code, if the call is its last instruction.
    pub fn at_return_offset(&self, offset: u32) -> Option<Exit<'_, P>> {
        let tables = self.tables.as_deref()?;
        self.get(tables.by_return[tables.search(offset).ok()?].1)
    }

    /// Every exit, by index.
    pub fn iter(&self) -> impl Iterator<Item = Exit<'_, P>> {
        (0..).map_while(|index| self.get(index))
    }

    /// Stops naming the type `key` among any exit's offenders, whose keys are weak.
    pub fn forget(&self, key: Key) {
        for exit in self.iter() {
            exit.packed.offenders().forget(key);
        }
    }
}

impl<P: Platform> fmt::Debug for Exits<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

/// One of a function's [`Exits`].
pub struct Exit<'exits, P: Platform> {
    tables: &'exits Tables<P>,
    pub(super) packed: &'exits PackedExit,
    index: u32,
}

impl<'exits, P: Platform> Exit<'exits, P> {
    /// Its index among the function's exits.
    pub fn index(self) -> u32 {
        self.index
    }

    /// The language's own code for why the exit is taken.
    pub fn reason(self) -> u32 {
        self.packed.description.reason
    }

    /// How far into the function's code its call returns, if that was given.
    pub fn return_offset(self) -> Option<u32> {
        self.packed.description.return_offset
    }

    /// How to return from it to the function's caller, if that was given.
    pub fn epilogue(self) -> Option<&'exits Epilogue> {
        Some(&self.tables.epilogues[usize::from(self.packed.description.epilogue?)])
    }

    /// How many bytes its [stored](super::Location::Stored) values span.
    pub fn stored_len(self) -> usize {
        self.packed.description.stored_len as usize
    }

    /// Its frames, the outermost first.
    pub fn frames(self) -> impl DoubleEndedIterator<Item = Frame<'exits>> + ExactSizeIterator {
        self.tables.frames[self.packed.description.frames.range()].iter().map(move |frame| {
            let slots = &self.tables.slots[frame.slots.range()];
            let (locals, stack) = slots.split_at(frame.locals.into());
            Frame { state: frame.state, bytecode_offset: frame.bytecode_offset, locals, stack }
        })
    }

    /// The values that its frames share, by number.
    pub fn values(self) -> impl ExactSizeIterator<Item = LiveValue> {
        let values = &self.tables.values[self.packed.description.values.range()];
        values.iter().map(move |&value| self.tables.unpack(value))
    }

    /// The value with this number.
    pub fn value(self, number: u16) -> Option<LiveValue> {
        let values = &self.tables.values[self.packed.description.values.range()];
        Some(self.tables.unpack(*values.get(usize::from(number))?))
    }

    /// The number of the value that failed the guard, if one was named.
    pub fn guilty(self) -> Option<u16> {
        number(self.packed.description.guilty)
    }

    /// Reads each of its [`values`](Self::values) from stopped code.
    pub fn read<M: Machine + ?Sized>(
        self,
        machine: &M,
    ) -> impl ExactSizeIterator<Item = Result<Value, ReadError>> {
        self.values().map(|value| value.read(machine))
    }

    /// Leaves each slot of the frames with one reference of its own to any counted object in it.
    ///
    /// An owned reference moves to one slot, and is released if none holds it. Everything is
    /// retained before anything is released. On failure neither hook has been called.
    pub fn transfer_references(
        self,
        machine: &(impl Machine + ?Sized),
        mut retain: impl FnMut(Key),
        mut release: impl FnMut(Key),
    ) -> Result<(), ReadError> {
        let counted = || self.values().filter(|value| value.ownership != Ownership::Uncounted);
        counted().try_for_each(|value| value.read(machine).map(drop))?;
        // For each object, the references that the code owned minus those that the frames need.
        let surpluses = || {
            counted().filter_map(|value| {
                let Ok(Value::Object(Some(key))) = value.read(machine) else { return None };
                Some((key, i32::from(value.ownership == Ownership::Owned) - i32::from(value.uses)))
            })
        };
        surpluses().for_each(|(key, surplus)| (surplus..0).for_each(|_| retain(key)));
        surpluses().for_each(|(key, surplus)| (0..surplus).for_each(|_| release(key)));
        Ok(())
    }

    /// Counts one failure of the guard, with the type that caused it. Returns the count, which
    /// stops at `u32::MAX`; below that, no two threads are given the same.
    pub fn count_failure(self, offending: Option<Key>) -> u32 {
        if let Some(key) = offending {
            self.packed.offenders().record(&[key]);
        }
        let before = self.packed.failures.fetch_update(Relaxed, Relaxed, |n| n.checked_add(1));
        before.map_or(u32::MAX, |before| before + 1)
    }

    /// How many failures have been counted.
    pub fn failures(self) -> u32 {
        self.packed.failures.load(Relaxed)
    }

    /// The first four types that caused failures, each as a tuple of one.
    pub fn offenders(self) -> TypeCounts {
        self.packed.offenders().read()
    }

    /// Sets the failures and offenders back to none, and returns how many failures there were.
    pub fn clear(self) -> u32 {
        self.packed.offenders().clear();
        self.packed.failures.swap(0, Relaxed)
    }
}

impl<P: Platform> Clone for Exit<'_, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P: Platform> Copy for Exit<'_, P> {}

impl<P: Platform> fmt::Debug for Exit<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exit")
            .field("reason", &self.reason())
            .field("return_offset", &self.return_offset())
            .field("values", &fmt::from_fn(|f| f.debug_list().entries(self.values()).finish()))
            .field("frames", &fmt::from_fn(|f| f.debug_list().entries(self.frames()).finish()))
            .field("guilty", &self.guilty())
            .field("epilogue", &self.epilogue())
            .field("failures", &self.failures())
            .finish()
    }
}

/// A frame that the language rebuilds at an exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'exits> {
    state: FrameState,
    bytecode_offset: u32,
    locals: &'exits [u16],
    stack: &'exits [u16],
}

impl Frame<'_> {
    /// Whose frame it is: the function's own, or an inlined callee's.
    pub fn state(self) -> FrameState {
        self.state
    }

    /// Where it resumes.
    pub fn bytecode_offset(self) -> u32 {
        self.bytecode_offset
    }

    /// The number of the value in each local, or `None` for an empty one.
    pub fn locals(self) -> impl ExactSizeIterator<Item = Option<u16>> {
        self.locals.iter().copied().map(number)
    }

    /// The same for its operand stack.
    pub fn stack(self) -> impl ExactSizeIterator<Item = Option<u16>> {
        self.stack.iter().copied().map(number)
    }
}

fn number(packed: u16) -> Option<u16> {
    (packed != NO_VALUE).then_some(packed)
}
