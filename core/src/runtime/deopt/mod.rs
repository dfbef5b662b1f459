//! Deoptimization: leaving compiled code for the interpreter.
//!
//! A compiler describes each place at which its code can do so, in [`Exits`]. When a check
//! fails, a handler finds the [`Exit`], reads its values from a [`Machine`], and builds the
//! language's own frames from them.

mod draft;
mod epilogue;
mod error;
mod exits;
mod machine;
mod registers;
mod representation;
mod stack_map;
mod stopped;
mod tables;
#[cfg(all(test, not(loom)))]
mod tests;
mod value;

pub use draft::ExitDraft;
pub use epilogue::Epilogue;
pub use error::{ExitError, ReadError, StackMapError};
pub use exits::{Exit, Exits, Frame};
pub use machine::Machine;
pub use registers::{Architecture, Register, Registers};
pub use representation::{Representation, Value};
pub use stack_map::{MappedFunction, Operand, Operands, Record, StackMap};
pub use stopped::Stopped;
pub use value::{LiveValue, Location, Ownership};

cfg_select! {
    all(
        any(
            all(target_arch = "x86_64", target_feature = "sse2"),
            all(target_arch = "aarch64", target_feature = "neon"),
        ),
        target_pointer_width = "64",
        target_endian = "little",
        not(any(windows, target_os = "uefi")),
    ) => {
        mod trampoline;
        pub use trampoline::{Handler, TRAMPOLINE_LEN, trampoline};
    }
    _ => {}
}
