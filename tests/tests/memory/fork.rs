//! Parent and child each go their own way.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use jitport::buffer::CodeBuffer;
use jitport::heap::{CodeHeap, Section};
use jitport::{Addr, Os};
use jitport_core::platform::{Lock, Platform};
use jitport_tests::harness::Outcome;
use jitport_tests::{emulator, sanitizer};

use crate::host::*;
use crate::machine_code::*;

cases![
    neither_side_changes_the_code_of_the_other,
    each_side_finishes_its_own_copy_of_a_draft,
    writable_data_is_private,
    a_fork_may_come_while_other_threads_use_the_heap,
    a_fork_waits_for_the_allocator_of_the_core,
    fork_and_exec_copies_nothing,
    neither_side_changes_the_code_of_the_other_on_memory_files,
    chunks_that_one_side_gives_back_stay_whole_for_the_other,
    both_sides_grow_into_memory_of_their_own,
    a_child_of_a_bare_clone_leaves_the_code_of_its_parent_alone,
    fork_handlers_from_before_the_first_heap_may_use_it,
    dropping_what_was_inherited_leaves_it_to_the_other_side,
    a_child_without_standard_streams_cannot_print_over_its_code,
    three_generations_keep_their_own_code,
];

/// Forks. One side runs `first`, and after that the other side runs `second`.
fn in_turn<T>(child_goes_first: bool, state: T, first: impl FnOnce(T), second: impl FnOnce(T)) {
    let (mut reader, mut writer) = io::pipe().unwrap();
    let fork = Fork::now();
    if fork.is_child() == child_goes_first {
        first(state);
        writer.write_all(b"!").unwrap();
    } else {
        drop(writer);
        reader.read_exact(&mut [0]).unwrap();
        second(state);
    }
    assert!(fork.join(0).success());
}

fn neither_side_changes_the_code_of_the_other() -> Outcome {
    for child_goes_first in [true, false] {
        with_each_strategy(|heap| {
            let function = |value| heap.publish(&returning(value, 1000)).unwrap();
            let inherited: Vec<_> = (0..600).map(function).collect();
            let replace_all = |inherited| {
                drop(inherited);
                heap.trim().unwrap();
                let own: Vec<_> = (1000..1700).map(function).collect();
                assert!(own.iter().map(call).eq(1000..1700));
            };
            in_turn(child_goes_first, inherited, replace_all, |inherited| {
                assert!(inherited.iter().map(call).eq(0..600));
                assert_eq!(call(&function(7)), 7);
            });
        });
    }
    Ok(())
}

fn each_side_finishes_its_own_copy_of_a_draft() -> Outcome {
    for child_goes_first in [true, false] {
        with_each_strategy(|heap| {
            let mut draft = heap.draft(Section::Code, 64).unwrap();
            draft.write_at(0, &returning(1, 12)).unwrap();
            let rewrite = |mut draft: jitport::heap::Draft| {
                draft.write_at(0, &returning(2, 12)).unwrap();
                assert_eq!(call(&draft.publish().unwrap()), 2);
            };
            in_turn(child_goes_first, draft, rewrite, |draft| {
                assert_eq!(call(&draft.publish().unwrap()), 1);
            });
        });
    }
    Ok(())
}

fn writable_data_is_private() -> Outcome {
    let heap = CodeHeap::new().unwrap();
    let block = heap.draft(Section::Writable, 1).unwrap().publish().unwrap();
    let variable = block.addr().as_ptr::<u8>();
    // SAFETY: the block is writable, and lives on both sides.
    unsafe {
        assert!(in_child(|| variable.write_volatile(1)).success());
        assert_eq!(variable.read_volatile(), 0);
    }
    Ok(())
}

fn a_fork_may_come_while_other_threads_use_the_heap() -> Outcome {
    let (heap, done) = (CodeHeap::new().unwrap(), AtomicBool::new(false));
    let steady = publish(&heap, 99);
    let children_succeed = thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                for value in (0..).take_while(|_| !done.load(Relaxed)) {
                    assert_eq!((call(&publish(&heap, value)), call(&steady)), (value, 99));
                }
            });
        }
        let child = || {
            // These two take the lock of every arena.
            assert!(heap.trim().is_ok() && heap.stats().blocks >= 1);
            assert_eq!((call(&publish(&heap, 5)), call(&steady)), (5, 99));
        };
        let all = (0..60).all(|_| in_child(child).success());
        done.store(true, Relaxed);
        all
    });
    assert!(children_succeed);
    Ok(())
}

fn a_fork_waits_for_the_allocator_of_the_core() -> Outcome {
    let (holding, is_held) = mpsc::channel();
    thread::spawn(move || {
        // SAFETY: the records stay in place.
        unsafe { Os.records() }.with(|_| {
            holding.send(()).unwrap();
            // Only makes it likely that the fork comes meanwhile. The test passes either way.
            thread::sleep(Duration::from_millis(100));
        });
    });
    is_held.recv().unwrap();
    assert!(in_child(|| assert_eq!(call(&publish(&CodeHeap::new().unwrap(), 1)), 1)).success());
    Ok(())
}

fn fork_and_exec_copies_nothing() -> Outcome {
    let heap = CodeHeap::new().unwrap();
    let large = heap.publish(&returning(1, 8 * MIB)).unwrap();
    let before = mapping_at(large.addr());
    let mut command = Command::new("true");
    // SAFETY: the hook does nothing. Having one makes `Command` use `fork`.
    assert!(unsafe { command.pre_exec(|| Ok(())) }.status().unwrap().success());
    assert_eq!(mapping_at(large.addr()), before);

    let _small = publish(&heap, 2);
    assert!(sanitizer::is_in_use() || emulator::is_in_use() || resident_bytes() < 12 * MIB);
    assert_eq!(mapping_at(large.addr()).unwrap().inode, before.unwrap().inode);
    Ok(())
}

