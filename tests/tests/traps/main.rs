//! Faults in compiled code are errors. Each case has a process, since signal handlers are global.

#![allow(unsafe_code, reason = "runs machine code, and handles signals")]

mod faults;
mod guards;
mod handlers;
mod machine;
mod stops;

use std::process::ExitCode;

use jitport_tests::alone;

fn main() -> ExitCode {
    alone::run([faults::cases(), guards::cases(), handlers::cases(), stops::cases()])
}
