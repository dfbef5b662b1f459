//! Unwinding through a block on Windows.

use std::panic::{catch_unwind, resume_unwind};
use std::ptr::null_mut;

use jitport::Addr;
use jitport::heap::{CodeHeap, HeapOptions};
use jitport::tools::{RegisteredBlock, Tools};
use jitport_core::platform::PlatformError;
use windows_sys::Win32::System::Diagnostics::Debug::RtlLookupFunctionEntry;

use crate::heap::heaps;

const CODE_LEN: u32 = 11;
const INFO_AT: u32 = 12;

/// A function that calls its argument from a frame of `words`, an odd number, and its `UNWIND_INFO`.
fn caller<'heap>(
    heap: &'heap CodeHeap,
    words: u8,
    table: [u32; 3],
) -> Result<RegisteredBlock<'heap>, PlatformError> {
    // sub rsp, len; call rcx; add rsp, len; ret
    let code = [0x48, 0x83, 0xec, 8 * words, 0xff, 0xd1, 0x48, 0x83, 0xc4, 8 * words, 0xc3, 0xcc];
    // Version 1, and a prologue of four bytes with one UWOP_ALLOC_SMALL.
    let info = [1, 4, 1, 0, 4, (words - 1) << 4 | 2, 0, 0];
    let block = heap.publish(&[&code[..], &info].concat()).unwrap();
    let table = table.map(u32::to_le_bytes);
    // SAFETY: the table is true, or is refused.
    unsafe { Tools::new().unwinder(true).register_block(block, "caller", table.as_flattened()) }
}

fn is_known(addr: Addr) -> bool {
    // SAFETY: any address may be asked about.
    !unsafe { RtlLookupFunctionEntry(addr.get(), &mut 0, null_mut()) }.is_null()
}

#[test]
fn a_panic_passes_a_block_until_its_table_goes_with_it() {
    extern "C-unwind" fn fail() {
        resume_unwind(Box::new(42u8));
    }
    for heap in heaps(HeapOptions::new()) {
        let all = [5, 7, 9].map(|words| caller(&heap, words, [0, CODE_LEN, INFO_AT]).unwrap());
        for block in all {
            // SAFETY: that is its type.
            let function: extern "C-unwind" fn(extern "C-unwind" fn()) = unsafe { block.entry() };
            assert_eq!(catch_unwind(|| function(fail)).unwrap_err().downcast_ref(), Some(&42u8));
            let addr = block.addr();
            assert!(is_known(addr));
            drop(block);
            assert!(!is_known(addr));
        }
    }
}

#[test]
fn a_bad_table_is_refused_with_its_fault() {
    let heap = CodeHeap::new().unwrap();
    for (table, fault) in [
        ([0, 100, INFO_AT], "outside the code"),
        ([0, CODE_LEN, 100], "UNWIND_INFO lies outside"),
        ([0, CODE_LEN, INFO_AT + 1], "aligned"),
        ([0, CODE_LEN, 0], "version"),
    ] {
        let error = caller(&heap, 5, table).unwrap_err().to_string();
        assert!(error.contains(fault), "{error}");
    }
    assert_eq!(heap.stats().blocks, 0);
}
