//! The heaps that every test runs on, and safe ways to change blocks that no other thread uses.

use std::os::unix::process::ExitStatusExt;

use jitport::Addr;
use jitport::heap::{Block, CodeHeap, HeapOptions, Section, Strategy};
use jitport_tests::sanitizer;
use jitport_tests::tools::Missing;

use crate::host::{deny_write_execute, in_child, refuse_to_duplicate_mappings};

/// Each strategy, and the two hosts on which one makes other system calls.
pub(crate) const HOSTS: [&str; 5] = ["guarded", "two_views", "memory_files", "flipped", "mdwe"];

pub(crate) const CODE: [Section; 2] = [Section::Code, Section::CodeInPlace];

pub(crate) const SECTIONS: [Section; 5] = [
    Section::Code,
    Section::CodeInPlace,
    Section::ReadOnly,
    Section::ReadOnlyInPlace,
    Section::Writable,
];

pub(crate) fn heap_on(host: &str) -> Result<CodeHeap, Missing> {
    heap_with(host, HeapOptions::new())
}

pub(crate) fn heap_with(host: &str, options: HeapOptions) -> Result<CodeHeap, Missing> {
    let strategy = match host {
        "guarded" => {
            return CodeHeap::with_options(options.strategy(Strategy::GuardedViews))
                .map_err(|_| Missing::from_host("no protection keys"));
        }
        "two_views" => Strategy::TwoViews,
        "memory_files" => refuse_to_duplicate_mappings().map(|()| Strategy::TwoViews)?,
        "flipped" => Strategy::FlippedPages,
        _ => deny_write_execute().map(|()| Strategy::FlippedPages)?,
    };
    Ok(CodeHeap::with_options(options.strategy(strategy)).unwrap())
}

pub(crate) fn holding<'a>(heap: &'a CodeHeap, section: Section, bytes: &[u8]) -> Block<'a> {
    let mut draft = heap.draft(section, bytes.len()).unwrap();
    draft.write_at(0, bytes).unwrap();
    draft.publish().unwrap()
}

pub(crate) fn at(block: &Block, offset: usize) -> Addr {
    Addr::new(block.addr().get() + offset as u64)
}

pub(crate) fn read(addr: Addr, len: usize) -> Vec<u8> {
    // SAFETY: the tests only pass bytes of live blocks.
    unsafe { std::slice::from_raw_parts(addr.as_ptr(), len) }.to_vec()
}

pub(crate) fn store(to: *mut u8, bytes: &[u8]) {
    // SAFETY: the tests only pass bytes of an open write, or expect the fault.
    (0..).zip(bytes).for_each(|(index, &byte)| unsafe { to.add(index).write_volatile(byte) });
}

pub(crate) fn begin(heap: &CodeHeap, addr: Addr, len: usize) -> *mut u8 {
    // SAFETY: the tests keep the block, and do not run open pages.
    unsafe { heap.begin_write(addr, len) }.unwrap()
}

pub(crate) fn end(heap: &CodeHeap, addr: Addr) {
    // SAFETY: the tests keep the block.
    unsafe { heap.end_write(addr) }.unwrap();
}

pub(crate) fn patch(heap: &CodeHeap, addr: Addr, bytes: &[u8]) {
    // SAFETY: the tests keep the block, and patch running code only within a word.
    unsafe { heap.patch(addr, bytes) }.unwrap();
}

/// Whether this thread can store to `byte`. A child tries, and changes nothing.
pub(crate) fn can_store(byte: *mut u8) -> Result<bool, Missing> {
    sanitizer::rule_out("a fault that kills")?;
    // SAFETY: at worst the child dies.
    let status = in_child(|| unsafe { byte.write_volatile(byte.read_volatile()) });
    assert!(status.success() || status.signal() == Some(libc::SIGSEGV), "{status}");
    Ok(status.success())
}
