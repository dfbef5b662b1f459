//! LLVM's own controllers run programs in `jitport-executor`: 22's, unless a test names a version.
//!
//! Every program starts by printing the executable of its process, and every test checks that line.

mod channels;
mod controller;
mod crashes;
mod interpreters;
mod plain;
mod runtime;
mod tooling;
mod versions;

use std::process::ExitCode;

use jitport_tests::{binaries, harness};

fn main() -> ExitCode {
    binaries::build();
    harness::run([
        plain::tests(),
        runtime::tests(),
        interpreters::tests(),
        versions::tests(),
        crashes::tests(),
        channels::tests(),
        tooling::tests(),
    ])
}
