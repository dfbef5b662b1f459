//! Buffers, the code heap and the runtime on the real kernel.
//!
//! These tests fork, set limits and count mappings, so each has a process to itself.

#![allow(unsafe_code, reason = "runs the code that it publishes, and forks")]

#[macro_use(cases)]
extern crate jitport_tests;

mod buffer;
mod footprint;
mod fork;
mod guest;
mod heap;
mod host;
mod limits;
mod machine_code;
mod patches;
mod protection;
#[cfg(target_arch = "x86_64")]
mod runtime;
mod runtime_threads;

use std::process::ExitCode;

use jitport_tests::alone;

fn main() -> ExitCode {
    alone::run([
        buffer::cases(),
        footprint::cases(),
        fork::cases(),
        guest::cases(),
        heap::cases(),
        limits::cases(),
        patches::cases(),
        protection::cases(),
        #[cfg(target_arch = "x86_64")]
        runtime::cases(),
        runtime_threads::cases(),
    ])
}
