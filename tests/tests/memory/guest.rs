//! Living with what the program and its tools do: descriptors, unwinders and checked calls.

use jitport::buffer::CodeBuffer;
use jitport::heap::{CodeHeap, HeapOptions, Section, Strategy};
use jitport::slab::{Action, ActionRunner, Segment, SlabMap};
use jitport::{Access, Addr, Os, Span};
use jitport_core::platform::Pages;
use jitport_tests::habits::OwnFiles;
use jitport_tests::harness::Outcome;
use jitport_tests::{emulator, sanitizer};
use rustix::param::page_size;

use crate::host::*;
use crate::machine_code::*;

cases![
    the_program_may_close_every_descriptor,
    the_program_may_close_every_descriptor_on_memory_files,
    no_reservation_holds_a_multiple_of_4_gib,
    a_reservation_avoids_a_multiple_of_4_gib_in_its_window,
    the_bytes_before_every_block_can_be_read,
    the_bytes_before_every_slab_can_be_read_and_cost_no_mapping,
];

const GIB: usize = 1 << 30;

fn the_program_may_close_every_descriptor() -> Outcome {
    with_each_strategy(|heap| {
        let older = publish(&heap, 1);
        // SAFETY: this process has opened nothing that it still holds.
        let files = unsafe { OwnFiles::after_closing_all() };
        let grow_and_shrink = || {
            assert_eq!(call(&heap.publish(&returning(2, 3 * MIB)).unwrap()), 2);
            heap.trim().unwrap();
            assert_eq!(call(&older), 1);
        };
        grow_and_shrink();
        assert!(in_child(grow_and_shrink).success());
        drop(older);
        drop(heap);
        files.assert_intact();
    });
    Ok(())
}

fn the_program_may_close_every_descriptor_on_memory_files() -> Outcome {
    refuse_to_duplicate_mappings()?;
    the_program_may_close_every_descriptor()
}

fn holds_a_multiple_of_4_gib(span: Span) -> bool {
    span.start().get().next_multiple_of(1 << 32) < span.end().get()
}

/// The kernel puts reservations side by side, so some of these would cover such an address.
fn no_reservation_holds_a_multiple_of_4_gib() -> Outcome {
    let flipping = HeapOptions::new().strategy(Strategy::FlippedPages);
    let heaps: Vec<_> = (0..12).map(|_| CodeHeap::with_options(flipping).unwrap()).collect();
    assert!(!heaps.iter().map(CodeHeap::range).any(holds_a_multiple_of_4_gib));

    let buffers: Vec<_> = (0..12).map(|_| CodeBuffer::new().unwrap()).collect();
    let mut spans = buffers.iter().map(|it| Span::new(it.addr(), it.reservation()).unwrap());
    assert!(!spans.any(holds_a_multiple_of_4_gib));

    // Slabs and their range are plain reservations.
    assert!(!(0..8).map(|_| Os.reserve(3 * GIB / 2).unwrap()).any(holds_a_multiple_of_4_gib));
    Ok(())
}

fn a_reservation_avoids_a_multiple_of_4_gib_in_its_window() -> Outcome {
    emulator::rule_out("a true count of its mappings")?;
    sanitizer::rule_out("a true count of its mappings")?;
    let free = Os.reserve(8 * GIB).unwrap();
    // SAFETY: nothing uses it.
    unsafe { Os.release(free) }.unwrap();
    let multiple = Addr::new((free.start().get() + 1).next_multiple_of(1 << 32));
    let before = mappings().len();

    let only_there = Span::new(multiple, 2 * MIB).unwrap();
    assert_eq!(Os.reserve_within(2 * MIB, only_there), Ok(None));
    assert_eq!(mappings().len(), before);
    let also_above = Os.reserve_within(2 * MIB, Span::new(multiple, 4 * MIB).unwrap());
    assert_eq!(also_above.unwrap().unwrap().start(), only_there.end());
    Ok(())
}

/// A program that is built with clang's `-fsanitize=function` does this at each indirect call.
fn read_before(function: Addr) -> u64 {
    // SAFETY: if the bytes cannot be read, the signal fails the test.
    unsafe { function.as_ptr::<u64>().sub(1).read_volatile() }
}

fn the_bytes_before_every_block_can_be_read() -> Outcome {
    with_each_strategy(|heap| {
        let (mut live, mut random) = (Vec::new(), 1u32);
        for _ in 0..emulator::rounds(1000) {
            random = random.wrapping_mul(0x2c92_77b5).wrapping_add(0xac56_4b05);
            let pick = |count: usize, shift: u32| (random >> shift) as usize % count;
            if live.len() > 8 {
                drop(live.swap_remove(pick(live.len(), 8)));
                heap.trim().unwrap();
            }
            let section = [Section::Code, Section::Code, Section::Writable][pick(3, 14)];
            let (len, align) = ([page_size(), 64 * KIB][pick(2, 20)], [1, MIB][pick(2, 24)]);
            live.push((
                section,
                heap.draft_aligned(section, len, align).unwrap().publish().unwrap(),
            ));
            let code = live.iter().filter(|(section, _)| *section == Section::Code);
            code.for_each(|(_, block)| _ = read_before(block.addr()));
        }
    });
    let mut buffer = CodeBuffer::new().unwrap();
    buffer.append(&returning(1, 12)).unwrap();
    assert_eq!(read_before(Addr::from_ptr(buffer.seal().unwrap().as_ptr())), 0);
    Ok(())
}

fn the_bytes_before_every_slab_can_be_read_and_cost_no_mapping() -> Outcome {
    struct NoActions;
    impl ActionRunner for NoActions {
        type Error = ();

        fn run(&self, _: Action<'_>) -> Result<(), ()> {
            Err(())
        }
    }
    let (map, code) = (SlabMap::new(&Os, NoActions), returning(1, 12));
    let load = |slab: Span| {
        let text = Segment::new(slab.split_at(page_size()).0, Access::READ_EXECUTE, &code);
        map.initialize(&[text], &[]).unwrap()
    };
    let large = map.reserve(GIB).unwrap();
    assert_eq!(read_before(load(large)), 0);
    let prefix = Addr::new(large.start().get() - 1);
    map.release(&[large.start()]).unwrap();
    assert!(mapping_at(prefix).is_none());

    let before = mappings().len();
    let slabs: Vec<_> = (0..200).map(|_| map.reserve(page_size()).unwrap()).collect();
    slabs.iter().for_each(|&slab| assert_eq!(read_before(load(slab)), 0));
    let after_loading = mappings().len();
    map.deinitialize(&slabs.iter().map(|slab| slab.start()).collect::<Vec<_>>()).unwrap();
    let after_unloading = mappings().len();
    for pair in slabs.chunks(2) {
        let entry = load(pair[0]);
        map.release(&[pair[1].start()]).unwrap();
        assert_eq!(read_before(entry), 0);
    }
    emulator::rule_out("a true count of its mappings")?;
    sanitizer::rule_out("a true count of its mappings")?;
    assert!(after_loading.max(after_unloading) < before + 20, "{after_loading} {after_unloading}");
    Ok(())
}
