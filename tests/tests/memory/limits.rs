//! Resource limits end in errors. A signal would end the case's process.

use jitport::buffer::{CodeBuffer, DataBuffer};
use jitport::heap::{CodeHeap, HeapError, HeapOptions, Section, Strategy};
use jitport_tests::harness::Outcome;
use jitport_tests::tools::Missing;
use jitport_tests::{emulator, sanitizer};
use rustix::mm::{MlockAllFlags, mlockall};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::host::*;
use crate::machine_code::*;

cases![
    a_file_size_limit_does_not_concern_the_heap,
    a_file_size_limit_is_an_error_on_memory_files,
    an_address_space_limit_shrinks_the_range,
    a_locked_memory_limit_shrinks_the_range,
    running_out_of_mappings_is_out_of_memory,
];

/// Publishes and calls functions until one does not fit. Returns the bytes that did, and the error.
fn fill(heap: &CodeHeap) -> (usize, HeapError) {
    let code = returning(1, 16 * KIB);
    loop {
        match heap.publish(&code) {
            Ok(block) => {
                assert_eq!(call(&block), 1);
                block.into_addr();
            }
            Err(error) => return (heap.stats().live, error),
        }
    }
}

fn a_file_size_limit_does_not_concern_the_heap() -> Outcome {
    emulator::rule_out("to do without memory files")?;
    set_limit(Resource::Fsize, 0);
    let heap = CodeHeap::with_options(HeapOptions::new().size(16 * MIB)).unwrap();
    assert_ne!(heap.strategy(), Strategy::FlippedPages);
    assert!(matches!(fill(&heap), (bytes, HeapError::OutOfReach { .. }) if bytes == 16 * MIB));
    Ok(())
}

fn a_file_size_limit_is_an_error_on_memory_files() -> Outcome {
    refuse_to_duplicate_mappings()?;
    let heap = CodeHeap::new().unwrap();
    set_limit(Resource::Fsize, MIB);
    let Err(HeapError::Refused(error)) = heap.draft(Section::Code, 8 * MIB) else { panic!() };
    assert_eq!((error.code(), call(&publish(&heap, 1))), (libc::EFBIG, 1));

    set_limit(Resource::Fsize, 0);
    let heap = CodeHeap::new().unwrap();
    assert_eq!((heap.strategy(), call(&publish(&heap, 1))), (Strategy::FlippedPages, 1));
    assert!(heap.reason().to_string().contains("file-size limit"), "{}", heap.reason());
    Ok(())
}

fn an_address_space_limit_shrinks_the_range() -> Outcome {
    emulator::rule_out("a limit on address space")?;
    sanitizer::rule_out("a limit on address space")?;
    set_limit(Resource::As, 256 * MIB);
    let heap = CodeHeap::new().unwrap();
    let range = heap.range().len();
    assert!((16 * MIB..=64 * MIB).contains(&range) && heap.strategy() != Strategy::FlippedPages);
    assert!(matches!(fill(&heap), (bytes, HeapError::OutOfReach { .. }) if bytes == range));

    assert!(CodeBuffer::new().unwrap().reservation() >= 16 * MIB);
    assert!(DataBuffer::with_reservation(1 << 30).is_err());
    Ok(())
}

fn a_locked_memory_limit_shrinks_the_range() -> Outcome {
    emulator::rule_out("a limit on locked memory")?;
    sanitizer::rule_out("`mlockall`, which a sanitizer skips")?;
    if getrlimit(Resource::Memlock).maximum.is_some_and(|most| most < 8 * MIB as u64) {
        return Err(Missing::from_host("less than 8 MiB of memory may be locked"));
    }
    set_limit(Resource::Memlock, 8 * MIB);
    let mut rights = capabilities(None).unwrap();
    rights.effective -= CapabilitySet::IPC_LOCK;
    set_capabilities(None, rights).unwrap();
    mlockall(MlockAllFlags::FUTURE).unwrap();

    let heap = CodeHeap::new().unwrap();
    let range = heap.range().len();
    assert!((MIB / 2..4 * MIB).contains(&range) && heap.strategy() != Strategy::FlippedPages);
    assert!(matches!(fill(&heap), (bytes, HeapError::OutOfReach { .. }) if bytes == range));

    assert!(shared_bytes(heap.range()).unwrap_or(0) <= range);
    assert!(CodeBuffer::new().unwrap().reservation() >= MIB / 2);
    let error = DataBuffer::with_reservation(1 << 30).unwrap_err();
    assert!(error.to_string().contains("ulimit -l"), "{error}");
    Ok(())
}

fn running_out_of_mappings_is_out_of_memory() -> Outcome {
    emulator::rule_out("all the mappings of its process")?;
    sanitizer::rule_out("all the mappings of its process")?;
    let heap = CodeHeap::new().unwrap();
    let older = publish(&heap, 1);
    let freed_late = heap.publish(&returning(2, 4 * MIB)).unwrap();
    let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
    let pages = limit.trim().parse::<usize>().unwrap() + 2;
    if pages > 2 << 20 {
        return Err(Missing::from_host("vm.max_map_count is too high to reach"));
    }
    let obstacle = DataBuffer::with_reservation(pages * page_size()).unwrap();
    for page in (0..pages).step_by(2) {
        let start = obstacle.addr().as_ptr::<u8>().wrapping_add(page * page_size());
        // SAFETY: the buffer is empty, and stays so. Each call splits its mapping, or fails.
        unsafe { libc::mprotect(start.cast(), page_size(), libc::PROT_READ) };
    }

    let outcome = heap.draft(Section::ReadOnly, 1);
    drop(freed_late);
    heap.trim().unwrap();
    drop(obstacle);
    // Although the kernel would not unmap the chunks, their memory has gone back.
    assert!(shared_bytes(heap.range()).unwrap_or(0) <= 128 * KIB);
    let Err(HeapError::OutOfMemory(error)) = outcome else { panic!("{outcome:?}") };
    assert!(error.to_string().contains("vm.max_map_count"), "{error}");
    assert!(call(&older) == 1 && heap.draft(Section::ReadOnly, 1).is_ok());
    Ok(())
}
