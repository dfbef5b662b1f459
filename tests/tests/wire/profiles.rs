//! What perf makes of code that was loaded piece by piece. The code is x86-64.

use std::{fs::File, os::unix::fs::FileExt, process::Command};

use jitport_tests::{
    binaries,
    harness::{Outcome, Trial},
    perf::Profiler,
    tests,
};

use crate::controller::{
    Channel, Executor,
    requests::*,
    sps::{Error, Expected, decode, encode},
};

pub(crate) fn tests() -> Vec<Trial> {
    tests![for ["private", "hardened", "shared"] =>
        perf_names_a_function_after_more_are_loaded_beside_it,
    ]
}

/// The kernel merges neighbours, and tells perf of the whole mapping as if it were new.
fn perf_names_a_function_after_more_are_loaded_beside_it(memory: &str) -> Outcome {
    /// Counts down from 2^28 and returns 0.
    const SPIN: &[u8] = &[0xb8, 0, 0, 0, 0x10, 0xff, 0xc8, 0x75, 0xfc, 0xc3];
    const FUNCTIONS: u64 = 100;
    let profiler = Profiler::new()?;
    let mut command = profiler.record(&Command::new(binaries::executor()))?;
    if memory == "hardened" {
        jitport_tests::policy::deny_write_execute(&mut command)?;
    }
    let mut executor = Executor::start_from(command, Channel::Pipes);
    let [start, record, end] = ["Start", "Impl", "End"]
        .map(|it| executor.exported(&format!("llvm_orc_registerJITLoaderPerf{it}")));
    assert_eq!(decode::<Error>(&executor.call_with_bytes(start, b"")), None);

    let mapper = executor.symbol(MAPPER);
    let (base, shared) = if memory == "shared" {
        let reserved: Expected<(u64, String)> =
            executor.call(SHARED_RESERVE, (mapper, FUNCTIONS * PAGE));
        let (base, name) = reserved.unwrap();
        (base, Some(File::options().write(true).open(format!("/dev/shm{name}")).unwrap()))
    } else {
        (executor.reserve(FUNCTIONS * PAGE).unwrap(), None)
    };
    for index in 0..FUNCTIONS {
        let (code, name) = (base + index * PAGE, format!("function_{index}_"));
        let load = ((0u64, 0u64), (code, code, SPIN.len() as u64, index), &*name);
        let batch = [encode(([load], 0u64)), vec![0; 56]].concat();
        let actions = [((record, &batch[..]), NO_ACTION)];
        let key = match &shared {
            None => executor.initialize(&[(READ | EXECUTE, code, PAGE, SPIN)], &actions),
            Some(file) => {
                file.write_all_at(SPIN, index * PAGE).unwrap();
                executor.call(
                    SHARED_INITIALIZE,
                    (mapper, base, [(READ | EXECUTE, code, PAGE)], actions),
                )
            }
        };
        assert_eq!(key, Ok(code));
    }
    assert_eq!(executor.run(base), 0);
    assert_eq!(decode::<Error>(&executor.call_with_bytes(end, b"")), None);
    executor.close().assert_status(0);
    let report = profiler.report()?;
    assert!(report.contains(" function_0_"), "{report}");
    Ok(())
}
