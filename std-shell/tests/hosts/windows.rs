//! What Windows says about the pages, and what it does about a stray access.
//!
//! These tests look at the whole address space or die, so each has a process to itself.

use std::process::Command;
use std::{env, iter, thread};

use jitport::buffer::{CodeBuffer, DataBuffer};
use jitport::heap::{CodeHeap, HeapOptions, Section, Strategy};
use jitport::slab::Segment;
use jitport::{Access, Addr, Os, Span};
use jitport_core::platform::Pages;
use windows_sys::Win32::Foundation::{EXCEPTION_ACCESS_VIOLATION, EXCEPTION_BREAKPOINT};
use windows_sys::Win32::System::Diagnostics::Debug::{
    AddVectoredExceptionHandler, EXCEPTION_POINTERS,
};
use windows_sys::Win32::System::Memory::*;

use crate::code::{call, returning};
use crate::heap::{function, heaps};
use crate::slabs::{new_map, page_of};
use crate::{MIB, page};

const TEST: &str = "JITPORT_TEST_ALONE";

/// Runs `body` in a copy of the calling test, which must end with `status`: zero, or the code of an
/// exception.
fn alone(status: i32, body: impl FnOnce()) {
    unsafe extern "system" fn exit_with_code(exception: *mut EXCEPTION_POINTERS) -> i32 {
        // SAFETY: the system passes both records.
        std::process::exit(unsafe { (*(*exception).ExceptionRecord).ExceptionCode })
    }
    if env::var_os(TEST).is_some() {
        if status != 0 {
            // SAFETY: the handler has the right type.
            unsafe { AddVectoredExceptionHandler(1, Some(exit_with_code)) };
        }
        return body();
    }
    let name = thread::current().name().expect("the harness names its threads").to_owned();
    let mut copy = Command::new(env::current_exe().unwrap());
    let output = copy.args(["--exact", &name]).env(TEST, "1").output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.code() == Some(status), "{}: {stdout}", output.status);
    assert!(stdout.contains("running 1 test"), "{stdout}");
}

fn region(addr: Addr) -> Option<MEMORY_BASIC_INFORMATION> {
    let mut all = [MEMORY_BASIC_INFORMATION::default()];
    // SAFETY: the buffer is that long.
    (unsafe { VirtualQuery(addr.as_ptr(), all.as_mut_ptr(), size_of_val(&all)) } > 0)
        .then_some(all[0])
}

fn regions() -> impl Iterator<Item = MEMORY_BASIC_INFORMATION> {
    iter::successors(region(Addr::NULL), |last| {
        region(Addr::from_ptr(last.BaseAddress.wrapping_byte_add(last.RegionSize)))
    })
}

fn bytes_where(wanted: impl Fn(&MEMORY_BASIC_INFORMATION) -> bool) -> usize {
    regions().filter(wanted).map(|one| one.RegionSize).sum()
}

fn bytes_with(protection: PAGE_PROTECTION_FLAGS) -> usize {
    bytes_where(|one| one.State == MEM_COMMIT && one.Protect == protection)
}

fn protection(addr: Addr) -> PAGE_PROTECTION_FLAGS {
    region(addr).filter(|one| one.State == MEM_COMMIT).map_or(PAGE_NOACCESS, |one| one.Protect)
}

#[test]
fn each_section_has_its_protection_and_none_is_writable_and_executable() {
    alone(0, || {
        let before = bytes_with(PAGE_EXECUTE_READWRITE);
        let sections = [Section::Code, Section::ReadOnly, Section::Writable];
        for heap in heaps(HeapOptions::new()) {
            let drafts = sections.map(|section| heap.draft(section, 3 * MIB).unwrap());
            assert_eq!(bytes_with(PAGE_EXECUTE_READWRITE), before);
            let blocks = drafts.map(|draft| draft.publish().unwrap());
            assert_eq!(bytes_with(PAGE_EXECUTE_READWRITE), before);
            let addresses = blocks.each_ref().map(|block| block.addr());
            let expected = [PAGE_EXECUTE_READ, PAGE_READONLY, PAGE_READWRITE];
            assert_eq!(addresses.map(protection), expected);
            let is_view = region(addresses[0]).unwrap().Type == MEM_MAPPED;
            assert_eq!(is_view, heap.strategy() == Strategy::TwoViews);

            drop(blocks);
            heap.trim().unwrap();
            assert_eq!(addresses.map(protection), [PAGE_NOACCESS; 3]);
        }
    });
}

#[test]
fn nothing_that_is_dropped_keeps_its_addresses() {
    alone(0, || {
        let before = bytes_where(|one| one.State != MEM_FREE);
        for _ in 0..20 {
            heaps(HeapOptions::new()).for_each(|heap| _ = function(&heap, 1).into_addr());
            new_map().reserve(MIB).unwrap();
            let mut buffer = DataBuffer::with_reservation(MIB).unwrap();
            buffer.append_zeroed(3 * MIB).unwrap();
            buffer.seal().unwrap();
        }
        assert!(bytes_where(|one| one.State != MEM_FREE) < before + 16 * MIB);
    });
}

#[test]
fn sealing_decommits_what_a_buffer_does_not_use() {
    let mut buffer = CodeBuffer::new().unwrap();
    buffer.reserve(MIB).and_then(|()| buffer.append(&returning(1))).unwrap();
    let whole = Span::new(buffer.addr(), MIB).unwrap();
    let _code = buffer.seal().unwrap();
    assert_eq!(protection(whole.start()), PAGE_EXECUTE_READ);
    assert_eq!(region(page_of(whole, 1).start()).unwrap().State, MEM_RESERVE);
}

#[test]
fn segments_get_their_protection_and_permits_agrees() {
    let map = new_map();
    let slab = map.reserve(4 * page()).unwrap();
    let accesses = [Access::READ_WRITE, Access::READ_EXECUTE, Access::READ, Access::empty()];
    let pages = [0, 1, 2, 3].map(|index| page_of(slab, index));
    let segments = [0, 1, 2, 3].map(|index| Segment::new(pages[index], accesses[index], b""));
    map.initialize(&segments, &[]).unwrap();
    let expected = [PAGE_READWRITE, PAGE_EXECUTE_READ, PAGE_READONLY, PAGE_NOACCESS];
    assert_eq!(pages.map(|one| protection(one.start())), expected);

    for (span, access) in iter::zip(pages, accesses) {
        Access::all()
            .iter()
            .for_each(|one| assert_eq!(Os.permits(span, one), access.contains(one)));
    }
    assert!(Os.permits(slab.split_at(3 * page()).0, Access::READ));
    assert!(!Os.permits(slab.split_at(3 * page() + 1).0, Access::READ));
    assert!(!Os.permits(Span::new(Addr::new(1 << 62), 1).unwrap(), Access::READ));
}

#[test]
fn a_store_to_published_code_faults() {
    alone(EXCEPTION_ACCESS_VIOLATION, || {
        let heap = CodeHeap::new().unwrap();
        // SAFETY: the fault is the point.
        unsafe { function(&heap, 1).into_addr().as_ptr::<u8>().write_volatile(0) };
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn freed_code_traps() {
    alone(EXCEPTION_BREAKPOINT, || {
        let heap = CodeHeap::new().unwrap();
        let (_neighbour, freed) = (function(&heap, 1), function(&heap, 2).addr());
        call(freed);
    });
}
