//! A program does to its process what it would do natively, and the executor stays out of its way.

mod calls;
mod descriptors;
mod host;
mod signals;

use std::process::ExitCode;

use jitport_tests::{binaries, harness};

fn main() -> ExitCode {
    binaries::build();
    harness::run([descriptors::tests(), signals::tests(), calls::tests()])
}
