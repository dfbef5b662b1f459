//! Heaps, buffers and the runtime.

use std::thread;

use jitport::Addr;
use jitport::buffer::{CodeBuffer, DataBuffer};
use jitport::heap::{CodeHeap, HeapOptions, Section, Strategy};
use jitport::runtime::Runtime;
use jitport_tests::cases;
use jitport_tests::harness::Outcome;

use crate::host::{KIB, MIB, in_child};
use crate::linux::{ALL, Linux};
use crate::machine_code::*;

cases![for ALL =>
    a_heap_takes_the_best_strategy_there_is_and_says_why,
    a_heap_grows_and_survives_a_fork,
    freed_code_is_reused_among_threads,
    buffers_work,
    patching_and_syncing_work,
];

fn a_heap_takes_the_best_strategy_there_is_and_says_why(linux: Linux) -> Outcome {
    linux.pretend()?;
    let heap = CodeHeap::new().unwrap();
    let (strategies, reason): (&[_], _) = if linux < Linux(4, 9) {
        (&[Strategy::TwoViews], "pkey_alloc failed")
    } else {
        // The CPU decides.
        (&[Strategy::GuardedViews, Strategy::TwoViews], "")
    };
    assert!(strategies.contains(&heap.strategy()), "{}", heap.strategy());
    assert!(heap.reason().to_string().contains(reason), "{}", heap.reason());
    assert_eq!(call(&publish(&heap, 7)), 7);
    Ok(())
}

fn a_heap_grows_and_survives_a_fork(linux: Linux) -> Outcome {
    linux.pretend()?;
    let heap = CodeHeap::new().unwrap();
    // This is large enough to be offered huge pages.
    let mut large = heap.draft(Section::ReadOnly, 8 * MIB).unwrap();
    large.write_at(8 * MIB - 1, &[1]).unwrap();

    let older = publish(&heap, 1);
    let both_run = |value| assert_eq!([call(&publish(&heap, value)), call(&older)], [value, 1]);
    assert!(in_child(|| both_run(2)).success());
    both_run(3);
    Ok(())
}

fn freed_code_is_reused_among_threads(linux: Linux) -> Outcome {
    linux.pretend()?;
    let heap = CodeHeap::with_options(HeapOptions::new().size(MIB)).unwrap();
    let kept = publish(&heap, 1);
    let replace = |n| assert_eq!(call(&heap.publish(&returning(n, 16 * KIB)).unwrap()), n);
    thread::scope(|scope| _ = scope.spawn(|| (0..200).for_each(replace)));
    assert_eq!(call(&kept), 1);
    Ok(())
}

fn buffers_work(linux: Linux) -> Outcome {
    linux.pretend()?;
    for value in [1, 2] {
        let mut code = CodeBuffer::new().unwrap();
        code.append(&returning(value, 64)).unwrap();
        let code = code.seal().unwrap();
        // SAFETY: that is a function of this type, and the buffer outlives the call.
        assert_eq!(unsafe { code.entry::<extern "C" fn() -> u32>(0) }(), value);
    }
    let mut data = DataBuffer::with_reservation(MIB).unwrap();
    (0..8).for_each(|byte| data.append(&vec![byte; MIB]).unwrap());
    assert!(data.seal().unwrap().iter().step_by(MIB).copied().eq(0..8));
    Ok(())
}

fn patching_and_syncing_work(linux: Linux) -> Outcome {
    linux.pretend()?;
    let ((lead, nop), runtime) = (LEAD_AND_NOP, Runtime::new(()).unwrap());
    let first = [lead, nop, &returning(1, 12)].concat();
    let jump = jumping(Addr::new(lead.len() as u64), Addr::new(first.len() as u64));
    let code = runtime.heap().publish(&[first, returning(2, 12)].concat()).unwrap();

    let (cell, mut builder) = (new_cell(&runtime), runtime.builder("switch").unwrap());
    builder.patch_site(lead.len() as u32, nop.len()).unwrap();
    builder.install_in(&cell).unwrap();
    let function = builder.publish(code).unwrap();
    assert_eq!(call_through(&runtime, &cell, 0), 1);

    // SAFETY: both are whole instructions, and lead to a return.
    unsafe { function.patch(lead.len() as u32, &jump) }.unwrap();
    assert_eq!(call_through(&runtime, &cell, 0), 2);
    runtime.sync_cores().unwrap();

    function.invalidate();
    drop(function);
    assert_eq!((call_through(&runtime, &cell, 0), runtime.reclaim().functions), (0, 0));
    Ok(())
}
