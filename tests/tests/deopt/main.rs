//! Deoptimization of code that `llc` compiled, on the machine that runs the test.

#![allow(unsafe_code, reason = "runs the code that it publishes")]

mod capture;
mod fork;
mod generated;
mod guard;
mod object;
mod program;
mod rig;

fn main() -> std::process::ExitCode {
    jitport_tests::harness::run([
        capture::tests(),
        fork::tests(),
        generated::tests(),
        guard::tests(),
    ])
}
