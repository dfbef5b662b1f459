//! Telling compiled code from the host's.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::heap::CodeHeap;
use crate::{Addr, Span};

/// Whether an unwinder has ever been given a table. It is relaxed, because code is registered before
/// it is handed to the thread that runs it.
pub(crate) static HAS_UNWIND_TABLES: AtomicBool = AtomicBool::new(false);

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

    /// Whether a stop that finds the thread in a host function may replace this return address into
    /// compiled code, so that the call ends as that function returns. Otherwise the stop waits
    /// until a tick finds the thread in compiled code.
    ///
    /// It must not, if the host function reads its return address or throws to its caller.
    fn may_redirect(&self, return_address: Addr) -> bool {
        let _ = return_address;
        false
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
///
/// A stop [may replace](Code::may_redirect) any return
/// address, until the process registers an unwind table through jitport. If a host function reads
/// its return address, or throws by a table that was registered otherwise, pass the heap's
/// [`range`](jitport_core::memory::heap::Heap::range) instead.
// SAFETY: the range is a constant, and `find` is safe in a signal handler.
unsafe impl Code for CodeHeap {
    fn contains(&self, pc: Addr) -> bool {
        self.range().contains(pc)
    }

    fn may_redirect(&self, _: Addr) -> bool {
        !HAS_UNWIND_TABLES.load(Relaxed)
    }

    fn function_at(&self, pc: Addr) -> Option<Span> {
        self.find(pc).map(|block| block.span)
    }
}
