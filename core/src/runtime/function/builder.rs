//! A function while it is being compiled. The module of each feature adds its own methods.

use core::fmt;

use super::{Extras, Hold, Record, Resource};
use crate::collections::{Boxed, List};
use crate::memory::heap::Block;
use crate::platform::{Addr, RuntimePlatform};
use crate::runtime::inner::RuntimeRef;
use crate::runtime::lookup::TableBuilder;
use crate::runtime::{GlobalCell, Key, RuntimeError};

/// A function that is being compiled, on any thread. Every address that it gives is final, so code
/// can embed it. Dropping it undoes everything.
///
/// # Errors
///
/// Any method that returns a `Result` may give [`RuntimeError::Memory`], and one that takes
/// something of another runtime gives [`RuntimeError::Foreign`]. The methods name their other
/// errors.
#[must_use]
pub struct Builder<'runtime, P: RuntimePlatform> {
    pub(crate) runtime: &'runtime RuntimeRef<P>,
    pub(crate) function: Boxed<Record<P>, P>,
    pub(crate) locations: TableBuilder<P>,
    pub(crate) traps: TableBuilder<P>,
    pub(crate) safepoints: TableBuilder<P>,
    pub(crate) unwind_table: List<u8, P>,
}

impl<'runtime, P: RuntimePlatform> Builder<'runtime, P> {
    pub(crate) fn new(runtime: &'runtime RuntimeRef<P>, name: &str) -> Result<Self, RuntimeError> {
        let platform = runtime.platform();
        let mut function = Boxed::new(platform, Record::new(runtime))?;
        function.name.extend_from_slice(name.as_bytes())?;
        Ok(Self {
            runtime,
            function,
            locations: TableBuilder::new(platform, "location"),
            traps: TableBuilder::new(platform, "trap"),
            safepoints: TableBuilder::new(platform, "safepoint"),
            unwind_table: List::new(platform),
        })
    }

    /// Where the function's record is, for [`Function::from_addr`](super::Function::from_addr).
    pub fn addr(&self) -> Addr {
        Addr::from_ptr(&*self.function)
    }

    /// Where its guard word is: 32 bits that are zero until it is invalidated.
    pub fn guard_word(&self) -> Addr {
        Addr::from_ptr(&self.function.head.guard_word)
    }

    /// Names the language's object for it. Only [`reference`](Self::reference) keeps one alive.
    pub fn key(&mut self, key: Key) {
        self.function.key = Some(key);
    }

    /// Retains `object` now, and releases it when the function is freed.
    pub fn reference(&mut self, object: Key) -> Result<(), RuntimeError> {
        self.extras()?.references.reserve(1)?;
        // Retain it before it is listed, so that a hook which panics leaves nothing to release.
        self.runtime.language().retain(object);
        Ok(self.extras()?.references.push(object)?)
    }

    /// Gives the size of its stack frame, and the kind of frame as the language numbers them.
    pub fn frame(&mut self, size: u32, mode: u32) {
        (self.function.frame_size, self.function.frame_mode) = (size, mode);
    }

    /// Adds the types of further arguments.
    pub fn argument_types(&mut self, types: &[Key]) -> Result<(), RuntimeError> {
        Ok(self.extras()?.arguments.extend_from_slice(types)?)
    }

    /// Says that its code calls `callee` directly, and gives the address to call. Functions that
    /// call each other are [published together](crate::runtime::Runtime::publish_together) instead.
    pub fn calls(&mut self, callee: &Hold<P>) -> Result<Addr, RuntimeError> {
        if !callee.runtime().is(self.runtime) {
            return Err(RuntimeError::Foreign("callee"));
        }
        self.keep(Resource::Callee(callee.clone())).map(|()| callee.code().start())
    }

    /// Says that its code reads `cell`, and gives the address of the cell's word.
    pub fn reads(&mut self, cell: &GlobalCell<P>) -> Result<Addr, RuntimeError> {
        self.keep(Resource::Global(cell.clone())).map(|()| cell.addr())
    }

    /// Gives it a block of data or of further code, which is freed with it. Look-ups and tools know
    /// only the code that it is published with.
    pub fn owns(&mut self, block: Block<'_, P>) -> Result<Addr, RuntimeError> {
        if !block.is_of(&self.runtime.heap) {
            return Err(RuntimeError::Foreign("block"));
        }
        self.keep(Resource::Block(block.span())).map(|()| block.into_addr())
    }

    /// Gives the `.eh_frame` section that the runtime's observer is told of.
    ///
    /// # Safety
    ///
    /// `table` is well formed, has absolute addresses, and truly describes the function's code.
    pub unsafe fn unwind_table(&mut self, table: &[u8]) -> Result<(), RuntimeError> {
        self.unwind_table.truncate(0);
        Ok(self.unwind_table.extend_from_slice(table)?)
    }

    pub(crate) fn extras(&mut self) -> Result<&mut Extras<P>, RuntimeError> {
        let platform = self.runtime.platform();
        Ok(match &mut self.function.extras {
            Some(extras) => extras,
            none => none.insert(Boxed::new(platform, Extras::new(platform))?),
        })
    }

    pub(super) fn keep(&mut self, resource: Resource<P>) -> Result<(), RuntimeError> {
        Ok(self.extras()?.resources.push(resource)?)
    }
}

impl<P: RuntimePlatform> fmt::Debug for Builder<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Builder({:?})", self.function.name())
    }
}
