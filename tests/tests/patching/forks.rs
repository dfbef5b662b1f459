//! Neither side of a fork sees what the other writes, even through a pointer from before it.

use std::io::{self, Read, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use jitport::heap::Section;
use jitport_tests::harness::Outcome;

use crate::host::*;
use crate::machine_code::*;
use crate::rig::*;

cases![for HOSTS =>
    each_side_has_its_own_patches,
    each_side_finishes_its_own_open_write,
    each_side_finishes_its_own_open_draft,
    each_side_fills_its_own_reserved_block,
    an_open_write_outlasts_many_forks_and_the_rest_of_the_heap,
    a_fork_may_come_while_another_thread_writes,
];

/// Forks. One side calls `act` with 1, and after that the other side calls it with 2. Then each
/// calls `check` with its own number.
fn in_turn(child_goes_first: bool, act: impl FnOnce(u32), check: impl FnOnce(u32)) {
    let [to_child, to_parent] = [(); 2].map(|()| io::pipe().unwrap());
    let fork = Fork::now();
    let (incoming, outgoing) =
        if fork.is_child() { (to_child, to_parent) } else { (to_parent, to_child) };
    let ((mut reader, unused), (_, mut writer)) = (incoming, outgoing);
    drop(unused);
    let own = if fork.is_child() == child_goes_first { 1 } else { 2 };
    if own == 2 {
        reader.read_exact(&mut [0]).unwrap();
    }
    act(own);
    writer.write_all(b"!").unwrap();
    if own == 1 {
        reader.read_exact(&mut [0]).unwrap();
    }
    check(own);
    assert!(fork.join(0).success());
}

fn each_way(test: impl Fn(Section, bool)) {
    CODE.into_iter().for_each(|section| [true, false].into_iter().for_each(|it| test(section, it)));
}

fn each_side_has_its_own_patches(host: &str) -> Outcome {
    let heap = heap_on(host)?;
    each_way(|section, order| {
        let [short, long] = [12, 200 * KIB].map(|len| holding(&heap, section, &vec![0; len]));
        let act = |own| {
            assert_eq!(read(short.addr(), 12), [0; 12]);
            patch(&heap, short.addr(), &returning(own, 12));
            patch(&heap, at(&long, 3), &vec![own as u8; 190 * KIB]);
        };
        in_turn(order, act, |own| {
            assert_eq!(call(&short), own);
            assert!(read(at(&long, 3), 190 * KIB) == vec![own as u8; 190 * KIB]);
        });
    });
    Ok(())
}

fn each_side_finishes_its_own_open_write(host: &str) -> Outcome {
    let heap = heap_on(host)?;
    each_way(|section, order| {
        // These share chunks, and the writes overlap in them.
        let lens = [64, 64, 150 * KIB];
        let [neighbour, short, long] = lens.map(|len| holding(&heap, section, &returning(9, len)));
        let open = [&short, &long].map(|block| begin(&heap, block.addr(), usize::MAX));
        store(open[1].wrapping_add(140 * KIB), b"before");
        let act = |own| {
            store(open[0], &returning(own, 12));
            patch(&heap, neighbour.addr(), &returning(own, 12));
            store(open[1], &returning(own, 130 * KIB));
            [&short, &long].into_iter().for_each(|block| end(&heap, block.addr()));
        };
        in_turn(order, act, |own| {
            assert_eq!([&neighbour, &short, &long].map(call), [own; 3]);
            assert_eq!(read(at(&long, 140 * KIB), 6), b"before");
        });
    });
    Ok(())
}

fn each_side_finishes_its_own_open_draft(host: &str) -> Outcome {
    let heap = heap_on(host)?;
    each_way(|section, order| {
        let mut draft = heap.draft(section, 12).unwrap();
        // SAFETY: the draft is published.
        let to = unsafe { draft.begin_write() }.unwrap();
        let check = |own| assert_eq!(call(&draft.publish().unwrap()), own);
        in_turn(order, |own| store(to, &returning(own, 12)), check);
    });
    Ok(())
}

fn each_side_fills_its_own_reserved_block(host: &str) -> Outcome {
    let heap = heap_on(host)?;
    each_way(|section, order| {
        let block = heap.reserve(section, 128 * MIB, 1).unwrap();
        let [old, beside, next, far] = [0, 64, 64 * KIB, 100 * MIB].map(|it| at(&block, it));
        patch(&heap, old, &returning(9, 12));
        let act = |own| [beside, next, far].map(|addr| patch(&heap, addr, &returning(own, 12)));
        in_turn(
            order,
            |own| _ = act(own),
            |own| assert_eq!([old, beside, next, far].map(call_at), [9, own, own, own]),
        );
    });
    Ok(())
}

fn an_open_write_outlasts_many_forks_and_the_rest_of_the_heap(host: &str) -> Outcome {
    let heap = heap_on(host)?;
    let block = publish(&heap, 0);
    let others: Vec<_> = (0..20).map(|_| holding(&heap, CODE[0], &[1; 64 * KIB])).collect();
    let to = begin(&heap, block.addr(), 12);
    let finish = |value| {
        store(to, &returning(value, 12));
        end(&heap, block.addr());
        assert_eq!(call(&block), value);
    };
    for other in others {
        // A heap that shrinks after a fork copies what is left.
        drop(other);
        heap.trim().unwrap();
        store(to, &returning(1, 12));
        let child = || {
            assert!(in_child(|| finish(3)).success());
            assert_eq!(read(block.addr(), 12), returning(1, 12));
            finish(2);
        };
        assert!(in_child(child).success());
        assert_eq!(read(block.addr(), 12), returning(1, 12));
    }
    finish(4);
    Ok(())
}

fn a_fork_may_come_while_another_thread_writes(host: &str) -> Outcome {
    let (heap, done) = (heap_on(host)?, AtomicBool::new(false));
    let [steady, busy] = [1, 2].map(|value| publish(&heap, value));
    let child = || {
        let inherited = read(busy.addr(), 12);
        thread::yield_now();
        assert_eq!((read(busy.addr(), 12), call(&steady)), (inherited, 1));
        // The thread that began the write is gone.
        end(&heap, busy.addr());
        patch(&heap, busy.addr(), &returning(u32::MAX, 12));
        assert_eq!(call(&busy), u32::MAX);
    };
    let children_succeed = thread::scope(|scope| {
        scope.spawn(|| {
            for value in (0..).take_while(|_| !done.load(Relaxed)) {
                let to = begin(&heap, busy.addr(), 12);
                (0..100).rev().for_each(|more| store(to, &returning(value + more, 12)));
                end(&heap, busy.addr());
                assert_eq!(call(&busy), value);
            }
        });
        let all = (0..30).all(|_| in_child(child).success());
        done.store(true, Relaxed);
        all
    });
    assert!(children_succeed);
    Ok(())
}
