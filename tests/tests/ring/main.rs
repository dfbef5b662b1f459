//! Rings between real threads and processes. A peer process is this program again, in a role.

mod attaching;
mod deaths;
mod hostile;
mod rig;
mod serving;
mod volume;

use std::env;
use std::process::ExitCode;

use jitport_tests::harness;

fn main() -> ExitCode {
    let Ok(role) = env::var(rig::ROLE) else {
        return harness::run([
            attaching::tests(),
            deaths::tests(),
            hostile::tests(),
            serving::tests(),
            volume::tests(),
        ]);
    };
    let (part, detail) = role.split_once(' ').unwrap_or((&role, ""));
    match part {
        "caller" => attaching::caller(detail),
        "cramped-server" => attaching::cramped_server(),
        "doomed-client" => deaths::doomed_client(detail),
        "sender" => volume::sender(),
        "server" => rig::serve_input(),
        "server-of-one" => deaths::server_of_one(),
        _ => panic!("there is no role {role:?}"),
    }
    ExitCode::SUCCESS
}
