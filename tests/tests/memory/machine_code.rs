//! The few functions that the tests publish.

use jitport::Addr;
use jitport::heap::{Block, CodeHeap, HeapOptions, Reach, Strategy};
use jitport::runtime::{EntryCell, Runtime};

/// A function of `len` bytes, at least 12, that returns `value`.
pub(crate) fn returning(value: u32, len: usize) -> Vec<u8> {
    let mut code = if cfg!(target_arch = "aarch64") {
        let (movz, movk) = (0x5280_0000 | (value & 0xffff) << 5, 0x72a0_0000 | (value >> 16) << 5);
        [movz, movk, 0xd65f_03c0].map(u32::to_le_bytes).concat()
    } else {
        [&[0xb8], &value.to_le_bytes()[..], &[0xc3]].concat()
    };
    code.resize(len, 0);
    code
}

/// Where [`spinning_and_returning`] keeps its value.
pub(crate) const NUMBER_AT: usize = if cfg!(target_arch = "aarch64") { 16 } else { 6 };

/// A function that counts its argument down, and returns `value`.
pub(crate) fn spinning_and_returning(value: u32) -> Vec<u8> {
    if cfg!(target_arch = "aarch64") {
        // subs x0, x0, 1; b.ne back; ldr w0, . + 8; ret
        [0xf100_0400, 0x54ff_ffe1, 0x1800_0040, 0xd65f_03c0, value].map(u32::to_le_bytes).concat()
    } else {
        // dec rdi; jnz back
        [vec![0x48, 0xff, 0xcf, 0x75, 0xfb], returning(value, 12)].concat()
    }
}

/// What comes before a patch site, so that it ends its word, and a no-op as long as a jump.
pub(crate) const LEAD_AND_NOP: (&[u8], &[u8]) = if cfg!(target_arch = "aarch64") {
    (&0xd503_201f_u32.to_le_bytes(), &0xd503_201f_u32.to_le_bytes())
} else {
    (&[0x90; 3], &[0x0f, 0x1f, 0x44, 0, 0])
};

/// How far [`jumping`] gets.
pub(crate) const BRANCH: Reach =
    if cfg!(target_arch = "aarch64") { Reach::AARCH64_BRANCH } else { Reach::REL32 };

/// A direct jump, to be placed at `from`.
pub(crate) fn jumping(from: Addr, to: Addr) -> Vec<u8> {
    let by = BRANCH.displacement(from, to).expect("the target is in reach") as i32;
    if cfg!(target_arch = "aarch64") {
        (0x1400_0000 | (by >> 2) & 0x03ff_ffff).to_le_bytes().into()
    } else {
        [&[0xe9], &(by - 5).to_le_bytes()[..]].concat()
    }
}

pub(crate) fn publish(heap: &CodeHeap, value: u32) -> Block<'_> {
    heap.publish(&returning(value, 64)).unwrap()
}

/// Calls a block that is one of the functions above.
pub(crate) fn call(block: &Block) -> u32 {
    // SAFETY: the tests only pass such blocks, and the borrow outlasts the call.
    (unsafe { block.entry::<extern "C" fn() -> u32>() })()
}

/// Calls one of the functions above.
pub(crate) fn call_at(addr: Addr) -> u32 {
    // SAFETY: the tests only pass such addresses, while they are live.
    (unsafe { std::mem::transmute::<*mut u8, extern "C" fn() -> u32>(addr.as_ptr()) })()
}

/// Runs `test` on a heap with the host's best strategy, and with each one that any Linux has.
pub(crate) fn with_each_strategy(test: impl Fn(CodeHeap)) {
    let chosen = |strategy| HeapOptions::new().strategy(strategy);
    for options in [HeapOptions::new(), chosen(Strategy::TwoViews), chosen(Strategy::FlippedPages)]
    {
        test(CodeHeap::with_options(options).unwrap());
    }
}

/// Runs what `cell` holds, which takes and returns a word.
pub(crate) fn call_through(runtime: &Runtime, cell: &EntryCell, argument: usize) -> usize {
    let guard = runtime.enter().unwrap();
    // SAFETY: the tests only install such functions, and this one runs under the guard.
    (unsafe { cell.load(&guard).as_function::<extern "C" fn(usize) -> usize>() })(argument)
}

/// A cell that falls back on returning 0.
pub(crate) fn new_cell(runtime: &Runtime) -> EntryCell {
    extern "C" fn zero(_: usize) -> usize {
        0
    }
    runtime.entry_cell(Addr::from_ptr(zero as *const ())).unwrap()
}
