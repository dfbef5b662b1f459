//! Hand-built frames to `jitport-executor`, over two pipes and over one socket.
//!
//! The controller here shares no code with jitport, so a misreading of the protocol cannot cancel
//! itself out. Its machine code is for x86-64 and AArch64.

mod actions;
mod bad_requests;
mod calls;
mod controller;
mod dialects;
mod endings;
mod endurance;
mod hardened;
mod launch;
mod leftovers;
mod limits;
mod memory;
mod process;
#[cfg(target_arch = "x86_64")]
mod profiles;
mod registries;
mod services;
mod shared_memory;
mod transports;

use std::process::ExitCode;

use jitport_tests::{binaries, harness};

fn main() -> ExitCode {
    binaries::build();
    harness::run([
        // The longest go first.
        endurance::tests(),
        leftovers::tests(),
        launch::tests(),
        endings::tests(),
        bad_requests::tests(),
        memory::tests(),
        actions::tests(),
        shared_memory::tests(),
        services::tests(),
        calls::tests(),
        hardened::tests(),
        dialects::tests(),
        transports::tests(),
        limits::tests(),
        process::tests(),
        registries::tests(),
        #[cfg(target_arch = "x86_64")]
        profiles::tests(),
    ])
}
