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

/// Runs `test` on a heap with the host's best strategy, and with each one that any Linux has.
pub(crate) fn with_each_strategy(test: impl Fn(CodeHeap)) {
    let chosen = |strategy| HeapOptions::new().strategy(strategy);
    for options in [HeapOptions::new(), chosen(Strategy::TwoViews), chosen(Strategy::FlippedPages)]
    {
        test(CodeHeap::with_options(options).unwrap());
    }
}

/// Publishes the x86-64 code of these `dynasm!` lines in `heap`.
macro_rules! assemble {
    ($heap:expr $(; $($lines:tt)*)?) => {{
        #[allow(unused_imports, reason = "not all code has labels")]
        use dynasmrt::{DynasmApi, DynasmLabelApi};
        let mut ops = dynasmrt::VecAssembler::<dynasmrt::x64::X64Relocation>::new(0);
        dynasmrt::dynasm!(ops; .arch x64 $(; $($lines)*)?);
        $heap.publish(&ops.finalize().unwrap()).unwrap()
    }};
}
pub(crate) use assemble;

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
