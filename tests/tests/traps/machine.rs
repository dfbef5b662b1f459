//! Small functions for both CPUs, which the tests copy to a heap.

use std::arch::naked_asm;
use std::sync::LazyLock;
use std::{ptr, slice};

use jitport::heap::CodeHeap;
use jitport::traps::{Code, Limits, Trap, catch_with};
use jitport::{Addr, Span};

pub(crate) static HEAP: LazyLock<CodeHeap> = LazyLock::new(|| CodeHeap::new().unwrap());

/// Every function is padded to at least this.
const LEN: usize = 192;

pub(crate) type Host = extern "C-unwind" fn(u64) -> u64;

/// A function that runs at any address.
#[derive(Clone, Copy)]
pub(crate) struct Template(unsafe extern "C" fn());

impl Template {
    pub(crate) fn bytes(self) -> &'static [u8] {
        // SAFETY: it is padded, and text is readable.
        unsafe { slice::from_raw_parts(self.0 as *const u8, LEN) }
    }

    pub(crate) fn publish(self) -> Function {
        Function(HEAP.publish(self.bytes()).unwrap().into_addr())
    }

    /// The original, which is host code.
    pub(crate) fn in_host(self) -> Function {
        Function(Addr::from_ptr(self.0 as *const ()))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Function(pub(crate) Addr);

impl Function {
    pub(crate) fn call(self, first: u64, second: u64) -> u64 {
        // SAFETY: each template has this type, and faulting is what it is for.
        unsafe { self.0.as_function::<extern "C-unwind" fn(u64, u64) -> u64>()(first, second) }
    }

    pub(crate) fn contains(self, addr: Addr) -> bool {
        Span::new(self.0, LEN).unwrap().contains(addr)
    }
}

pub(crate) fn address_of(host: Host) -> u64 {
    host as usize as u64
}

pub(crate) fn address_of_data<T>(data: &T) -> u64 {
    Addr::from_ptr(ptr::from_ref(data)).get()
}

pub(crate) fn catch<R>(body: impl FnOnce() -> R) -> Result<R, Trap> {
    catch_in(&*HEAP, Limits::new(), body)
}

pub(crate) fn catch_in<R>(
    code: &impl Code,
    limits: Limits,
    body: impl FnOnce() -> R,
) -> Result<R, Trap> {
    // SAFETY: no test relies on the destructors of the frames that it skips.
    unsafe { catch_with(code, limits, body, |trap| trap) }
}

macro_rules! templates {
    ($($(#[$doc:meta])* $name:ident: $x86_64:literal, $aarch64:literal;)*) => {$(
        $(#[$doc])*
        pub(crate) const $name: Template = {
            #[unsafe(naked)]
            unsafe extern "C" fn code() {
                cfg_select! {
                    target_arch = "x86_64" => { naked_asm!($x86_64, ".skip {}", const LEN) }
                    _ => { naked_asm!($aarch64, ".skip {}", const LEN) }
                }
            }
            Template(code)
        };
    )*};
}

templates! {
    ILLEGAL: "ud2", "udf #0";
    BREAKPOINT: "int3", "brk #0";
    /// Returns the word at `first`.
    LOAD: "mov rax, [rdi]; ret", "ldr x0, [x0]; ret";
    SPIN: "2: jmp 2b", "2: b 2b";
    /// Sets the byte at `first`, for ever.
    ANNOUNCE: "2: mov byte ptr [rdi], 1; jmp 2b", "mov w1, #1; 2: strb w1, [x0]; b 2b";
    RECURSE: "2: push rbp; mov rbp, rsp; call 2b",
        "2: stp x29, x30, [sp, #-16]!; mov x29, sp; bl 2b";
    /// Has a frame, and then an illegal instruction.
    FAIL: "push rbp; mov rbp, rsp; ud2", "stp x29, x30, [sp, #-16]!; mov x29, sp; udf #0";
    /// Returns `second(first)`.
    CALL: "push rbp; mov rbp, rsp; call rsi; pop rbp; ret",
        "stp x29, x30, [sp, #-16]!; mov x29, sp; blr x1; ldp x29, x30, [sp], #16; ret";
    /// Calls `second(first)`, for ever.
    REPEAT: "push rbp; mov rbp, rsp; push rdi; push rsi
             2: mov rdi, [rsp + 8]; call [rsp]; jmp 2b",
        "stp x29, x30, [sp, #-16]!; mov x29, sp; stp x0, x1, [sp, #-16]!
         2: ldp x0, x1, [sp]; blr x1; b 2b";
    /// Changes what a callee must preserve, including the rounding mode, and then faults.
    CLOBBER: "xor ebx, ebx; xor ebp, ebp; xor r12, r12; xor r13, r13; xor r14, r14; xor r15, r15
              push 0x3f80; ldmxcsr [rsp]; std; ud2",
        ".irp n, 19,20,21,22,23,24,25,26,27,28,29,30; mov x\\n, #0; .endr
         .irp n, 8,9,10,11,12,13,14,15; fmov d\\n, xzr; .endr
         mov x0, #0xc00000; msr fpcr, x0; udf #0";
    /// Calls `second(first)` with 1 in each such register, and returns their product.
    PRESERVE: ".irp r, rbx,r12,r13,r14,r15; push \\r; mov \\r, 1; .endr
               call rsi; mov eax, 1
               .irp r, r15,r14,r13,r12,rbx; imul rax, \\r; pop \\r; .endr; ret",
        "str x30, [sp, #-16]!
         .irp n, 19,20,21,22,23,24,25,26,27,28; str x\\n, [sp, #-16]!; mov x\\n, #1; .endr
         .irp n, 8,9,10,11,12,13,14,15; str d\\n, [sp, #-16]!; fmov d\\n, x19; .endr
         blr x1; mov x0, #1
         .irp n, 15,14,13,12,11,10,9,8; fmov x1, d\\n; mul x0, x0, x1; ldr d\\n, [sp], #16; .endr
         .irp n, 28,27,26,25,24,23,22,21,20,19; mul x0, x0, x\\n; ldr x\\n, [sp], #16; .endr
         ldr x30, [sp], #16; ret";
}
