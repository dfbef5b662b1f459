//! Writing through a pointer.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Barrier;
use std::thread;

use jitport::Addr;
use jitport::heap::{HeapError, Section, Strategy};
use jitport_tests::harness::Outcome;

use crate::host::*;
use crate::machine_code::*;
use crate::rig::*;

cases![for HOSTS =>
    a_draft_is_written_at_a_constant_offset,
    a_block_of_each_section_is_rewritten,
    pages_in_place_are_never_writable_and_executable,
    nothing_can_be_stored_once_the_last_write_has_ended,
    the_calls_are_not_counted,
    threads_write_to_one_block_at_once,
    an_address_outside_a_block_is_an_error,
    the_cursor_of_a_full_block_does_not_end_the_next,
];

fn a_draft_is_written_at_a_constant_offset(host: &str) -> Outcome {
    let heap = heap_on(host)?;
    assert_eq!(heap.write_offset() == 0, heap.strategy() == Strategy::FlippedPages);
    for (section, offset) in [(Section::Code, heap.write_offset()), (Section::CodeInPlace, 0)] {
        for (value, len) in [(1, 12), (2, 5000), (3, 3 * MIB)] {
            let mut draft = heap.draft(section, len).unwrap();
            let expected = draft.addr().as_ptr::<u8>().wrapping_offset(offset);
            let emit = |bytes: &mut [u8]| {
                // The heap's own stores must leave this write open.
                drop(publish(&heap, 9));
                bytes.copy_from_slice(&returning(value, len));
                bytes.as_mut_ptr()
            };
            assert_eq!(draft.write_with(emit), Ok(expected));
            draft.shrink(12).unwrap();
            assert_eq!(call(&draft.publish().unwrap()), value);
        }
    }
    Ok(())
}

fn a_block_of_each_section_is_rewritten(host: &str) -> Outcome {
    let heap = heap_on(host)?;
    for section in SECTIONS {
        let mut expected = returning(1, 200 * KIB);
        let block = holding(&heap, section, &expected);
        for (offset, bytes) in [(0, returning(2, 12)), (4090, vec![7; 130 * KIB])] {
            store(begin(&heap, at(&block, offset), bytes.len()), &bytes);
            end(&heap, block.addr());
            expected[offset..][..bytes.len()].copy_from_slice(&bytes);
        }
        assert!(read(block.addr(), expected.len()) == expected);
        assert!(!section.is_code() || call(&block) == 2);
    }
    Ok(())
}

fn pages_in_place_are_never_writable_and_executable(host: &str) -> Outcome {
    let (heap, page) = (heap_on(host)?, rustix::param::page_size());
    for (section, closed) in [(Section::CodeInPlace, "r-x"), (Section::ReadOnlyInPlace, "r--")] {
        let block = heap.reserve(section, 3 * page, 1).unwrap();
        let access = || [0, 1, 2].map(|n| mapping_at(at(&block, n * page)).unwrap().access);
        let access = || access().map(|it| it[..3].to_owned());
        assert_eq!(begin(&heap, at(&block, page + 9), 1), at(&block, page + 9).as_ptr());
        assert_eq!(access(), [closed, "rw-", closed]);
        patch(&heap, block.addr(), &vec![1; 3 * page]);
        assert_eq!(access(), [closed, "rw-", closed]);
        end(&heap, block.addr());
        assert_eq!(access(), [closed; 3]);
    }
    Ok(())
}

fn nothing_can_be_stored_once_the_last_write_has_ended(host: &str) -> Outcome {
    let heap = heap_on(host)?;
    // Without a key, the second view is always writable.
    let section = CODE[usize::from(heap.strategy() == Strategy::TwoViews)];
    let [ended, freed] = [(); 2].map(|()| holding(&heap, section, &[0; 64]));
    let byte = begin(&heap, ended.addr(), 1);
    begin(&heap, freed.addr(), 1);
    drop(freed);
    assert!(can_store(byte)?);
    end(&heap, ended.addr());
    assert!(!can_store(byte)?);

    let mut draft = heap.draft(section, 64).unwrap();
    let fail = || draft.write_with(|_| panic::resume_unwind(Box::new(())));
    assert!(panic::catch_unwind(AssertUnwindSafe(fail)).is_err());
    assert!(!can_store(byte)?);

    // SAFETY: the draft is published.
    let byte = unsafe { draft.begin_write() }.unwrap();
    assert!(can_store(byte)?);
    let _block = draft.publish().unwrap();
    assert!(!can_store(byte)?);
    Ok(())
}

