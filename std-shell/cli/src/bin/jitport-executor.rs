//! Holds and runs the code that a controller links.

use std::process::ExitCode;

#[allow(unsafe_code, reason = "running a controller's code is this program's purpose")]
fn main() -> ExitCode {
    // SAFETY: the process is new, and whoever starts it chooses its controller.
    unsafe { jitport::executor::main(std::env::args_os().skip(1)) }
}
