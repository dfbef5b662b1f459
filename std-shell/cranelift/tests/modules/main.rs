//! Both modules, running real code.

#![allow(unsafe_code, reason = "runs the code that it compiles")]

#[cfg(feature = "wasmtime-unwinder")]
mod exceptions;
mod hosts;
mod ir;
mod jit;
mod lifetimes;
mod linking;
mod names;
mod positions;
mod tutorial;

use std::process::ExitCode;

use jitport_tests::harness;

fn main() -> ExitCode {
    jitport::controller::serve_if_spawned();
    hosts::be_subject_if_asked();
    harness::run([
        linking::tests(),
        names::tests(),
        lifetimes::tests(),
        positions::tests(),
        #[cfg(feature = "wasmtime-unwinder")]
        exceptions::tests(),
        hosts::tests(),
        tutorial::tests(),
    ])
}
