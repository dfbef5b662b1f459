//! W^X, protection keys and hardened hosts.

use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU8};
use std::sync::mpsc;
use std::thread;

use jitport::heap::{Block, CodeHeap, HeapError, HeapOptions, Reason, Section, Strategy};
use jitport_tests::harness::Outcome;
use jitport_tests::tools::Missing;
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::host::*;
use crate::machine_code::*;

cases![
    each_section_has_its_access_and_nothing_is_writable_and_executable,
    every_strategy_works_where_memory_cannot_become_executable,
    a_stray_store_to_the_guarded_view_faults,
    old_threads_and_more_heaps_than_keys_are_guarded,
    a_signal_handler_can_read_code,
    without_a_key_the_heap_says_that_it_is_unguarded,
    without_a_second_view_the_heap_flips_pages,
];

fn assert_never_writable_and_executable() {
    assert_eq!(mappings().into_iter().find(|mapping| mapping.access.contains("wx")), None);
}

fn guarded_heap() -> Result<CodeHeap, Missing> {
    let flags = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    if !flags.contains(" ospke") {
        return Err(Missing::from_host("this CPU has no protection keys"));
    }
    let heap = CodeHeap::new().unwrap();
    assert_eq!((heap.strategy(), heap.reason()), (Strategy::GuardedViews, Reason::Best));
    Ok(heap)
}

fn each_section_has_its_access_and_nothing_is_writable_and_executable() -> Outcome {
    with_each_strategy(|heap| {
        let expected =
            [(Section::Code, "r-x"), (Section::ReadOnly, "r--"), (Section::Writable, "rw-p")];
        for (section, access) in expected {
            let mut draft = heap.draft(section, 8).unwrap();
            draft.write_at(2, b"data").unwrap();
            assert_never_writable_and_executable();
            let block = draft.publish().unwrap();
            assert_never_writable_and_executable();
            assert!(mapping_at(block.addr()).unwrap().access.starts_with(access));
            // SAFETY: the block is readable, and this long.
            assert_eq!(&unsafe { block.addr().as_ptr::<[u8; 8]>().read() }, b"\0\0data\0\0");
        }
    });
    Ok(())
}

fn every_strategy_works_where_memory_cannot_become_executable() -> Outcome {
    deny_write_execute()?;
    assert_ne!(CodeHeap::new().unwrap().strategy(), Strategy::FlippedPages);
    with_each_strategy(|heap| {
        let first = publish(&heap, 42);
        assert!((0..300).all(|value| call(&publish(&heap, value)) == value));
        assert!(in_child(|| assert_eq!(call(&publish(&heap, 1)), 1)).success());
        assert_eq!((call(&publish(&heap, 2)), call(&first)), (2, 42));
        assert_never_writable_and_executable();
    });
    Ok(())
}

/// Stores to the first byte of the writable view of `block`, in a child. Returns its fatal signal.
fn stray_store(block: &Block) -> Option<i32> {
    let inode = mapping_at(block.addr()).unwrap().inode;
    let alias = mappings().into_iter().find(|one| one.inode == inode && one.access == "rw-s");
    let target = alias.unwrap().span.start().as_ptr::<u8>();
    // SAFETY: the address is mapped, and the block is not run again.
    in_child(|| unsafe { target.write_volatile(0) }).signal()
}

fn a_stray_store_to_the_guarded_view_faults() -> Outcome {
    let guarded = guarded_heap()?;
    let unguarded =
        CodeHeap::with_options(HeapOptions::new().strategy(Strategy::TwoViews)).unwrap();
    assert_eq!(stray_store(&publish(&guarded, 1)), Some(libc::SIGSEGV));
    assert_eq!(stray_store(&publish(&unguarded, 1)), None);
    Ok(())
}

fn old_threads_and_more_heaps_than_keys_are_guarded() -> Outcome {
    let (made, to_use) = mpsc::channel();
    let older_than_the_key = thread::spawn(move || {
        for heap in to_use.iter().collect::<Vec<CodeHeap>>() {
            let block = publish(&heap, 5);
            assert_eq!((call(&block), stray_store(&block)), (5, Some(libc::SIGSEGV)));
        }
    });
    for _ in 0..20 {
        made.send(guarded_heap()?).unwrap();
    }
    drop(made);
    older_than_the_key.join().unwrap();
    Ok(())
}

fn a_signal_handler_can_read_code() -> Outcome {
    static CODE: AtomicPtr<u8> = AtomicPtr::new(std::ptr::null_mut());
    static SEEN: AtomicU8 = AtomicU8::new(0);
    extern "C" fn handler(_: i32) {
        // SAFETY: the heap outlives the signal.
        SEEN.store(unsafe { CODE.load(SeqCst).read_volatile() }, SeqCst);
    }
    let heap = CodeHeap::new().unwrap();
    CODE.store(heap.publish(&[9]).unwrap().into_addr().as_ptr(), SeqCst);
    // SAFETY: the handler only uses atomics and the block.
    unsafe {
        libc::signal(libc::SIGUSR1, handler as *const () as usize);
        libc::raise(libc::SIGUSR1);
    }
    assert_eq!(SEEN.load(SeqCst), 9);
    Ok(())
}

fn without_a_key_the_heap_says_that_it_is_unguarded() -> Outcome {
    // SAFETY: a new key changes the access to no memory.
    while unsafe { libc::syscall(libc::SYS_pkey_alloc, 0usize, 0usize) } >= 0 {}
    let heap = CodeHeap::new().unwrap();
    assert_eq!((heap.strategy(), call(&publish(&heap, 3))), (Strategy::TwoViews, 3));
    assert!(heap.reason().to_string().contains("no protection key"), "{}", heap.reason());
    Ok(())
}

fn without_a_second_view_the_heap_flips_pages() -> Outcome {
    refuse_to_duplicate_mappings()?;
    let limit = getrlimit(Resource::Nofile);
    set_limit(Resource::Nofile, 0);
    let heap = CodeHeap::new().unwrap();
    assert_eq!((heap.strategy(), call(&publish(&heap, 3))), (Strategy::FlippedPages, 3));
    let Reason::Fallback(error) = heap.reason() else { panic!("{}", heap.reason()) };
    assert_eq!((error.call(), error.code()), ("memfd_create", libc::EMFILE));

    let chosen = CodeHeap::with_options(HeapOptions::new().strategy(Strategy::TwoViews));
    assert_eq!(chosen.unwrap_err(), HeapError::Refused(error));
    // A leak checker opens files as the process ends.
    setrlimit(Resource::Nofile, limit).unwrap();
    Ok(())
}
