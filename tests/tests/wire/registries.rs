//! What the unwinder and gdb are told as code comes and goes.

use std::process::Command;

use jitport_tests::{
    binaries,
    emulator::rounds,
    harness::{Outcome, Trial},
    tests, tools,
};

use crate::controller::{Channel, Executor, requests::*, sps::encode, unwind::throwing_page};

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        unwind_tables_are_registered_once_and_may_be_empty,
        debug_objects_leave_the_list_with_their_memory,
    ];
    tests.extend(tests![for ["libgcc", "libunwind"] => exceptions_pass_code_that_comes_and_goes]);
    tests
}

fn exceptions_pass_code_that_comes_and_goes(unwinder: &str) -> Outcome {
    let mut command = Command::new(binaries::executor());
    if unwinder == "libunwind" {
        command.env("LD_PRELOAD", tools::llvm_libunwind()?);
    }
    let mut executor = Executor::start_from(command, Channel::Pipes);
    let habits = executor.load_habits()?;
    let [register, deregister] = [REGISTER_TABLE, DEREGISTER_TABLE].map(|it| executor.symbol(it));
    for round in 0..rounds(1000) {
        // An entry that outlived its code would cover other instructions in the next round.
        let offset = round % 7 * 8;
        let (base, (page, table)) = (executor.reserve(PAGE).unwrap(), throwing_page(offset));
        let range = encode((base + table.start, base + table.end));
        // A controller that takes nothing back must do no harm either.
        let dealloc = if round % 2 == 0 { (deregister, &range[..]) } else { NO_ACTION };
        let segment = (READ | EXECUTE, base, PAGE, &page[..]);
        executor.initialize(&[segment], &[((register, &range), dealloc)]).unwrap();
        assert_eq!(executor.catch_through(&habits, base + offset as u64), 42);
        executor.release(&[base]).unwrap();
    }
    executor.close_cleanly();
    Ok(())
}

/// libgcc aborts on removing a table that it does not have.
fn unwind_tables_are_registered_once_and_may_be_empty() -> Outcome {
    let mut executor = Executor::start(Channel::Pipes);
    let (base, (page, table)) = (executor.reserve(PAGE).unwrap(), throwing_page(0));
    executor.write(base, &page);
    let (whole, end) = ((base + table.start, base + table.end), base + table.end);
    for range in [(end, end), (end - 4, end), whole] {
        executor.call_fallible(REGISTER_TABLE, range).unwrap();
        executor.call_fallible(DEREGISTER_TABLE, range).unwrap();
    }
    assert!(
        executor.call_fallible(DEREGISTER_TABLE, whole).unwrap_err().contains("not registered")
    );
    executor.call_fallible(REGISTER_TABLE, whole).unwrap();
    assert!(executor.call_fallible(REGISTER_TABLE, whole).unwrap_err().contains("already"));
    assert!(
        executor.call_fallible(REGISTER_TABLE, (8u64, 16u64)).unwrap_err().contains("cannot read")
    );
    executor.close_cleanly();
    Ok(())
}

fn debug_objects_leave_the_list_with_their_memory() -> Outcome {
    let mut executor = Executor::start(Channel::Pipes);
    let register = executor.symbol("llvm_orc_registerJITLoaderGDBAllocAction");
    let (mut random, mut live) = (fastrand::Rng::with_seed(6), Vec::new());
    for _ in 0..rounds(200) {
        if live.is_empty() || random.u8(..5) < 3 {
            let base = executor.reserve(PAGE).unwrap();
            let image = encode((base, base + 5, true));
            executor
                .initialize(&[(READ, base, PAGE, b"image")], &[((register, &image), NO_ACTION)])
                .unwrap();
            live.insert(0, base);
        } else {
            let base = [live.remove(random.usize(..live.len()))];
            if random.bool() { executor.release(&base) } else { executor.deinitialize(&base) }
                .unwrap();
        }
        assert_eq!(executor.debug_objects(), live);
    }
    executor.close_cleanly();
    Ok(())
}
