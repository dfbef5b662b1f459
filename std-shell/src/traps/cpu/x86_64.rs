//! Saving and restoring registers on x86-64.

use std::arch::{asm, naked_asm};
use std::ffi::{c_int, c_void};

use libc::{REG_RBP, REG_RIP, REG_RSP};

use super::walk::{Frame, Stack};

pub(super) const IS_SUPPORTED: bool = true;
pub(super) const DWARF_FP: u16 = 6;
pub(super) const DWARF_SP: u16 = 7;
/// How far below the stack pointer a function may store.
pub(super) const RED_ZONE: u64 = 128;
pub(super) const LARGEST_PAGE: u64 = 4096;
/// The bits of a return address that are the address.
pub(super) const ADDRESS_BITS: u64 = u64::MAX;

/// Saves the registers that a callee must preserve, stores where at `saved`, and calls
/// `body(argument)`. Returns `false`, or `true` by way of [`Context::resume_in_call`].
///
/// # Safety
///
/// That call is sound, and `saved` is writable.
#[unsafe(naked)]
pub(super) unsafe extern "C-unwind" fn call(
    argument: *mut c_void,
    body: unsafe extern "C-unwind" fn(*mut c_void),
    saved: *mut u64,
) -> bool {
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "push rbx; push r12; push r13; push r14; push r15",
        "sub rsp, 8",
        "stmxcsr [rsp]",
        "fnstcw [rsp + 4]",
        "mov [rdx], rsp",
        "call rsi",
        "xor eax, eax",
        "add rsp, 48",
        "pop rbp",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    )
}

/// The other end of [`call`]. The code may have left the direction flag set, or the x87 stack full.
#[unsafe(naked)]
unsafe extern "C" fn resume() {
    naked_asm!(
        "cld",
        "fninit",
        "fldcw [rsp + 4]",
        "ldmxcsr [rsp]",
        "add rsp, 8",
        "pop r15; pop r14; pop r13; pop r12; pop rbx; pop rbp",
        "mov eax, 1",
        "ret",
    )
}

/// Calls `work(argument)` on the stack that ends at `top`.
///
/// # Safety
///
/// That call is sound, and the stack is aligned and unused.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn call_on_stack(
    argument: *mut c_void,
    work: unsafe extern "C" fn(*mut c_void),
    top: u64,
) {
    naked_asm!("push rbp", "mov rbp, rsp", "mov rsp, rdx", "call rsi", "leave", "ret")
}

/// The signal handler. Debian 12's `qemu-x86_64` starts one with a stack that is not aligned.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn on_signal(_: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "and rsp, -16",
        "call {}",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
        sym super::install::on_signal,
    )
}

pub(super) fn stack_pointer() -> u64 {
    let sp;
    // SAFETY: this only reads a register.
    unsafe { asm!("mov {}, rsp", out(reg) sp, options(nomem, nostack, preserves_flags)) };
    sp
}

/// An illegal instruction, for a host function to return to.
pub(super) fn redirect_target() -> u64 {
    // Unwinders look up the byte before a return address, which must not be another function's.
    #[unsafe(naked)]
    unsafe extern "C" fn target() {
        naked_asm!("nop", "ud2")
    }
    target as *const () as u64 + 1
}

/// How far past its instruction the program counter is, if this `SIGTRAP` is from a breakpoint.
pub(super) fn advance_by_breakpoint(code: c_int) -> Option<u64> {
    matches!(code, libc::SI_KERNEL | libc::TRAP_BRKPT).then_some(1)
}

/// The start of a `ucontext_t`. libc's type is longer than what the kernel passes.
#[repr(C)]
pub(super) struct Context {
    flags_link_and_stack: [u64; 5],
    registers: [u64; 23],
}

impl Context {
    pub(super) fn frame(&self) -> Frame {
        let [pc, sp, fp] = [REG_RIP, REG_RSP, REG_RBP].map(|index| self.registers[index as usize]);
        Frame { pc, sp, fp }
    }

    pub(super) fn link_register(&mut self) -> Option<*mut u64> {
        None
    }

    /// The caller's frame, if the instruction is one at which the frame pointer is still, or again,
    /// the caller's.
    ///
    /// # Safety
    ///
    /// The instruction is readable.
    pub(super) unsafe fn frameless_caller(&self, stack: &Stack) -> Option<Frame> {
        let Frame { pc, sp, fp } = self.frame();
        // SAFETY: the caller's promise. A byte is read only if those before it need one.
        let byte = |index| unsafe { (pc as *const u8).add(index).read() };
        let slot = match byte(0) {
            // `push rbp`, and both forms of `ret`.
            0x55 | 0xc2 | 0xc3 => sp,
            // `jmp [rip + offset]`, as in a veneer.
            0xff if byte(1) == 0x25 => sp,
            // `mov rbp, rsp`.
            0x48 if byte(1) == 0x89 && byte(2) == 0xe5 => sp + 8,
            _ => return None,
        };
        Some(Frame { pc: stack.load(slot)?, sp: slot + 8, fp })
    }

    /// Makes the [`call`] that saved its registers at `saved` return `true`.
    pub(super) fn resume_in_call(&mut self, saved: u64) {
        self.registers[REG_RSP as usize] = saved;
        self.registers[REG_RIP as usize] = resume as *const () as u64;
    }
}
