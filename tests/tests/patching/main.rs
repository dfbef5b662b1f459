//! Code is written in place, patched and found, under each strategy that Linux has.
//!
//! These tests fork, take signals and count memory, so each has a process to itself.

#![allow(unsafe_code, reason = "writes and runs code, and forks")]

#[macro_use(cases)]
extern crate jitport_tests;

mod c;
mod finding;
mod forks;
#[allow(dead_code, reason = "shared with another suite")]
#[path = "../memory/host.rs"]
mod host;
#[allow(dead_code, reason = "shared with another suite")]
#[path = "../memory/machine_code.rs"]
mod machine_code;
mod patches;
mod reserving;
mod rig;
mod running;
mod writes;

use std::env;
use std::process::ExitCode;

use jitport_tests::alone;
use jitport_tests::c_library::Library;

fn main() -> ExitCode {
    if !env::args().any(|argument| argument == "--in-this-process") {
        Library::Plain.prefix();
    }
    alone::run([
        c::cases(),
        finding::cases(),
        forks::cases(),
        patches::cases(),
        reserving::cases(),
        running::cases(),
        writes::cases(),
    ])
}
