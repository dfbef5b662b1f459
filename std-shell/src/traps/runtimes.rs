//! A runtime's functions as compiled code.

use jitport_core::runtime;

use super::Code;
use crate::runtime::{Runtime, registry};
use crate::{Addr, Os, Span};

/// A fault is caught where a function's builder recorded a trap.
///
/// A return address is [never replaced](Code::may_redirect) if the runtime has unwind tables, nor at
/// a safepoint or an exit, nor in a function that can catch.
// SAFETY: look-ups are safe in a signal handler.
unsafe impl Code for Runtime {
    fn contains(&self, pc: Addr) -> bool {
        self.heap().range().contains(pc)
    }

    fn may_trap(&self, pc: Addr) -> bool {
        may_trap(self, pc)
    }

    fn may_redirect(&self, return_address: Addr) -> bool {
        may_redirect(self, return_address)
    }

    fn function_at(&self, pc: Addr) -> Option<Span> {
        function_at(self, pc)
    }
}

/// The code of every [`Runtime`] in this process.
#[derive(Debug)]
pub struct AnyRuntime(());

impl AnyRuntime {
    /// # Safety
    ///
    /// It is only passed to `catch`, and code stays for as long as that call is in it.
    #[inline]
    pub const unsafe fn new() -> Self {
        Self(())
    }

    fn ask<R: Default>(&self, addr: Addr, question: fn(&runtime::Runtime<Os>, Addr) -> R) -> R {
        // SAFETY: `catch` asks only about code that this thread is in, so the promise to `new` holds.
        unsafe { registry::runtime_at(addr) }.map(|it| question(it, addr)).unwrap_or_default()
    }
}

// SAFETY: the registry and look-ups are safe in a signal handler.
unsafe impl Code for AnyRuntime {
    fn contains(&self, pc: Addr) -> bool {
        registry::contains(pc)
    }

    fn may_trap(&self, pc: Addr) -> bool {
        self.ask(pc, may_trap)
    }

    fn may_redirect(&self, return_address: Addr) -> bool {
        self.ask(return_address, may_redirect)
    }

    fn function_at(&self, pc: Addr) -> Option<Span> {
        self.ask(pc, function_at)
    }
}

fn may_trap(runtime: &runtime::Runtime<Os>, pc: Addr) -> bool {
    runtime.lookup().at(pc).is_some_and(|position| position.trap().is_some())
}

/// Unwinders, garbage collectors and exits all find a frame by its return address.
fn may_redirect(runtime: &runtime::Runtime<Os>, return_address: Addr) -> bool {
    let lookup = runtime.lookup();
    let call = lookup.returning_to(return_address);
    !runtime.wants_unwind_tables()
        && call.is_some_and(|call| {
            let may_catch = !call.function().exception_table().is_empty();
            call.safepoint().is_none() && call.exit().is_none() && !may_catch
        })
}

/// Code between functions is a veneer, which has no frame and makes no call.
fn function_at(runtime: &runtime::Runtime<Os>, pc: Addr) -> Option<Span> {
    Some(runtime.lookup().at(pc).map(|position| position.function().code()).unwrap_or_default())
}
