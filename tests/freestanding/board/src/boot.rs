//! From reset to Rust, and back to Rust after a fault.

use core::arch::global_asm;
use core::ffi::c_int;

use crate::console::fail;
use crate::{mmu, second_cpu};

/// Each CPU's stack. Its lowest page is not mapped.
pub const STACK_LEN: usize = 128 << 10;

/// The value of a system register.
macro_rules! register {
    ($name:literal) => {{
        let value: u64;
        // SAFETY: reading a system register changes nothing.
        unsafe { core::arch::asm!(concat!("mrs {}, ", $name), out(reg) value, options(nomem)) };
        value
    }};
}
pub(crate) use register;

global_asm!(
    r#"
    .section .text.boot, "ax"
    .global _start, _start_second
_start:
    ldr x0, =ZEROS
    ldr x1, =STACKS
0:  stp xzr, xzr, [x0], #16
    cmp x0, x1
    b.lo 0b
    bl prepare_cpu
    bl {map_memory}
    bl enable_mmu
    b {main}

_start_second:                  // x0 is the argument, and stays so.
    bl prepare_cpu
    bl enable_mmu
    b {second_main}

prepare_cpu:
    mov x1, #3 << 20            // Allow floating point.
    msr cpacr_el1, x1
    mov x1, #0xf4               // The timer ends a `wfe` every 65,536 ticks.
    msr cntkctl_el1, x1
    adr x1, _start
    msr vbar_el1, x1
    mrs x1, mpidr_el1
    and x1, x1, #0xff
    ldr x2, =STACKS + {stack_len}
    mov x3, #{stack_len}
    madd x1, x1, x3, x2
    mov sp, x1
    isb
    ret

enable_mmu:
    mov x1, #0xff               // Attribute 0 is cached memory, and 1 a device.
    msr mair_el1, x1
    ldr x1, =0x80803521         // 2 GiB of addresses, 4 KiB pages, cached tables.
    msr tcr_el1, x1
    ldr x1, ={root}
    msr ttbr0_el1, x1
    tlbi vmalle1
    dsb sy
    isb
    ldr x1, =0x30d8180d         // The MMU, both caches, and WXN: what is writable never runs.
    msr sctlr_el1, x1
    isb
    ret
    .ltorg

    .org 0x200                  // With interrupts masked, the only vector that is taken.
    bl prepare_cpu              // The stack may be what overflowed.
    b {report_fault}
    "#,
    stack_len = const STACK_LEN,
    root = sym mmu::ROOT,
    map_memory = sym mmu::map_memory,
    main = sym crate::main,
    second_main = sym second_cpu::main,
    report_fault = sym report_fault,
);

/// The number of the CPU that asks.
pub extern "C" fn cpu() -> c_int {
    (register!("mpidr_el1") & 0xff) as c_int
}

extern "C" fn report_fault() -> ! {
    let (syndrome, addr, pc) = (register!("esr_el1"), register!("far_el1"), register!("elr_el1"));
    let (class, is_write, status) = (syndrome >> 26, syndrome & 1 << 6 != 0, syndrome & 0x3c);
    let access = match class {
        0x21 => "run",
        0x25 if is_write => "write",
        _ => "read",
    };
    let page = match (class, status) {
        (0x21 | 0x25, 0x04) => "an unmapped",
        (0x21 | 0x25, 0x0c) => "a protected",
        _ => fail(&format_args!("exception {syndrome:#x} at {pc:#x}")),
    };
    fail(&format_args!("cannot {access} {page} page: address {addr:#x}, code at {pc:#x}"))
}
