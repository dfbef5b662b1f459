//! Running one cell, on a stack from which it can be abandoned.
//!
//! The cell's own stack keeps its overflows and overruns away from the ORC runtime's frames. It
//! can also be left as it is for threads that still use the cell's local variables.

use std::arch::naked_asm;
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::{hint, ptr};

use jitport_core::platform::{Access, Addr, Pages, PlatformError, Span};

use super::{exception, locks, supervisor};
use crate::Os;
use crate::diagnostics::log_error;
use crate::dispatch::stack_len;
use crate::executor::program::has_any_threads;

pub(super) type Initializer = unsafe extern "C-unwind" fn();

/// Room for glibc's `sigjmp_buf`.
type JumpBuffer = [u64; 32];

/// What [`call_on_stack`] returns.
const RETURNED: c_int = 0;
const ABANDONED: c_int = 1;
const THREW: c_int = 2;

unsafe extern "C" {
    fn __sigsetjmp(buffer: *mut JumpBuffer, save_mask: c_int) -> c_int;
    fn siglongjmp(buffer: *mut JumpBuffer, value: c_int) -> !;
}

thread_local! {
    /// Where to jump to leave this thread's cell, and that cell's stack.
    static CURRENT: Cell<Option<(*mut JumpBuffer, Stack)>> = const { Cell::new(None) };
}

/// From its low end: room for `siglongjmp`, a guard, the reserve, the stack proper, and a guard.
#[derive(Clone, Copy)]
pub(super) struct Stack(Span);

impl Stack {
    const FOR_JUMP: usize = 64 << 10;
    const GUARD: usize = 1 << 20;
    /// Enough for a library's function to finish, if that is where the stack overflows.
    const RESERVE: usize = 256 << 10;

    fn new() -> Result<Self, PlatformError> {
        let len = stack_len().next_multiple_of(Os.page_size());
        let stack = Self(Os.reserve(Self::FOR_JUMP + Self::RESERVE + len + 2 * Self::GUARD)?);
        let [for_jump, _, reserve, proper] = stack.parts();
        // SAFETY: the pages are new.
        unsafe {
            [for_jump, reserve, proper].into_iter().try_for_each(|part| Os.commit(part))?;
            Os.protect(reserve, Access::empty())?;
        }
        Ok(stack)
    }

    fn parts(self) -> [Span; 4] {
        let (for_jump, rest) = self.0.split_at(Self::FOR_JUMP);
        let (guard, rest) = rest.split_at(Self::GUARD);
        let (reserve, rest) = rest.split_at(Self::RESERVE);
        [for_jump, guard, reserve, rest.split_at(rest.len() - Self::GUARD).0]
    }

    pub(super) fn has_overflowed_at(self, address: Addr) -> bool {
        self.parts()[1].contains(address) || self.is_in_reserve(address)
    }

    pub(super) fn is_in_reserve(self, address: Addr) -> bool {
        self.parts()[2].contains(address)
    }

    pub(super) fn set_reserve(self, access: Access) -> Result<(), PlatformError> {
        // SAFETY: it is closed only while no cell runs.
        unsafe { Os.protect(self.parts()[2], access) }
    }
}

pub(super) fn is_running_here() -> bool {
    CURRENT.get().is_some()
}

