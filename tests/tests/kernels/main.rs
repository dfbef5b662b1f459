//! What works, and what degrades, on older kernels and in [`sandboxes`].
//!
//! Each case runs in a process whose system calls are [answered](linux) as such a kernel would.

#![allow(unsafe_code, reason = "runs the code that it publishes, and filters its system calls")]

mod executor;
mod filter;
#[allow(dead_code, reason = "shared with the tests of memory")]
#[path = "../memory/host.rs"]
mod host;
mod linux;
#[allow(dead_code, reason = "shared with the tests of memory")]
#[path = "../memory/machine_code.rs"]
mod machine_code;
mod memory;
mod ports;
mod sandboxes;

use std::process::ExitCode;

use jitport_tests::{alone, binaries};

fn main() -> ExitCode {
    jitport::controller::serve_if_spawned();
    if std::env::args().nth(1).is_none_or(|first| first != "--in-this-process") {
        binaries::build();
    }
    alone::run([
        linux::cases(),
        memory::cases(),
        ports::cases(),
        executor::cases(),
        sandboxes::cases(),
        sandboxes::hidden_peers::cases(),
        sandboxes::no_barrier::cases(),
    ])
}
