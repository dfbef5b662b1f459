//! Why an exit cannot be recorded, imported or read.

use super::{Register, Representation};
use crate::platform::{Addr, PlatformError};
use crate::runtime::FrameState;

/// Why an exit, or a part of one, is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the variants and fields are")]
pub enum ExitError {
    #[error("there is no value {index} in an exit with {values}")]
    #[non_exhaustive]
    NoSuchValue { index: u16, values: u16 },
    #[error("a location of {size} bytes cannot hold a value of representation {representation:?}")]
    #[non_exhaustive]
    TooNarrow { representation: Representation, size: usize },
    #[error("{0:?} cannot be the base of an address")]
    VectorAsBase(Register),
    #[error("only an object that is not dead can be owned or borrowed")]
    NotCountable,
    #[error("frame state {} is out of order: frames go inwards from the outermost", .0.index())]
    FrameOrder(FrameState),
    #[error("exit {exit} already has the return offset {offset:#x}")]
    #[non_exhaustive]
    SameReturnOffset { offset: u32, exit: u32 },
    #[error("more than {limit} {what}")]
    #[non_exhaustive]
    TooMany { what: &'static str, limit: u32 },
    #[error("the stack map's record has {operands} values, and {described} were described")]
    #[non_exhaustive]
    OperandCount { operands: usize, described: usize },
    #[error("DWARF register {0} is not captured")]
    NotCaptured(u16),
    #[error("a value starts at bit {bit} of DWARF register {register}, and not at its lowest")]
    #[non_exhaustive]
    PartOfRegister { register: u16, bit: i32 },
    #[error("an epilogue cannot restore a register from offset {0} of the caller's stack pointer")]
    SavedOutsideFrame(i64),
    #[error("the unwind table does not cover the call before {0}; compile with `uwtable`")]
    NoUnwindInfo(Addr),
    #[error("the unwind table cannot be used: {0}")]
    UnwindTable(&'static str),
    #[error(transparent)]
    Platform(#[from] PlatformError),
}

/// Why a stack map section is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the variants and fields are")]
pub enum StackMapError {
    #[error("the stack map is of version {0}, and only version 3 is known")]
    Version(u8),
    #[error("the stack map ends in the middle of its {0}")]
    Truncated(&'static str),
    #[error("the stack map has {records} records, and its functions claim {claimed}")]
    #[non_exhaustive]
    RecordCount { records: u32, claimed: u64 },
    #[error("the stack map has a location of the unknown kind {0}")]
    LocationKind(u8),
    #[error("the stack map refers to constant {index}, and has {constants}")]
    #[non_exhaustive]
    NoSuchConstant { index: u32, constants: usize },
    #[error("record {id} of the stack map is not that of a deoptimize call or a statepoint")]
    #[non_exhaustive]
    NotDeoptimize { id: u64 },
}

/// What a [`Machine`](super::Machine) or an exit lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the variants and fields are")]
pub enum ReadError {
    #[error("{0:?} was not captured")]
    Register(Register),
    #[error("the {len} bytes at {address} cannot be read")]
    #[non_exhaustive]
    Memory { address: Addr, len: usize },
    #[error("no {len} bytes were stored at offset {offset}")]
    #[non_exhaustive]
    Stored { offset: u32, len: usize },
    #[error("the exit has no epilogue, so it cannot return to the function's caller")]
    NoEpilogue,
}
