//! The same from C, in the ways that real JITs call their allocators.

use std::process::Command;

use jitport_tests::c_library::Library;
use jitport_tests::harness::Outcome;
use jitport_tests::process::run;
use jitport_tests::workshop::Workshop;

cases![the_program_passes];

fn the_program_passes() -> Outcome {
    let workshop = Workshop::new();
    let own = ["-std=gnu2x", "-D_GNU_SOURCE", "-pthread"].map(String::from);
    let flags = own.into_iter().chain(Library::Plain.flags()?);
    let program = workshop.compile("c/patching.c", "", flags)?;
    run(&mut Command::new(program)).assert_status(0).assert_quiet();
    Ok(())
}
