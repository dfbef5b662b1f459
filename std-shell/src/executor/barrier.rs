//! A stack frame that stops C++ exceptions, by means of its own personality routine.
//!
//! Without it, an exception that JIT'd code does not catch would reach Rust's `catch_unwind`, which
//! aborts after the stack is unwound and does not name the exception. With it, the unwinder's search
//! for a handler fails, so C++ calls `std::terminate` at the throw, as when one leaves `main`.

#![allow(unsafe_code, reason = "only assembly can choose a frame's personality routine")]

use std::ffi::{c_int, c_void};

/// Runs `body` so that no C++ exception leaves it. Rust's panics still do.
pub(super) fn stop_cpp_exceptions<F: FnOnce() -> R, R>(body: F) -> R {
    unsafe extern "C-unwind" fn run<F: FnOnce() -> R, R>(slots: *mut c_void) {
        // SAFETY: these are the slots below, which outlive this call.
        let (body, result) = unsafe { &mut *slots.cast::<(Option<F>, Option<R>)>() };
        *result = body.take().map(|body| body());
    }
    let mut slots = (Some(body), None::<R>);
    // SAFETY: `run` gets the type of slots that it expects.
    unsafe { call_below_barrier((&raw mut slots).cast(), run::<F, R>) };
    slots.1.expect("the body has returned")
}

type Body = unsafe extern "C-unwind" fn(*mut c_void);

/// Among a personality routine's actions: the unwinder is looking for a handler.
pub(super) const SEARCH_PHASE: c_int = 1;

/// The unwinder asks this what the frame does with an exception.
#[allow(dead_code, reason = "some CPUs have no barrier")]
extern "C" fn personality(_version: c_int, actions: c_int, class: u64) -> c_int {
    const FATAL_PHASE1_ERROR: c_int = 3;
    const CONTINUE_UNWIND: c_int = 8;
    if is_cpp(class) && actions & SEARCH_PHASE != 0 { FATAL_PHASE1_ERROR } else { CONTINUE_UNWIND }
}

/// An exception's class is four letters for the vendor, three for the language, and a variant.
pub(super) fn is_cpp(class: u64) -> bool {
    class.to_be_bytes()[4..7] == *b"C++"
}

cfg_select! {
    target_arch = "x86_64" => {
        #[unsafe(naked)]
        unsafe extern "C-unwind" fn call_below_barrier(argument: *mut c_void, body: Body) {
            std::arch::naked_asm!(
                ".cfi_startproc",
                // 0x1b encodes the routine's address as a signed 32-bit offset from here.
                ".cfi_personality 0x1b, {personality}",
                "push rax",
                ".cfi_adjust_cfa_offset 8",
                "call rsi",
                "pop rax",
                ".cfi_adjust_cfa_offset -8",
                "ret",
                ".cfi_endproc",
                personality = sym personality,
            )
        }
    }
    target_arch = "aarch64" => {
        #[unsafe(naked)]
        unsafe extern "C-unwind" fn call_below_barrier(argument: *mut c_void, body: Body) {
            std::arch::naked_asm!(
                ".cfi_startproc",
                // 0x1b encodes the routine's address as a signed 32-bit offset from here.
                ".cfi_personality 0x1b, {personality}",
                "stp x29, x30, [sp, #-16]!",
                ".cfi_def_cfa_offset 16",
                ".cfi_offset x29, -16",
                ".cfi_offset x30, -8",
                "mov x29, sp",
                "blr x1",
                "ldp x29, x30, [sp], #16",
                ".cfi_def_cfa_offset 0",
                ".cfi_restore x29",
                ".cfi_restore x30",
                "ret",
                ".cfi_endproc",
                personality = sym personality,
            )
        }
    }
    _ => {
        unsafe fn call_below_barrier(argument: *mut c_void, body: Body) {
            // SAFETY: the caller's promise.
            unsafe { body(argument) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_and_panics_pass() {
        assert_eq!(stop_cpp_exceptions(|| String::from("back")), "back");
        let panicking = || stop_cpp_exceptions(|| std::panic::resume_unwind(Box::new(7)));
        let caught: Result<(), _> = std::panic::catch_unwind(panicking);
        assert_eq!(caught.unwrap_err().downcast_ref(), Some(&7));
    }
}
