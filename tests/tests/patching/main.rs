//! Code is written in place, patched and found.

use std::process::ExitCode;

use jitport_tests::harness;

fn main() -> ExitCode {
    harness::run([Vec::new()])
}
