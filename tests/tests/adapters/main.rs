//! Other JITs' allocators, on the heap.

use std::process::ExitCode;

use jitport_tests::harness;

fn main() -> ExitCode {
    harness::run([Vec::new()])
}
