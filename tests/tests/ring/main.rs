//! Rings between real threads and processes. A peer process is this program again, in a role.

mod attaching;
mod awaiting;
mod deaths;
mod descriptors;
mod endings;
mod fork;
#[allow(dead_code, unsafe_code, reason = "shared with the tests of memory")]
#[path = "../memory/host.rs"]
mod host;
mod hostile;
mod rig;
mod serving;
mod signals;
mod volume;

use std::env;
use std::fs::File;
use std::process::ExitCode;

use jitport_tests::alone::Case;
use jitport_tests::harness::{self, Trial};
use jitport_tests::{emulator, sanitizer};

/// The tests that change their whole process.
fn cases() -> impl Iterator<Item = Case> {
    [descriptors::cases(), fork::cases(), signals::cases()].into_iter().flatten()
}

fn in_own_process((name, _): Case) -> Trial {
    let role = format!("case {name}");
    let is_bare = name.contains("a_bare_fork");
    harness::test(name, move || {
        if is_bare {
            emulator::rule_out("`MADV_WIPEONFORK`")?;
            sanitizer::rule_out("to fork without telling the C library")?;
        }
        rig::spawn(&role, File::open("/dev/null").unwrap()).finish().assert_status(0);
        Ok(())
    })
}

fn main() -> ExitCode {
    let Ok(role) = env::var(rig::ROLE) else {
        return harness::run([
            attaching::tests(),
            awaiting::tests(),
            deaths::tests(),
            endings::tests(),
            hostile::tests(),
            serving::tests(),
            volume::tests(),
            cases().map(in_own_process).collect(),
        ]);
    };
    let (part, detail) = role.split_once(' ').unwrap_or((&role, ""));
    match part {
        "caller" => attaching::caller(detail),
        "case" => cases().find(|(name, _)| name == detail).unwrap().1().unwrap(),
        "cramped-server" => attaching::cramped_server(),
        "doomed-client" => deaths::doomed_client(detail),
        "sender" => volume::sender(),
        "server" => rig::serve_input(),
        "server-of-one" => deaths::server_of_one(),
        _ => panic!("there is no role {role:?}"),
    }
    ExitCode::SUCCESS
}
