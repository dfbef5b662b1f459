//! Traps in Cranelift's code are errors.

use std::process::ExitCode;

use jitport_tests::harness;

fn main() -> ExitCode {
    harness::run([Vec::new()])
}
