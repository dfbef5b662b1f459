//! LLVM's own controllers run programs in `jitport-executor`: 22's, unless a test names a version.
//!
//! A program that LLVM could run by itself starts by printing the executable of its process, and
//! the test checks that line.

mod channels;
mod controller;
mod crashes;
mod embedded;
mod endings;
mod interpreters;
mod libcxx;
mod plain;
mod runtime;
mod tooling;
mod versions;

use std::process::ExitCode;

use jitport_tests::{binaries, harness};

fn main() -> ExitCode {
    embedded::serve_if_asked();
    binaries::build();
    harness::run([
        plain::tests(),
        runtime::tests(),
        interpreters::tests(),
        endings::tests(),
        embedded::tests(),
        libcxx::tests(),
        versions::tests(),
        crashes::tests(),
        channels::tests(),
        tooling::tests(),
    ])
}
