//! Faults in a heap's code as errors, and stopping code that runs too long.

use core::ffi::{c_int, c_void};
use core::ptr;
use core::time::Duration;
use std::sync::Mutex;

use jitport::heap::CodeHeap;
use jitport::traps::{self, Code, Limits, Stopper, Trap, TrapKind};
use jitport::{Addr, Span};
#[cfg(feature = "tools")]
use jitport_core::internal::Escaped;

use crate::arguments::{Growing, output, required, stated_size};
use crate::heap::jitport_heap;
use crate::owned::{free_handle, into_handle};
use crate::status::*;

/// Stops one call of `jitport_catch`, from any thread.
pub struct jitport_stopper {
    stopper: Stopper,
    /// The call takes this.
    limits: Mutex<Option<Limits>>,
}

/// How to make a call. The callbacks run in a signal handler, so they must be async-signal-safe.
#[repr(C)]
pub struct jitport_catch_options {
    /// `sizeof(jitport_catch_options)`.
    pub size: usize,
    /// Ends the call after this long. There is no default. A loop that spends its time in host
    /// functions may run on for hours unless you also set `may_redirect`.
    pub timeout_ns: u64,
    /// Lets another thread end the call. A stopper serves one call.
    pub stopper: *const jitport_stopper,
    /// The first argument of the callbacks.
    pub context: *mut c_void,
    /// Whether a fault of the heap's instruction at `pc` is expected. If not, it goes to the signal
    /// handler that was there before. By default all are.
    pub may_trap: Option<unsafe extern "C" fn(context: *mut c_void, pc: *const c_void) -> bool>,
    /// Whether a stop that finds the thread in a host function may replace its return address, so
    /// that the call ends as the function returns. It must not if the function relies on that address
    /// or throws. By default none is replaced, and a stop waits to find the thread in the heap's code.
    pub may_redirect:
        Option<unsafe extern "C" fn(context: *mut c_void, return_address: *const c_void) -> bool>,
}

// SAFETY: it is `repr(C)`, and starts with its size.
unsafe impl Growing for jitport_catch_options {}

/// What ended a call: one of the `JITPORT_TRAP_` values.
pub type jitport_trap_kind = u32;

/// An instruction faulted.
pub const JITPORT_TRAP_FAULT: jitport_trap_kind = 1;
/// The heap's code ran out of stack.
pub const JITPORT_TRAP_STACK_OVERFLOW: jitport_trap_kind = 2;
/// A stopper stopped it, or a call that it is nested in.
pub const JITPORT_TRAP_STOPPED: jitport_trap_kind = 3;
/// Its time ran out, or that of a call that it is nested in.
pub const JITPORT_TRAP_TIMED_OUT: jitport_trap_kind = 4;

/// Why a call did not return, and where it was.
#[repr(C)]
pub struct jitport_trap {
    /// `sizeof(jitport_trap)`, which the caller sets.
    pub size: usize,
    /// What ended it.
    pub kind: jitport_trap_kind,
    /// The signal of a fault. Otherwise 0.
    pub signal: i32,
    /// The instruction that faulted, or that would have run next. Null if the call never started.
    /// For a call to an address that has no code, it is the last byte of that call.
    pub pc: *const c_void,
    /// The address that a load or store could not reach, if the CPU gave one.
    pub address: *const c_void,
    /// How many of `callers` are set.
    pub caller_count: usize,
    /// The return addresses in the heap's code, innermost first. They are right only if that code
    /// keeps frame pointers.
    pub callers: [*const c_void; 64],
}

// SAFETY: it is `repr(C)`, and starts with its size.
unsafe impl Growing for jitport_trap {}

impl jitport_catch_options {
    /// # Safety
    ///
    /// C1.
    #[inline]
    unsafe fn limits(&self) -> Result<Limits> {
        // SAFETY: the caller's promise.
        let limits = match unsafe { self.stopper.as_ref() } {
            None => Limits::new(),
            Some(stopper) => (stopper.limits.lock().ok().and_then(|mut limits| limits.take()))
                .ok_or_else(|| Failure::invalid("the stopper has served a call already"))?,
        };
        let limits = match self.may_redirect {
            // SAFETY: the callback says where that is sound.
            Some(_) => unsafe { limits.redirect_returns() },
            None => limits,
        };
        Ok(match self.timeout_ns {
            0 => limits,
            timeout => limits.timeout(Duration::from_nanos(timeout)),
        })
    }
}

struct HeapCode<'a>(&'a CodeHeap, &'a jitport_catch_options);

// SAFETY: as for the heap, and C3.
unsafe impl Code for HeapCode<'_> {
    fn contains(&self, pc: Addr) -> bool {
        self.0.contains(pc)
    }

    fn may_trap(&self, pc: Addr) -> bool {
        // SAFETY: C3.
        self.1.may_trap.is_none_or(|ask| unsafe { ask(self.1.context, pc.as_ptr()) })
    }

    fn may_redirect(&self, return_address: Addr) -> bool {
        // SAFETY: C3.
        self.1
            .may_redirect
            .is_some_and(|ask| unsafe { ask(self.1.context, return_address.as_ptr()) })
    }

    fn function_at(&self, pc: Addr) -> Option<Span> {
        self.0.function_at(pc)
    }
}

