//! The library that was built without `std`.

use std::path::PathBuf;
use std::process::Command;

use jitport_tests::c_library::Library;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::run;
use jitport_tests::tests;
use jitport_tests::tools::{LLVM_AR, LLVM_JITLINK, LLVM_NM, Missing};
use jitport_tests::workshop::{Workshop, source};

use crate::sanitized;

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        it_needs_only_the_family_of_memcpy,
        a_program_without_libc_calls_code_and_serves_a_ring,
        a_program_without_libc_serves_llvm_jitlink,
    ];
    tests.extend(tests![for ["heap", "buffers", "slabs", "orc_rt"] => the_hosted_program_passes]);
    tests
}

fn it_needs_only_the_family_of_memcpy() -> Outcome {
    let workshop = Workshop::new();
    let archive = workshop.path().join("copy.a");
    std::fs::copy(Library::Freestanding.prefix().join("lib/libjitport_ffi.a"), &archive).unwrap();
    let mut check = Command::new(source("foreign_symbols.sh"));
    run(check.env("NM", LLVM_NM.find()?).arg(&archive)).assert_status(0);

    run(LLVM_AR.command()?.arg("r").arg(&archive).arg(workshop.object("plugin.c")?));
    run(&mut check).assert_status(1).assert_complained_of("needs:\nputs\n");
    Ok(())
}

fn the_hosted_program_passes(area: &str) -> Outcome {
    let workshop = Workshop::new();
    let program = sanitized(&workshop, area, Library::Freestanding)?;
    run(&mut Command::new(program)).assert_status(0).assert_quiet();
    Ok(())
}

fn without_libc(workshop: &Workshop) -> Result<PathBuf, Missing> {
    let own = ["-ffreestanding", "-nostdlib", "-static", "-fno-stack-protector"].map(String::from);
    workshop.compile("c/no_libc.c", "", own.into_iter().chain(Library::Freestanding.flags()?))
}

fn a_program_without_libc_calls_code_and_serves_a_ring() -> Outcome {
    let workshop = Workshop::new();
    run(&mut Command::new(without_libc(&workshop)?)).assert_status(0).assert_quiet();
    Ok(())
}

fn a_program_without_libc_serves_llvm_jitlink() -> Outcome {
    let workshop = Workshop::new();
    let executor = format!("--oop-executor={}", without_libc(&workshop)?.display());
    let finished = run(LLVM_JITLINK.command()?.arg(executor).arg(workshop.object("c/says.c")?));
    assert_eq!(finished.assert_status(7).stderr, "said without libc\n");
    Ok(())
}