fn neither_side_changes_the_code_of_the_other_on_memory_files() -> Outcome {
    refuse_to_duplicate_mappings()?;
    neither_side_changes_the_code_of_the_other()
}

/// Constants are freed without being written, so their chunks go back while they are still shared.
fn chunks_that_one_side_gives_back_stay_whole_for_the_other() -> Outcome {
    for child_goes_first in [true, false] {
        let heap = CodeHeap::new().unwrap();
        let constant = || {
            let mut draft = heap.draft(Section::ReadOnly, 64 * KIB).unwrap();
            draft.write_at(0, &[7]).unwrap();
            draft.publish().unwrap()
        };
        let inherited: Vec<_> = (0..16).map(|_| constant()).collect();
        let give_back = |mut inherited: Vec<_>| {
            let own = constant();
            inherited.truncate(12);
            drop(own);
            heap.trim().unwrap();
        };
        in_turn(child_goes_first, inherited, give_back, |inherited| {
            // SAFETY: the blocks are readable.
            assert!(inherited.iter().all(|it| unsafe { it.addr().as_ptr::<u8>().read() } == 7));
        });
    }
    Ok(())
}

fn both_sides_grow_into_memory_of_their_own() -> Outcome {
    let heap = CodeHeap::new().unwrap();
    let function = |value| heap.publish(&returning(value, 64 * KIB)).unwrap();
    let _inherited = function(1);
    let fork = Fork::now();
    let own = function(if fork.is_child() { 2 } else { 3 });
    assert!(fork.join(0).success());
    assert_eq!(call(&own), 3);
    assert!(in_child(|| _ = function(4).into_addr()).success());
    let next = heap.draft(Section::Code, 64 * KIB).unwrap();
    // SAFETY: a draft in views is readable.
    assert_eq!(unsafe { next.addr().as_ptr::<u64>().read() }, 0);
    Ok(())
}

fn a_child_of_a_bare_clone_leaves_the_code_of_its_parent_alone() -> Outcome {
    emulator::rule_out("`MADV_WIPEONFORK`")?;
    sanitizer::rule_out("to fork without telling the C library")?;
    let heap = CodeHeap::new().unwrap();
    let (kept, freed) = (publish(&heap, 1), publish(&heap, 2));
    let fork = Fork::bare();
    if fork.is_child() {
        drop(freed);
        heap.trim().unwrap();
        fork.join(i32::from([call(&publish(&heap, 3)), call(&kept)] != [3, 1]));
        unreachable!("the child has ended");
    }
    assert!(fork.join(0).success());
    assert_eq!([call(&kept), call(&freed)], [1, 2]);
    Ok(())
}

fn fork_handlers_from_before_the_first_heap_may_use_it() -> Outcome {
    static HEAP: OnceLock<CodeHeap> = OnceLock::new();
    extern "C" fn handler() {
        publish(HEAP.get().unwrap(), 1).into_addr();
    }
    // SAFETY: the handler may run at any fork from the next line on.
    unsafe { libc::pthread_atfork(Some(handler), Some(handler), Some(handler)) };
    let heap = HEAP.get_or_init(|| CodeHeap::new().unwrap());
    assert!(in_child(|| assert_eq!(heap.stats().blocks, 2)).success());
    assert_eq!(heap.stats().blocks, 2);
    Ok(())
}

fn dropping_what_was_inherited_leaves_it_to_the_other_side() -> Outcome {
    for child_goes_first in [true, false] {
        with_each_strategy(|heap| {
            let function = publish(&heap, 1).into_addr();
            let mut buffer = CodeBuffer::new().unwrap();
            buffer.append(&returning(2, 12)).unwrap();
            in_turn(child_goes_first, (heap, buffer), drop, |(heap, buffer)| {
                assert_eq!(call_at(function), 1);
                assert_eq!(call_at(Addr::from_ptr(buffer.seal().unwrap().as_ptr())), 2);
                assert_eq!(call(&publish(&heap, 3)), 3);
            });
        });
    }
    Ok(())
}

fn a_child_without_standard_streams_cannot_print_over_its_code() -> Outcome {
    let heap = CodeHeap::new().unwrap();
    let daemon = || {
        // SAFETY: nothing in the child owns these descriptors.
        (0..3).for_each(|stream| _ = unsafe { libc::close(stream) });
        let block = publish(&heap, 1);
        let text = returning(2, 12);
        for stream in 0..3 {
            // SAFETY: the text is readable, and this long.
            unsafe { libc::write(stream, text.as_ptr().cast(), text.len()) };
        }
        assert_eq!(call(&block), 1);
    };
    assert!(in_child(daemon).success());
    Ok(())
}

fn three_generations_keep_their_own_code() -> Outcome {
    with_each_strategy(|heap| {
        let replace = |old, value| {
            drop(old);
            heap.trim().unwrap();
            publish(&heap, value)
        };
        let keep = |value| move |block| assert_eq!(call(&block), value);
        let neighbour = publish(&heap, 0);
        let child = |inherited| {
            in_turn(true, replace(inherited, 2), |old| keep(3)(replace(old, 3)), keep(2));
        };
        in_turn(true, publish(&heap, 1), child, keep(1));
        assert_eq!(call(&neighbour), 0);
    });
    Ok(())
}
