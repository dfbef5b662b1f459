//! Hand-built frames to `jitport-executor`, over two pipes and over one socket.
//!
//! The controller here shares no code with jitport, so a misreading of the protocol cannot cancel
//! itself out. Its machine code is x86-64.

mod actions;
mod bad_requests;
mod calls;
mod controller;
mod endings;
mod hardened;
mod launch;
mod memory;
mod services;
mod shared_memory;

use std::process::ExitCode;

use jitport_tests::{binaries, harness};

fn main() -> ExitCode {
    binaries::build();
    harness::run([
        launch::tests(),
        endings::tests(),
        bad_requests::tests(),
        memory::tests(),
        actions::tests(),
        shared_memory::tests(),
        services::tests(),
        calls::tests(),
        hardened::tests(),
    ])
}
