//! Ready-made register capture.
//!
//! A few bytes in the code heap, within reach of a direct call, push a handler and its context and
//! jump to `capture`, which is part of this library. They hold no data, so they need not be
//! readable.

#![allow(unsafe_code, reason = "is written in assembly")]

/// A naked function's lines, with an entry in the unwind table and the layout of [`Registers`].
macro_rules! function_body {
    ($($line:literal,)*) => {
        core::arch::naked_asm!(
            ".cfi_startproc",
            $($line,)*
            ".cfi_endproc",
            size = const size_of::<super::Registers>(),
            general = const super::Registers::GENERAL_OFFSET,
            vector = const super::Registers::VECTOR_OFFSET,
            return_address = const super::Registers::RETURN_ADDRESS_OFFSET,
        )
    };
}

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod host;

use core::ffi::c_void;

use super::Registers;

/// What a trampoline calls, with its context. When this returns, the thread goes on with whatever
/// the registers then hold: after the call if they are untouched, or in the function's caller
/// after [`Stopped::return_to_caller`](super::Stopped::return_to_caller).
///
/// It may raise the stack pointer, and never lower it.
pub type Handler = unsafe extern "C" fn(context: *mut c_void, registers: &mut Registers);

/// How long a [`trampoline`] is. That differs between targets, and may between releases.
pub const TRAMPOLINE_LEN: usize = host::LEN;

/// Code that saves the registers, calls `handler`, and loads them again. Publish it anywhere in
/// this process, and call it from an exit: it is what `__llvm_deoptimize` should resolve to.
///
/// It keeps every general register and the low 128 bits of `xmm0` to `xmm15` or `v0` to `v31`, and
/// not the flags. On AArch64 `x16`, like `x30`, is captured and then lost. The stack may have any
/// alignment that the processor allows.
///
/// Debuggers and unwinders can walk from the handler through the trampoline.
pub fn trampoline(handler: Handler, context: *mut c_void) -> [u8; TRAMPOLINE_LEN] {
    let capture = host::capture as unsafe extern "C" fn();
    host::entry(context.expose_provenance(), handler as usize, capture as usize)
}
