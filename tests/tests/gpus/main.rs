//! The HSA and CUDA back ends and the device client, as far as they can be tested without a GPU.

#![allow(unsafe_code, reason = "calls the vendors' libraries, and mocks of them")]

mod client;
mod commands;
mod cuda;
mod headers;
mod hsa;
mod rig;
mod rocr;

use std::process::ExitCode;

use jitport_tests::{binaries, harness};

fn main() -> ExitCode {
    if rocr::play_the_child() {
        return ExitCode::SUCCESS;
    }
    binaries::build();
    let lists =
        [headers::tests, client::tests, rocr::tests, hsa::tests, cuda::tests, commands::tests];
    harness::run(lists.map(|list| list()))
}