fn the_calls_are_not_counted(host: &str) -> Outcome {
    let heap = heap_on(host)?;
    for section in CODE {
        let block = holding(&heap, section, &returning(1, 64 * KIB));
        end(&heap, block.addr());
        let first = begin(&heap, block.addr(), 12);
        assert_eq!(begin(&heap, Addr::from_ptr(first), usize::MAX), first);
        store(first, &returning(2, 64 * KIB));
        end(&heap, Addr::from_ptr(first.wrapping_add(50_000)));
        assert_eq!(call(&block), 2);
        assert_eq!(can_store(first)?, section == CODE[0] && heap.strategy() == Strategy::TwoViews);

        // A compiler's thread may leave it to the one that runs the code.
        thread::scope(|scope| {
            scope.spawn(|| store(begin(&heap, block.addr(), 12), &returning(3, 12)));
        });
        end(&heap, block.addr());
        assert_eq!(call(&block), 3);
    }
    Ok(())
}

fn threads_write_to_one_block_at_once(host: &str) -> Outcome {
    let (heap, all_open) = (heap_on(host)?, Barrier::new(3));
    for section in CODE {
        let block = heap.reserve(section, 3 * 64, 1).unwrap();
        let write = |thread: u32| {
            for round in 0..30 {
                let to = begin(&heap, at(&block, thread as usize * 64), 12);
                all_open.wait();
                store(to, &returning(round + thread, 12));
                end(&heap, block.addr());
            }
        };
        thread::scope(|scope| (0..3).for_each(|thread| _ = scope.spawn(move || write(thread))));
        assert_eq!([0, 64, 128].map(|offset| call_at(at(&block, offset))), [29, 30, 31]);
    }
    Ok(())
}

fn the_cursor_of_a_full_block_does_not_end_the_next(host: &str) -> Outcome {
    let (heap, len) = (heap_on(host)?, rustix::param::page_size());
    for section in CODE {
        let [full, next] = [(); 2].map(|()| heap.reserve(section, len, 1).unwrap());
        assert_eq!(full.span().end(), next.addr());
        let start = begin(&heap, full.addr(), len);
        let cursor = Addr::from_ptr(start.wrapping_add(len));
        // SAFETY: both blocks stay.
        assert_eq!(unsafe { heap.end_write(cursor) }, Err(HeapError::BetweenBlocks(cursor)));

        // These can only mean the next block, so the full one stays open.
        end(&heap, at(&next, 1));
        begin(&heap, next.addr(), len);
        end(&heap, next.addr());
        store(start, &returning(7, len));
        end(&heap, full.addr());
        end(&heap, next.addr());
        assert_eq!(call(&full), 7);
    }
    Ok(())
}

fn an_address_outside_a_block_is_an_error(host: &str) -> Outcome {
    let heap = heap_on(host)?;
    let (block, draft) = (heap.publish(&[1; 10]).unwrap(), heap.draft(CODE[0], 1).unwrap());
    let (freed, range) = (publish(&heap, 1).addr(), heap.range());
    let last = Addr::new(range.end().get() - 1);
    for addr in [Addr::NULL, at(&block, 10), draft.addr(), freed, last, Addr::new(u64::MAX)] {
        // SAFETY: no block is there.
        let errors = unsafe {
            [heap.begin_write(addr, 1).map(drop), heap.end_write(addr), heap.patch(addr, &[0])]
        };
        assert_eq!(errors, [Err(HeapError::NotInBlock(addr)); 3]);
    }
    Ok(())
}
