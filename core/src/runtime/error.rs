//! Why a runtime refuses a request.

use super::deopt::ExitError;
use crate::memory::heap::HeapError;
use crate::platform::PlatformError;

/// Why a runtime could not do what was asked. Every published function is as it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RuntimeError {
    /// The heap, the platform or the observer refused.
    #[error(transparent)]
    Memory(#[from] HeapError),
    /// An assumption was invalidated after the builder noted it. Compile the function again.
    #[error("an assumption was invalidated while the function was being compiled")]
    AssumptionBroken,
    /// The thing named was made by another runtime.
    #[error("the {0} belongs to another runtime")]
    Foreign(&'static str),
    /// A function's block is empty, or is not in the code section.
    #[error("a function needs a block of code that is not empty")]
    NotCode,
    /// An offset lies past the end of the function's code.
    #[error("the {what} at offset {offset} is outside the function's {len} bytes")]
    #[non_exhaustive]
    OutsideCode {
        /// What was placed there.
        what: &'static str,
        /// Its offset.
        offset: u32,
        /// The length of the code.
        len: usize,
    },
    /// Offsets must be given in ascending order.
    #[error("the {what} at offset {offset} comes after one at {previous}")]
    #[non_exhaustive]
    OutOfOrder {
        /// What was placed there.
        what: &'static str,
        /// Its offset.
        offset: u32,
        /// The offset of the one before.
        previous: u32,
    },
    /// The function has no frame state of this number.
    #[error("the function has no frame state {0}")]
    NoSuchFrameState(usize),
    /// An exit record was refused.
    #[error(transparent)]
    Exit(#[from] ExitError),
    /// The frames of this exit are not a chain of inlined calls that starts at the function's own.
    #[error("a frame of exit {0} was not inlined into the one before it")]
    NotAnInlineChain(u32),
    /// A limit of the format was passed.
    #[error("too large: {0}")]
    TooLarge(&'static str),
    /// Every inline cache of this kind has been handed out.
    #[error("the function's pool of inline caches of kind {0} is exhausted")]
    PoolExhausted(u8),
    /// A patch site, or what was to be stored there, breaks a rule.
    #[error("the patch site at offset {offset} {fault}")]
    #[non_exhaustive]
    BadPatch {
        /// Where it starts.
        offset: u32,
        /// The rule.
        fault: &'static str,
    },
    /// The heap flips the protection of whole pages, so it cannot write code that may be running.
    #[error("code cannot be patched in a heap that flips page protections")]
    CannotPatch,
    /// A slot of a yield point is not an aligned word of the spill area.
    #[error("the slot at offset {0} is not an aligned word of the generator's spill area")]
    BadSlot(u32),
    /// The function was not built as a generator.
    #[error("the function is not a generator")]
    NotAGenerator,
    /// The generator has no yield point of this number.
    #[error("the generator has no yield point {0}")]
    NoSuchYieldPoint(u32),
    /// A look-up found the function as it was being reclaimed.
    #[error("the function is being reclaimed")]
    Reclaimed,
}

impl From<PlatformError> for RuntimeError {
    fn from(error: PlatformError) -> Self {
        Self::Memory(error.into())
    }
}
