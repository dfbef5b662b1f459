//! Faults in compiled code are errors.

use std::process::ExitCode;

use jitport_tests::harness;

fn main() -> ExitCode {
    harness::run([Vec::new()])
}
