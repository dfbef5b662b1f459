//! Saving and restoring registers on AArch64. The items mean what those of `x86_64.rs` do.

use std::arch::{asm, naked_asm};
use std::ffi::{c_int, c_void};

pub(super) use super::install::on_signal;
use super::walk::{Frame, Stack};

pub(super) const IS_SUPPORTED: bool = true;
pub(super) const DWARF_FP: u16 = 29;
pub(super) const DWARF_SP: u16 = 31;
/// There is none, but a store that also lowers the stack pointer reaches this far.
pub(super) const RED_ZONE: u64 = 1024;
pub(super) const LARGEST_PAGE: u64 = 64 * 1024;
/// The other bits may hold a signature.
pub(super) const ADDRESS_BITS: u64 = (1 << 48) - 1;

/// # Safety
///
/// Calling `body(argument)` is sound, and `saved` is writable.
#[unsafe(naked)]
pub(super) unsafe extern "C-unwind" fn call(
    argument: *mut c_void,
    body: unsafe extern "C-unwind" fn(*mut c_void),
    saved: *mut u64,
) -> bool {
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, #-176]!",
        ".cfi_def_cfa_offset 176",
        ".cfi_offset x29, -176",
        ".cfi_offset x30, -168",
        "mov x29, sp",
        "stp x19, x20, [sp, #16]",
        "stp x21, x22, [sp, #32]",
        "stp x23, x24, [sp, #48]",
        "stp x25, x26, [sp, #64]",
        "stp x27, x28, [sp, #80]",
        "stp d8, d9, [sp, #96]",
        "stp d10, d11, [sp, #112]",
        "stp d12, d13, [sp, #128]",
        "stp d14, d15, [sp, #144]",
        "mrs x9, fpcr",
        "str x9, [sp, #160]",
        "str x29, [x2]",
        "blr x1",
        "mov w0, #0",
        "ldp x29, x30, [sp], #176",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "ret",
        ".cfi_endproc",
    )
}

#[unsafe(naked)]
unsafe extern "C" fn resume() {
    naked_asm!(
        "ldr x9, [sp, #160]",
        "msr fpcr, x9",
        "ldp x19, x20, [sp, #16]",
        "ldp x21, x22, [sp, #32]",
        "ldp x23, x24, [sp, #48]",
        "ldp x25, x26, [sp, #64]",
        "ldp x27, x28, [sp, #80]",
        "ldp d8, d9, [sp, #96]",
        "ldp d10, d11, [sp, #112]",
        "ldp d12, d13, [sp, #128]",
        "ldp d14, d15, [sp, #144]",
        "mov w0, #1",
        "ldp x29, x30, [sp], #176",
        "ret",
    )
}

/// # Safety
///
/// Calling `work(argument)` is sound, and the stack that ends at `top` is aligned and unused.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn call_on_stack(
    argument: *mut c_void,
    work: unsafe extern "C" fn(*mut c_void),
    top: u64,
) {
    naked_asm!(
        "stp x29, x30, [sp, #-16]!",
        "mov x29, sp",
        "mov sp, x2",
        "blr x1",
        "mov sp, x29",
        "ldp x29, x30, [sp], #16",
        "ret",
    )
}

pub(super) fn stack_pointer() -> u64 {
    let sp;
    // SAFETY: this only reads a register.
    unsafe { asm!("mov {}, sp", out(reg) sp, options(nomem, nostack, preserves_flags)) };
    sp
}

pub(super) fn redirect_target() -> u64 {
    #[unsafe(naked)]
    unsafe extern "C" fn target() {
        naked_asm!("nop", "udf #0")
    }
    target as *const () as u64 + 4
}

pub(super) fn advance_by_breakpoint(code: c_int) -> Option<u64> {
    (code == libc::TRAP_BRKPT).then_some(0)
}

#[repr(transparent)]
pub(super) struct Context(libc::ucontext_t);

impl Context {
    pub(super) fn frame(&self) -> Frame {
        let machine = &self.0.uc_mcontext;
        Frame { pc: machine.pc, sp: machine.sp, fp: machine.regs[29] }
    }

    pub(super) fn link_register(&mut self) -> Option<*mut u64> {
        Some(&raw mut self.0.uc_mcontext.regs[30])
    }

    /// # Safety
    ///
    /// The instruction is readable.
    pub(super) unsafe fn frameless_caller(&self, _: &Stack) -> Option<Frame> {
        let Frame { pc, sp, fp } = self.frame();
        // SAFETY: the caller's promise.
        let sp = match unsafe { (pc as *const u32).read_unaligned() } {
            // `stp x29, x30, [sp, #-16]!`, and `ret`.
            0xa9bf_7bfd | 0xd65f_03c0 => sp,
            // `mov x29, sp`.
            0x9100_03fd => sp + 16,
            _ => return None,
        };
        Some(Frame { pc: self.0.uc_mcontext.regs[30] & ADDRESS_BITS, sp, fp })
    }

    pub(super) fn resume_in_call(&mut self, saved: u64) {
        /// Set just after an indirect branch, when the next instruction must be a `bti`.
        const BRANCH_TYPE: u64 = 0b11 << 10;
        let machine = &mut self.0.uc_mcontext;
        machine.sp = saved;
        machine.pc = resume as *const () as u64;
        machine.pstate &= !BRANCH_TYPE;
    }
}
