//! `jitport run`, from the command line to the exit status, and `jitport doctor`.

mod doctor;
mod inputs;
mod mistakes;
mod program;

use std::{
    ffi::OsStr,
    path::Path,
    process::{Command, ExitCode},
};

use jitport_tests::{
    binaries, harness,
    process::Finished,
    tools::{self, LLVM_JITLINK, Missing},
};

fn main() -> ExitCode {
    binaries::build();
    harness::run([inputs::tests(), program::tests(), mistakes::tests(), doctor::tests()])
}

/// `jitport run FILES`, on a machine that has what it needs.
fn jitport_run(files: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Command, Missing> {
    LLVM_JITLINK.find()?;
    tools::orc_runtime()?;
    let mut command = Command::new(binaries::jitport());
    command.arg("run").args(files).env_remove("JITPORT_LLVM_BIN");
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
