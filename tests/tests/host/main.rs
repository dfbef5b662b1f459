//! What jitport takes from the process that it is in, and what it gives back.

#![allow(unsafe_code, reason = "maps memory, sets variables and filters system calls")]

mod barrier;
#[allow(dead_code, reason = "shared with the tests of memory")]
#[path = "../memory/host.rs"]
mod host;
mod near;
mod records;
mod variable;

use std::process::ExitCode;

use jitport_tests::alone;

fn main() -> ExitCode {
    alone::run([records::cases(), barrier::cases(), near::cases(), variable::cases()])
}