/// Calls `initializer` as a cell. One that runs inside or beside another is simply called.
///
/// # Safety
///
/// The controller has asked for it to be called.
pub(super) unsafe extern "C-unwind" fn run(initializer: Initializer) {
    static STACK: Mutex<Option<Stack>> = Mutex::new(None);
    // SAFETY: the caller's promise.
    let Ok(mut kept) = STACK.try_lock() else { return unsafe { initializer() } };
    let stack = match kept.take().map_or_else(Stack::new, Ok) {
        Ok(stack) => stack,
        Err(error) => {
            log_error(format_args!("cannot make a stack for a cell: {error}"));
            // SAFETY: the caller's promise.
            return unsafe { initializer() };
        }
    };

    let (mut buffer, top) = (JumpBuffer::default(), stack.parts()[3].end().as_ptr());
    supervisor::begin_cell(stack);
    CURRENT.set(Some((&raw mut buffer, stack)));
    // SAFETY: the caller's promise, and nothing else uses the stack.
    let ending = unsafe { call_on_stack(initializer, &raw mut buffer, top) };
    CURRENT.set(None);

    if ending == THREW {
        exception::report();
    }
    if ending == ABANDONED {
        locks::release_all();
        exception::clear_current_exceptions();
        // If the allocator was left locked this hangs, and the supervisor ends the session.
        drop(hint::black_box(Vec::<u8>::with_capacity(1 << 16)));
    }
    locks::forget_all();
    let is_in_use = ending != RETURNED && has_any_threads();
    *kept = Some(stack).filter(|_| !is_in_use && stack.set_reserve(Access::empty()).is_ok());
    supervisor::end_cell();
}

/// Whether `address` is a return address in the frame that calls cells.
pub(super) fn is_in_caller(address: Addr) -> bool {
    /// The function's code is shorter, and is padded to at least this.
    const LEN: u64 = 64;
    address.get().wrapping_sub(Addr::from_ptr(call_on_stack as *const ()).get()) < LEN
}

/// This is in assembly since Rust has no functions that return twice, and no other way to choose a
/// frame's personality routine.
#[unsafe(naked)]
unsafe extern "C" fn call_on_stack(_: Initializer, _: *mut JumpBuffer, top: *mut u8) -> c_int {
    naked_asm!(
        ".cfi_startproc",
        // 0x1b encodes the routine's address as a signed 32-bit offset from here.
        ".cfi_personality 0x1b, {personality}",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "push rdi",
        "push rdx",
        "mov rdi, rsi",
        "mov esi, 1",
        "call {sigsetjmp}@PLT",
        // A cell that was abandoned may have left values on the x87 stack.
        "emms",
        "test eax, eax",
        "jnz 2f",
        "mov rsp, [rbp - 16]",
        "call [rbp - 8]",
        "xor eax, eax",
        "2:",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".fill 32, 1, 0xcc",
        ".cfi_endproc",
        personality = sym exception::personality,
        sigsetjmp = sym __sigsetjmp,
    )
}

/// Has this thread abandon its cell once the signal handler has returned.
///
/// `siglongjmp` first runs the C library's own clean-ups, such as that of a condition variable's
/// waiter. It takes only those that lie above its frame, so it runs at the stack's low end.
///
/// # Safety
///
/// `context` is the handler's `ucontext_t`, and the cell's frames hold nothing that must be undone.
pub(super) unsafe fn abandon_after_handler(context: *mut c_void) {
    let Some((buffer, stack)) = CURRENT.get() else { return };
    // SAFETY: the caller's promise.
    let registers = unsafe { &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs };
    const DIRECTION_FLAG: i64 = 1 << 10;
    registers[libc::REG_EFL as usize] &= !DIRECTION_FLAG;
    registers[libc::REG_RIP as usize] = (siglongjmp as *const ()).addr() as i64;
    registers[libc::REG_RSP as usize] = stack.parts()[0].end().get() as i64 - 8;
    registers[libc::REG_RDI as usize] = buffer.expose_provenance() as i64;
    registers[libc::REG_RSI as usize] = ABANDONED.into();
}

/// Leaves this thread's cell, which an exception has unwound.
///
/// # Safety
///
/// Only the unwinder's frames lie between the caller and the cell's.
pub(super) unsafe fn leave_unwound() -> ! {
    let buffer = CURRENT.get().map_or(ptr::null_mut(), |(buffer, _)| buffer);
    // SAFETY: the caller's promise, by which there is a cell.
    unsafe { siglongjmp(buffer, THREW) }
}
