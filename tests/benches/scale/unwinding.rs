//! Functions with unwind tables.

#![allow(unsafe_code, reason = "runs the code that it registers")]

use std::panic::{catch_unwind, resume_unwind};
use std::time::Instant;

use jitport::heap::CodeHeap;
use jitport::tools::Tools;

/// What [`cost`] times.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Step {
    Register,
    Throw,
    Remove,
}

pub(crate) const STEPS: [(&str, Step); 3] = [
    ("registering", Step::Register),
    ("throwing through", Step::Throw),
    ("removing", Step::Remove),
];

/// x86-64 for `push 0; call rdi; pop rax; ret`.
const CALLER: [u8; 6] = [0x6a, 0, 0xff, 0xd7, 0x58, 0xc3];

/// A CIE and the start of an FDE, which goes on with the function's address and length.
const TABLE_START: &[u8] =
    b"\x14\0\0\0\0\0\0\0\x01\0\x01\x78\x10\x0c\x07\x08\x90\x01\0\0\0\0\0\0\x1c\0\0\0\x1c\0\0\0";
const AFTER_THE_PUSH: [u8; 8] = [0x42, 0x0e, 16, 0, 0, 0, 0, 0];

extern "C-unwind" fn fail() {
    resume_unwind(Box::new(()));
}

/// The seconds for each of `count` functions that `step` takes.
pub(crate) fn cost(step: Step, count: usize) -> f64 {
    let (heap, tools) = (CodeHeap::new().unwrap(), Tools::new().unwinder(true));
    let register = |_| {
        let block = heap.publish(&CALLER).unwrap();
        let range = [block.addr().get(), CALLER.len() as u64].map(u64::to_le_bytes);
        let table = [TABLE_START, range.as_flattened(), &AFTER_THE_PUSH].concat();
        // SAFETY: the table is true.
        unsafe { tools.register_block(block, "f", &table) }.unwrap()
    };
    let start = Instant::now();
    let mut functions: Vec<_> = (0..count).map(register).collect();
    if step == Step::Register {
        return start.elapsed().as_secs_f64() / count as f64;
    }
    fastrand::Rng::with_seed(16).shuffle(&mut functions);
    let start = Instant::now();
    if step == Step::Throw {
        for block in &functions {
            // SAFETY: that is its type.
            let function: extern "C-unwind" fn(extern "C-unwind" fn()) = unsafe { block.entry() };
            assert!(catch_unwind(|| function(fail)).is_err());
        }
    } else {
        functions.clear();
    }
    start.elapsed().as_secs_f64() / count as f64
}
