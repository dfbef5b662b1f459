//! `jitport run` and `jitport repl`, from the command line to the exit status, and `jitport doctor`.

mod cache;
mod crashes;
mod differential;
mod doctor;
mod inputs;
mod mistakes;
mod program;
mod repl;

use std::{
    ffi::OsStr,
    path::Path,
    process::{Command, ExitCode},
};

use jitport_tests::{
    binaries, harness,
    process::Finished,
    tools::{LLVM_JITLINK, Missing},
};

fn main() -> ExitCode {
    binaries::build();
    harness::run([
        inputs::tests(),
        program::tests(),
        differential::tests(),
        cache::tests(),
        crashes::tests(),
        mistakes::tests(),
        repl::tests(),
        doctor::tests(),
    ])
}

/// `jitport run FILES`, on a machine that has what it needs.
fn jitport_run(files: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Command, Missing> {
    LLVM_JITLINK.find()?;
    let mut command = Command::new(binaries::jitport());
    command.arg("run").args(files).env_remove("JITPORT_LLVM_BIN");
    command.env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
    Ok(command)
}

/// Asserts that the program ran in one of our binaries, and went on to print `text`.
#[track_caller]
fn assert_printed<'a>(finished: &'a Finished, text: &str) -> &'a Finished {
    let printed_from = |binary: &Path| {
        finished.stdout == format!("in {}\n{text}", binary.canonicalize().unwrap().display())
    };
    assert!(
        printed_from(binaries::jitport()) || printed_from(binaries::executor()),
        "expected {text:?}, printed in our executor, from {finished}"
    );
    finished
}
