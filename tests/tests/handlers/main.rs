//! The handlers for LLVM's GPU C library and sanitizers, with host threads as waves. A test that
//! needs a process of its own runs this program again, in a role.

mod buffered;
mod engine;
mod files;
mod formats;
mod garbage;
mod host;
mod input;
mod kernel;
mod output;
mod process;
mod rig;
mod sanitizers;
mod stdio;

use std::env;
use std::process::ExitCode;

use jitport_tests::harness;

fn main() -> ExitCode {
    let Ok(role) = env::var(rig::ROLE) else {
        return harness::run([
            buffered::tests(),
            engine::tests(),
            files::tests(),
            garbage::tests(),
            host::tests(),
            input::tests(),
            output::tests(),
            process::tests(),
            sanitizers::tests(),
            stdio::tests(),
        ]);
    };
    match role.as_str() {
        "abort" => process::ending(kernel::ABORT),
        "exit" => process::ending(kernel::EXIT),
        "reporting" => sanitizers::reporting(),
        _ => host::play(&role),
    }
    ExitCode::SUCCESS
}
