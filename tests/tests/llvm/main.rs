//! LLVM 22's own controllers run programs in `jitport-executor`.
//!
//! Every program starts by printing the executable of its process, and every test checks that line.

mod controller;
mod interpreters;
mod plain;
mod runtime;

use std::process::ExitCode;

use jitport_tests::{binaries, harness};

fn main() -> ExitCode {
    binaries::build();
    harness::run([plain::tests(), runtime::tests(), interpreters::tests()])
}
