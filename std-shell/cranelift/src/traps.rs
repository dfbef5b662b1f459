//! Catching the traps of code that runs in this process.

#![allow(unsafe_code, reason = "a trap skips stack frames")]

use std::fmt;

use cranelift_codegen::ir::{SourceLoc, TrapCode};
use jitport::Addr;
use jitport::internal::{AnyRuntime, runtime_at, with_runtime_at};
pub use jitport::traps::{Limits, Stopper, TrapKind, should_stop};
use jitport::{runtime::Position, traps};

use crate::error::shown;
use crate::trap_code;

/// Runs `body`, and returns its value, or the trap that ended the compiled code that it called.
///
/// That is a trap instruction, a division, load or store that Cranelift marked as able to fault, or
/// a stack overflow, in any [`JitModule`](crate::JitModule) or
/// [`CompiledFunction`](crate::CompiledFunction). Other faults go to the signal handler that was
/// there before. Calls nest, and a trap ends the innermost.
///
/// A `notrap` access is not marked, and nor is anything in a function that was defined from bytes.
/// Code that a `Hold` keeps beyond its runtime is caught, but is not listed among the callers.
///
/// # Safety
///
/// A trap skips every frame from the compiled code up to and including `body`, as `longjmp` would.
/// Their destructors do not run, so none of them may rely on one for soundness. Guards that they
/// took are released, and must not outlive the trap. [`jitport::traps::catch`] has the details.
///
/// The compiled code is not freed until this returns.
#[inline]
pub unsafe fn catch_traps<R>(body: impl FnOnce() -> R) -> Result<R, Trap> {
    // SAFETY: the caller's promise.
    unsafe { catch_traps_with(Limits::new(), body) }
}

/// Like [`catch_traps`], and a deadline or a [`Stopper`] can end the call too.
///
/// # Safety
///
/// As for [`catch_traps`]. The compiled code may be abandoned at any instruction.
#[inline]
pub unsafe fn catch_traps_with<R>(limits: Limits, body: impl FnOnce() -> R) -> Result<R, Trap> {
    // SAFETY: the caller's promise.
    unsafe { traps::catch_with(&AnyRuntime::new(), limits, body, |trap| Trap::describe(trap)) }
}

/// Why a call under [`catch_traps`] did not return.
///
/// It displays as one line, such as `trap int_divz in divide at @002a, called from average`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trap {
    /// What ended it.
    pub kind: TrapKind,
    /// The trap code of the instruction, if it faulted.
    pub code: Option<TrapCode>,
    /// The function that was running. It is empty if the call never started.
    pub function: String,
    /// The source location that the IR gave the instruction.
    pub source: Option<SourceLoc>,
    /// The other compiled functions that were skipped, innermost first, and at most
    /// [`MAX_CALLERS`](traps::MAX_CALLERS).
    pub callers: Vec<Caller>,
    /// Whether a host function that compiled code had called was skipped. `None` if the stack could
    /// not be read that far.
    pub skipped_host_frames: Option<bool>,
}

/// A call that was in progress at a [`Trap`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Caller {
    /// The function that made it.
    pub function: String,
    /// The source location that the IR gave it.
    pub source: Option<SourceLoc>,
}

impl Trap {
    /// # Safety
    ///
    /// The code at the trap's `pc` stays meanwhile.
    #[cold]
    unsafe fn describe(trap: traps::Trap) -> Self {
        let traps::Trap { kind, pc, callers, skipped_host_frames, .. } = trap;
        // A caller may be a wrong guess at a function that is being freed, so only runtimes that
        // still exist are asked about those.
        let mut callers = callers.into_iter().filter_map(|addr| {
            let at_call = Addr::new(addr.get() - 1);
            with_runtime_at(at_call, |it| it.lookup().at(at_call).as_ref().map(Caller::at))
        });
        let innermost = pc.and_then(|pc| {
            // SAFETY: the caller's promise.
            let lookup = unsafe { runtime_at(pc) }?.lookup();
            lookup.at(pc).map(|it| (Caller::at(&it), trap_code(&it)))
        });
        // A stop may land in a veneer, which is part of no function.
        let (Caller { function, source }, code) =
            innermost.unwrap_or_else(|| (callers.next().unwrap_or_default(), None));
        let code = code.filter(|_| matches!(kind, TrapKind::Fault { .. }));
        Self { kind, code, function, source, callers: callers.collect(), skipped_host_frames }
    }
}

impl Caller {
    fn at(position: &Position<'_>) -> Self {
        let source = position.bytecode_offset().map(SourceLoc::new);
        Self { function: position.function().name().into(), source }
    }
}

impl fmt::Display for Trap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.code, self.kind) {
            (Some(code), fault @ TrapKind::Fault { address: Some(_), .. }) => {
                write!(f, "trap {code} ({fault})")?;
            }
            (Some(code), _) => write!(f, "trap {code}")?,
            (None, kind) => write!(f, "{kind}")?,
        }
        if !self.function.is_empty() {
            write!(f, " in {}", shown(&self.function))?;
        }
        self.source.map_or(Ok(()), |source| write!(f, " at {source}"))?;
        match self.callers.iter().find(|caller| caller.function != self.function) {
            Some(caller) => write!(f, ", called from {}", shown(&caller.function)),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Trap {}
