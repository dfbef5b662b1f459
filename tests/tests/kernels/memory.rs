//! Heaps, buffers and the runtime.

use jitport::Addr;
use jitport::buffer::{CodeBuffer, DataBuffer};
use jitport::heap::{CodeHeap, HeapError, HeapOptions, Section, Strategy};
use jitport::runtime::Runtime;
use jitport_tests::cases;
use jitport_tests::harness::Outcome;

use crate::host::{KIB, MIB, in_child};
use crate::linux::{ALL, Linux};
use crate::machine_code::*;

cases![for ALL =>
    a_heap_takes_the_best_strategy_there_is_and_says_why,
    a_heap_grows_and_survives_a_fork,
    freed_code_is_reused_only_with_the_barrier,
    buffers_work,
    patching_works_and_syncing_needs_the_barrier,
];

const BARRIER: Linux = Linux(4, 16);
const NO_BARRIER: &str =
    "membarrier failed: this kernel has no barrier for code, which needs Linux 4.16";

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

fn freed_code_is_reused_only_with_the_barrier(linux: Linux) -> Outcome {
    linux.pretend()?;
    let heap = CodeHeap::with_options(HeapOptions::new().size(MIB)).unwrap();
    let kept = publish(&heap, 1);
    let failure = (0..200).find_map(|round| match heap.publish(&returning(round, 16 * KIB)) {
        Ok(block) => (call(&block) != round).then(|| panic!("stale code ran")),
        Err(error) => Some((round, error)),
    });
    match failure {
        None => assert!(linux >= BARRIER),
        Some((round, error @ HeapError::Refused(_))) if linux < BARRIER => {
            assert!(round >= 48 && error.to_string().starts_with(NO_BARRIER), "{round}: {error}");
        }
        Some(other) => panic!("{other:?}"),
    }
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

fn patching_works_and_syncing_needs_the_barrier(linux: Linux) -> Outcome {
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
    match runtime.sync_cores() {
        Ok(()) => assert!(linux >= BARRIER),
        Err(error) => {
            assert!(linux < BARRIER && error.to_string().starts_with(NO_BARRIER), "{error}")
        }
    }

    function.invalidate();
    drop(function);
    assert_eq!((call_through(&runtime, &cell, 0), runtime.reclaim().functions), (0, 0));
    Ok(())
}
