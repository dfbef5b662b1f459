//! Reading a cell's stack for what would make abandoning it unsafe.
//!
//! The allocator, the dynamic linker, the unwinder and the executor hold locks and half-changed
//! state that the rest of the session needs. What other libraries hold cannot be known.

use std::time::Duration;

use jitport_core::platform::Addr;

use super::cell;
use crate::executor::crash::{Registers, check_loader, is_executors, loader_is_free};
use crate::{Cause, StackFrame};

/// Long enough that a busy machine does not make the dynamic linker seem locked.
const LOADER_TIMEOUT: Duration = Duration::from_secs(2);

/// The frames of a thread that is in a cell, as far as the cell's outermost.
pub(super) fn cells_frames(registers: Registers) -> Vec<StackFrame> {
    check_loader(LOADER_TIMEOUT);
    let frames = registers.backtrace().into_iter();
    frames.take_while(|frame| !cell::is_in_caller(frame.address)).collect()
}

/// What a cell with these `frames` is inside of. With `is_locking`, the executor's frames are only
/// those of a lock's interposer.
pub(super) fn hazard(
    cause: Cause,
    frames: &[StackFrame],
    is_locking: bool,
) -> Option<&'static str> {
    let any = |test: &dyn Fn(&StackFrame) -> bool| frames.iter().any(test);
    let has_aborted = matches!(cause, Cause::Signal { number: libc::SIGABRT, .. });
    // SAFETY: this only reads the auxiliary vector.
    let loader = Addr::new(unsafe { libc::getauxval(libc::AT_BASE) });

    if !loader_is_free() || any(&|frame| library_of(frame) == Some(loader)) {
        Some("the dynamic linker")
    } else if any(&is_in_allocator) {
        Some("malloc")
    } else if has_aborted && has_failed_a_check_of_libcs(frames) {
        Some("the C library, which has found memory corrupted")
    } else if !has_aborted && any(&is_in_unwinder) {
        // `std::terminate` aborts below the unwinder, which then holds no lock.
        Some("the unwinder")
    } else {
        (!is_locking && any(&is_executors)).then_some("the executor")
    }
}

fn library_of(frame: &StackFrame) -> Option<Addr> {
    frame.library.as_ref().map(|(_, base)| *base)
}

fn is_in(frame: &StackFrame, function: *const ()) -> bool {
    frame.function.as_ref().is_some_and(|(_, start)| *start == Addr::from_ptr(function))
}

fn is_in_allocator(frame: &StackFrame) -> bool {
    use libc::{aligned_alloc, calloc, free, malloc, malloc_trim, posix_memalign, realloc};
    let functions: [*const (); 7] = [
        malloc as _,
        free as _,
        calloc as _,
        realloc as _,
        aligned_alloc as _,
        posix_memalign as _,
        malloc_trim as _,
    ];
    functions.into_iter().any(|function| is_in(frame, function))
}

pub(super) fn is_in_unwinder(frame: &StackFrame) -> bool {
    let path = frame.library.as_ref().map_or("", |(path, _)| path);
    path.contains("/libgcc_s.") || path.contains("/libunwind.")
}

/// Whether the C library itself has called `abort`, other than for an `assert`.
fn has_failed_a_check_of_libcs(frames: &[StackFrame]) -> bool {
    let is_assertion = |frame: &StackFrame| {
        frame.function.as_ref().is_some_and(|(name, _)| name.starts_with("__assert"))
    };
    let is_called_by_libc = |[callee, caller]: &[StackFrame; 2]| {
        is_in(callee, libc::abort as _) && library_of(caller) == library_of(callee)
    };
    frames.array_windows().any(is_called_by_libc) && !frames.iter().any(is_assertion)
}
