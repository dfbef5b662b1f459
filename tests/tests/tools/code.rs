//! The functions that the tests register.

use jitport::Span;
use jitport::heap::{Block, CodeHeap, HeapOptions, Strategy};
use jitport::tools::{Listing, Observer, Registration, Tools};

pub(crate) type Callback = extern "C-unwind" fn();
pub(crate) type Caller = extern "C-unwind" fn(Callback);

const IS_AARCH64: bool = cfg!(target_arch = "aarch64");

/// Counts down from 2^28.
pub(crate) const SPIN: &[u8] = if IS_AARCH64 {
    b"\0\0\xa2\x52\0\x04\0\x71\xe1\xff\xff\x54\xc0\x03\x5f\xd6"
} else {
    &[0xb8, 0, 0, 0, 0x10, 0xff, 0xc8, 0x75, 0xfc, 0xc3]
};

/// A [`Caller`] that pushes `words` zeros, an odd number, so only its own table unwinds it. On
/// AArch64 it pushes its return address first.
pub(crate) fn caller(words: u8) -> Vec<u8> {
    if IS_AARCH64 {
        const PUSH_LINK_AND_0: u32 = 0xa9bf_7bff;
        const PUSH_TWO_0: u32 = 0xa9bf_7fff;
        const BLR_X0: u32 = 0xd63f_0000;
        const POP_X0_AND_LINK_RET: [u32; 2] = [0xa8c1_7be0, 0xd65f_03c0];
        let pairs = words / 2;
        let add_sp = 0x9100_03ff | u32::from(16 * pairs) << 10;
        let pushes = [vec![PUSH_LINK_AND_0], vec![PUSH_TWO_0; pairs.into()]].concat();
        let all = pushes.into_iter().chain([BLR_X0, add_sp]).chain(POP_X0_AND_LINK_RET);
        return all.flat_map(u32::to_le_bytes).collect();
    }
    const PUSH_0: [u8; 2] = [0x6a, 0];
    const CALL_RDI: [u8; 2] = [0xff, 0xd7];
    let add_rsp_ret = [0x48, 0x83, 0xc4, 8 * words, 0xc3];
    [&PUSH_0.repeat(words.into())[..], &CALL_RDI, &add_rsp_ret].concat()
}

/// The table of a [`caller`] at `code`, which holds during its call. It has no terminator.
pub(crate) fn unwind_table(code: Span, words: u8) -> Vec<u8> {
    /// Version 1, absolute addresses, and the return address just below the frame.
    const COMMON_ENTRY: &[u8; 24] = if IS_AARCH64 {
        b"\x14\0\0\0\0\0\0\0\x01\0\x01\x78\x1e\x0c\x1f\x10\x9e\x01\0\0\0\0\0\0"
    } else {
        b"\x14\0\0\0\0\0\0\0\x01\0\x01\x78\x10\x0c\x07\x08\x90\x01\0\0\0\0\0\0"
    };
    let len_and_link = [28u32, 28].map(u32::to_le_bytes);
    let range = [code.start().get(), code.len() as u64].map(u64::to_le_bytes);
    let after_the_pushes = [0x40 | (2 * words), 0x0e, 8 * (words + 1), 0, 0, 0, 0, 0];
    [COMMON_ENTRY, len_and_link.as_flattened(), range.as_flattened(), &after_the_pushes].concat()
}

/// A heap with two views for `views`, one that flips pages for `flipped`, and else the default.
pub(crate) fn heap_of(memory: &str) -> CodeHeap {
    let strategy = match memory {
        "views" => Strategy::TwoViews,
        "flipped" => Strategy::FlippedPages,
        _ => return CodeHeap::new().unwrap(),
    };
    CodeHeap::with_options(HeapOptions::new().strategy(strategy)).unwrap()
}

/// A block that tools know of.
pub(crate) struct Known<'heap> {
    pub(crate) registration: Registration,
    pub(crate) block: Block<'heap>,
}

impl<'heap> Known<'heap> {
    pub(crate) fn caller(heap: &'heap CodeHeap, tools: Tools, name: &str, words: u8) -> Self {
        let block = heap.publish(&caller(words)).unwrap();
        let table = unwind_table(block.span(), words);
        // SAFETY: the table is true, and the registration is dropped first.
        let registration = unsafe { tools.register(&Listing::new(name, block.span(), &table)) };
        Self { registration: registration.unwrap(), block }
    }

    pub(crate) fn leaf(heap: &'heap CodeHeap, tools: Tools, name: &str, code: &[u8]) -> Self {
        let block = heap.publish(code).unwrap();
        // SAFETY: the registration is dropped first.
        let registration = unsafe { tools.register(&Listing::new(name, block.span(), &[])) };
        Self { registration: registration.unwrap(), block }
    }

    pub(crate) fn entry(&self) -> Caller {
        // SAFETY: each function here is a `Caller`, or ignores its argument.
        unsafe { self.block.entry() }
    }
}

pub(crate) extern "C-unwind" fn nothing() {}
