//! Telling compiled code from the host's.

use crate::heap::CodeHeap;
use crate::{Addr, Span};

/// Says which instructions are compiled code. All other code is the *host's*.
///
/// # Safety
///
/// The methods run in a signal handler, which may have interrupted anything on the calling thread.
/// They must not allocate, wait for a lock or panic. Code that `contains` accepts is readable, and
/// can be abandoned wherever it faults or is stopped.
pub unsafe trait Code {
    /// Whether `pc`, which may be any number, is in compiled code.
    fn contains(&self, pc: Addr) -> bool;

    /// Whether a fault of the compiled instruction at `pc` is expected. If not, it goes to the
    /// signal handler that was there before. A stack overflow is caught in either case.
    ///
    /// For a call to an address that has no code, `pc` is the last byte of the call.
    fn may_trap(&self, pc: Addr) -> bool {
        let _ = pc;
        true
    }

    /// Whether a stop may replace this return address into compiled code. Only a call that has
    /// [asked for that](super::Limits::redirect_returns) asks this, so it is for the exceptions.
    fn may_redirect(&self, return_address: Addr) -> bool {
        let _ = return_address;
        true
    }

    /// The bounds of the compiled function that has `pc`. An AArch64 leaf function may have no
    /// frame, and without this its caller is then missing from [`Trap::callers`](super::Trap).
    fn function_at(&self, pc: Addr) -> Option<Span> {
        let _ = pc;
        None
    }
}

// SAFETY: it only compares addresses.
unsafe impl Code for Span {
    fn contains(&self, pc: Addr) -> bool {
        Span::contains(*self, pc)
    }
}

/// Every fault of the heap's code is caught. That includes a call through a null or wild pointer,
/// if that address cannot be run, but not a jump or a return to one, which may leave no trace of
/// where it came from.
// SAFETY: the range is a constant, and `find` is safe in a signal handler.
unsafe impl Code for CodeHeap {
    fn contains(&self, pc: Addr) -> bool {
        self.range().contains(pc)
    }

    fn function_at(&self, pc: Addr) -> Option<Span> {
        self.find(pc).map(|block| block.span)
    }
}
