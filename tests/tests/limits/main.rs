//! The manual's limits: the last value that works, and the first that is refused.
//!
//! Each case has a process to itself, and caps its memory. A limit whose edge another test already
//! shows is not repeated here.

mod cap;
mod connection;
#[allow(dead_code, unsafe_code, reason = "shared with the tests of memory")]
#[path = "../memory/host.rs"]
mod host;
mod memory;
mod rings;
mod runtime;

use std::process::ExitCode;

use jitport_tests::alone;

fn main() -> ExitCode {
    jitport::controller::serve_if_spawned();
    alone::run([memory::cases(), runtime::cases(), rings::cases(), connection::cases()])
}
