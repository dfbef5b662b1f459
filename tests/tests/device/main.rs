//! The device server, against a client in C in another process and against threads as waves.

mod attaching;
mod doorbell;
mod handlers;
mod liboffload;
mod protocol;
mod rig;
mod stopping;

use std::env;
use std::process::ExitCode;

use jitport_tests::harness;

fn main() -> ExitCode {
    match env::var(rig::ROLE).as_deref() {
        Ok(liboffload::ROLE) => liboffload::beside_liboffload(),
        Ok(attaching::ROLE) => attaching::cramped_server(),
        Ok(handlers::ROLE) => handlers::noisy_server(),
        Ok(stopping::ROLE) => stopping::forking_server(),
        _ => {
            return harness::run([
                attaching::tests(),
                doorbell::tests(),
                handlers::tests(),
                liboffload::tests(),
                protocol::tests(),
                stopping::tests(),
            ]);
        }
    }
    ExitCode::SUCCESS
}
