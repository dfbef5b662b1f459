//! Both modules, running real code.

mod ir;
mod isolated;

use std::process::ExitCode;

use jitport_tests::harness;

fn main() -> ExitCode {
    jitport::controller::serve_if_spawned();
    harness::run([isolated::tests()])
}