/// Calls `body(argument)`. If the heap's code faults or is stopped meanwhile, this returns
/// `JITPORT_ERROR_TRAPPED` and fills `*trap`, which is otherwise left as it was and may be null.
///
/// Every frame from that code up to and including `body` is then skipped, as by `longjmp`. Calls
/// nest. The first one installs signal handlers, which pass on the signals that are not theirs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_catch(
    heap: Option<&jitport_heap>,
    options: *const jitport_catch_options,
    body: Option<unsafe extern "C" fn(argument: *mut c_void)>,
    argument: *mut c_void,
    trap: *mut jitport_trap,
) -> jitport_status {
    // SAFETY: C1 and C3.
    guard(|| unsafe {
        let (heap, body) = (required(heap, "heap")?, required(body, "body")?);
        let options = jitport_catch_options::read(options, "options")?;
        if !trap.is_null() {
            stated_size(trap, "trap")?;
        }
        let code = HeapCode(&heap.heap, &options);
        traps::catch_with(&code, options.limits()?, || body(argument), |it| report(heap, &it, trap))
    })
}

/// # Safety
///
/// C1, and the size of `to` has been checked.
#[cold]
unsafe fn report(heap: &jitport_heap, trap: &Trap, to: *mut jitport_trap) -> Failure {
    let (kind, signal, address) = match trap.kind {
        TrapKind::Fault { signal, address, .. } => (JITPORT_TRAP_FAULT, signal, address),
        TrapKind::StackOverflow => (JITPORT_TRAP_STACK_OVERFLOW, 0, None),
        TrapKind::TimedOut => (JITPORT_TRAP_TIMED_OUT, 0, None),
        TrapKind::Refused(error) => return error.into(),
        _ => (JITPORT_TRAP_STOPPED, 0, None),
    };
    let pointer =
        |addr: Option<Addr>| addr.map_or(ptr::null(), |addr| addr.as_ptr::<c_void>().cast_const());
    let details = jitport_trap {
        size: size_of::<jitport_trap>(),
        kind,
        signal,
        pc: pointer(trap.pc),
        address: pointer(address),
        caller_count: trap.callers.len(),
        callers: core::array::from_fn::<_, { traps::MAX_CALLERS }, _>(|index| {
            pointer(trap.callers.get(index).copied())
        }),
    };
    if !to.is_null() {
        // SAFETY: the caller's promise.
        let _ = unsafe { details.write(to, "trap") };
    }
    describe(heap, trap)
}

/// The function's name comes last, so that a long one is what gets cut.
#[cfg_attr(not(feature = "tools"), allow(unused_variables, reason = "nothing has a name"))]
fn describe(heap: &jitport_heap, trap: &Trap) -> Failure {
    #[cfg(feature = "tools")]
    if let Some(pc) = trap.pc
        && let Some((name, start)) = heap.name_at(pc)
    {
        let (name, offset) = (Escaped(name.as_bytes()), pc.get() - start.get());
        return Failure::new(JITPORT_ERROR_TRAPPED, format_args!("{trap} ({name}+{offset:#x})"));
    }
    Failure::new(JITPORT_ERROR_TRAPPED, trap)
}

/// Makes a stopper, for the options of one call.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_stopper_new(
    stopper: Option<&mut *mut jitport_stopper>,
) -> jitport_status {
    guard(|| {
        let (handle, mut limits) = (output(stopper, "stopper")?, Limits::new());
        let stopper = limits.stopper();
        *handle = into_handle(jitport_stopper { stopper, limits: Mutex::new(Some(limits)) })?;
        Ok(())
    })
}

/// Asks for the call to end, and does not wait. A call that has yet to start will not, and one that
/// has ended is left alone. This is safe in a signal handler.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_stopper_stop(stopper: Option<&jitport_stopper>) -> jitport_status {
    guard(|| required(stopper, "stopper").map(|stopper| stopper.stopper.stop()))
}

/// Frees a stopper.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_stopper_free(stopper: *mut jitport_stopper) -> jitport_status {
    // SAFETY: C2.
    guard(|| unsafe { free_handle(stopper) })
}

/// Whether a stopper or a timeout is waiting to end a call on this thread. A host function that
/// waits can ask this, and return early.
#[unsafe(no_mangle)]
pub extern "C" fn jitport_should_stop() -> bool {
    traps::should_stop()
}

/// For a signal handler with `SA_SIGINFO` that has replaced jitport's, and does not pass signals on
/// to it. Give this the handler's arguments, and return at once if the result is true.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn jitport_handle_signal(
    signal: c_int,
    info: *mut c_void,
    context: *mut c_void,
) -> bool {
    // SAFETY: C1.
    unsafe { traps::handle_signal(signal, info, context) }
}
