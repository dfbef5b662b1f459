//! Assembles a function with dynasm-rs and runs it from the heap.
//!
//! The function reads a constant, updates a variable and jumps into this program, all by 32-bit
//! displacements: the heap keeps the three in reach, and a draft knows its address in advance.

#![allow(unsafe_code, reason = "runs the code that it assembles")]

use std::error::Error;

use dynasmrt::x64::X64Relocation;
use dynasmrt::{DynasmLabelApi, VecAssembler, dynasm};
use jitport::Addr;
use jitport::heap::{CodeHeap, HeapOptions, Section};

extern "C" fn report(total: u64) -> u64 {
    println!("the total is {total}");
    total
}

fn main() -> Result<(), Box<dyn Error>> {
    if cfg!(any(not(target_arch = "x86_64"), windows)) {
        return Err("this example assembles for x86-64 with the System V convention".into());
    }
    let host = Addr::from_ptr(report as *const ());
    let heap = CodeHeap::with_options(HeapOptions::new().near(host))?;
    println!("{}: {} ({})", heap.range(), heap.strategy(), heap.reason());

    let mut factor = heap.draft(Section::ReadOnly, 8)?;
    factor.write_at(0, &7u64.to_le_bytes())?;
    let factor = factor.publish()?;
    let total = heap.draft(Section::Writable, 8)?.publish()?;

    // |n| { total += n * factor; report(total) }
    let mut draft = heap.draft(Section::Code, 4096)?;
    let at = |addr: Addr| addr.get() as usize;
    let mut assembler = VecAssembler::<X64Relocation>::new(at(draft.addr()));
    dynasm!(assembler
        ; .arch x64
        ; imul rdi, [extern at(factor.addr())]
        ; add rdi, [extern at(total.addr())]
        ; mov [extern at(total.addr())], rdi
        ; jmp extern at(host)
    );
    let code = assembler.finalize()?;
    draft.write_at(0, &code)?;
    draft.shrink(code.len())?;
    let function = draft.publish()?;

    // SAFETY: the code above has this type, and it and its data outlive the calls.
    let accumulate = unsafe { function.entry::<extern "C" fn(u64) -> u64>() };
    assert_eq!([accumulate(1), accumulate(5)], [7, 42]);
    Ok(())
}
