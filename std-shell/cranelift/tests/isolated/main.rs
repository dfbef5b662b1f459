//! The isolated module, running real code.

#![allow(unsafe_code, reason = "runs the code that it compiles")]

mod awaiting;
mod calls;
mod common;
mod deaths;
#[path = "../modules/ir.rs"]
#[allow(dead_code, reason = "shared with the other suites")]
mod ir;
mod memory;
mod stops;

use std::process::ExitCode;

use jitport_tests::harness;

fn main() -> ExitCode {
    jitport::controller::serve_if_spawned();
    harness::run([
        calls::tests(),
        stops::tests(),
        deaths::tests(),
        memory::tests(),
        awaiting::tests(),
    ])
}
