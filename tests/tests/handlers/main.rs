//! The handlers for LLVM's GPU C library and sanitizers, with host threads as waves.

mod engine;
mod formats;

use std::process::ExitCode;

use jitport_tests::harness;

fn main() -> ExitCode {
    harness::run([engine::tests()])
}
