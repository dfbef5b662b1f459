//! An address whose slab was released is an error, and never another function's.

use std::fs;

use jitport::controller::{Controller, ControllerError};
use jitport::slab::Segment;
use jitport::{Access, Addr, Span};
use jitport_tests::emulator::{self, rounds};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tests;
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::{ALL, INCREMENT, Pair};

pub(crate) fn tests() -> Vec<Trial> {
    let mut all = tests![for ALL => every_use_of_a_released_slab_fails_and_the_executor_lives];
    all.extend(tests![for [Pair::Ring, Pair::LlvmOverPipes] =>
        an_address_stays_unused_for_thousands_of_loads,
    ]);
    all.extend(tests![llvms_executor_gets_its_slabs_back]);
    all
}

#[track_caller]
fn assert_stale(executor: &Controller, addr: Addr) {
    for outcome in [
        executor.run_int(addr, 41).map(drop),
        executor.run(addr).map(drop),
        executor.run_main(addr, &["name"]).map(drop),
        executor.call(addr, ()),
        executor.start(addr, ()).and_then(|call| call.wait()),
        executor.read(Span::new(addr, 4).unwrap()).map(drop),
        executor.write(addr, b"x"),
    ] {
        assert!(matches!(outcome, Err(ControllerError::Failed(_))), "{outcome:?}");
    }
}

fn every_use_of_a_released_slab_fails_and_the_executor_lives(pair: Pair) -> Outcome {
    emulator::rule_out("the kernel to tell what may be accessed")?;
    let executor = pair.spawn()?;
    // Each length is kept out of use in another way.
    for len in [1, 4 << 20, 256 << 20] {
        let load = || {
            let slab = executor.reserve(len).unwrap();
            let code = slab.span().split_at(INCREMENT.len()).0;
            slab.initialize(&[Segment::new(code, Access::READ_EXECUTE, INCREMENT)], &[]).unwrap()
        };
        let stale = load().addr();
        let successor = load();
        assert_stale(&executor, stale);
        assert_eq!(executor.run_int(successor.addr(), 41).unwrap(), 42);
    }
    Ok(())
}

fn an_address_stays_unused_for_thousands_of_loads(pair: Pair) -> Outcome {
    emulator::rule_out("the kernel to tell what may be accessed")?;
    let executor = pair.spawn()?;
    let stale = executor.load(INCREMENT).unwrap().addr();
    for _ in 0..rounds(3000) {
        assert_ne!(executor.load(INCREMENT).unwrap().addr(), stale);
    }
    assert_stale(&executor, stale);
    Ok(())
}

fn llvms_executor_gets_its_slabs_back() -> Outcome {
    const MIB: u64 = 1 << 20;
    let executor = Pair::LlvmOverPipes.spawn()?;
    let pid = executor.process_id().unwrap();
    let status = |name: &str| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        line.split_whitespace().next().unwrap().parse::<u64>().unwrap() * 1024
    };
    let before = status("VmRSS:");
    for len in [MIB, 2 * MIB] {
        let code = vec![1; len as usize];
        (0..64).for_each(|_| drop(executor.load(&code).unwrap()));
    }
    let grown = status("VmRSS:").saturating_sub(before);
    assert!(grown < 56 * MIB, "{grown}");

    // There is room for one such slab at a time.
    let limit = Some(status("VmSize:") + 3072 * MIB);
    prlimit(Pid::from_raw(pid as i32), Resource::As, Rlimit { current: limit, maximum: limit })
        .unwrap();
    (0..3).for_each(|_| executor.reserve(2 << 30).unwrap().release().unwrap());
    Ok(())
}
