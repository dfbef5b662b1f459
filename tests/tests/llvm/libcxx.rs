//! Programs that were compiled against libc++.

use std::{path::PathBuf, process::Command};

use jitport_tests::{
    harness::{Outcome, Trial},
    process::run,
    tests,
    tools::{self, Missing},
    workshop::Workshop,
};

use crate::controller::{MemoryManager, assert_prints, option};

const DEFAULT: MemoryManager = MemoryManager::DEFAULT;

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        a_program_gets_libcxx,
        it_works_beside_a_runtime_that_uses_libstdcxx,
        exception_pointers_need_libcxx_to_be_first,
    ]
}

fn compile(workshop: &Workshop, define: &str) -> Result<PathBuf, Missing> {
    let headers = option("-isystem", &tools::libcxx()?.join("include/c++/v1"));
    workshop.compile("libcxx.cpp", "o", ["-c".into(), "-nostdinc++".into(), define.into(), headers])
}

fn with_libcxx(mut jitlink: Command) -> Result<Command, Missing> {
    jitlink.env("LD_LIBRARY_PATH", tools::libcxx()?.join("lib"));
    Ok(jitlink)
}

fn a_program_gets_libcxx() -> Outcome {
    let workshop = Workshop::new();
    let program = compile(&workshop, "-DFUTURES")?;
    assert_prints(with_libcxx(DEFAULT.jitlink()?)?.arg(program), "libc++ 1\n");
    Ok(())
}

fn it_works_beside_a_runtime_that_uses_libstdcxx() -> Outcome {
    let workshop = Workshop::new();
    let program = compile(&workshop, "-UFUTURES")?;
    assert_prints(with_libcxx(DEFAULT.jitlink_with_runtime()?)?.arg(program), "libc++ 1\n");
    Ok(())
}

fn exception_pointers_need_libcxx_to_be_first() -> Outcome {
    let workshop = Workshop::new();
    let program = compile(&workshop, "-DFUTURES")?;
    let jitlink = || with_libcxx(DEFAULT.jitlink_with_runtime()?);
    run(jitlink()?.arg(&program)).assert_complained_of("libstdc++ was loaded first");
    assert_prints(jitlink()?.arg("--preload=libc++.so.1").arg(&program), "libc++ 1\n");
    Ok(())
}
