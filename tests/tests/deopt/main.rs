//! Deoptimization of code that `llc` compiled, on the machine that runs the test.

#![allow(unsafe_code, reason = "runs the code that it publishes")]

mod capture;
mod generated;
mod guard;
mod object;
mod profiles;
mod program;
mod rig;

fn main() -> std::process::ExitCode {
    jitport_tests::harness::run([
        capture::tests(),
        generated::tests(),
        guard::tests(),
        profiles::tests(),
    ])
}
