//! Buffers, the code heap and the runtime on the real kernel.
//!
//! These tests fork, set limits and count mappings, so each has a process to itself.

#![allow(unsafe_code, reason = "runs the code that it publishes, and forks")]

/// Lists functions that return [`Outcome`], each named by its path.
macro_rules! cases {
    ($($function:ident),* $(,)?) => {
        pub(crate) fn cases() -> Vec<crate::Case> {
            let name = |function| jitport_tests::harness::name(module_path!(), function);
            vec![$((name(stringify!($function)), $function)),*]
        }
    };
}

mod buffer;
mod fork;
mod heap;
mod host;
mod limits;
mod machine_code;
mod patches;
mod protection;
#[cfg(target_arch = "x86_64")]
mod runtime;
mod runtime_threads;

use std::env;
use std::process::ExitCode;

use jitport_tests::harness::{self, Outcome};
use jitport_tests::tools::Missing;
use jitport_tests::{emulator, process};

type Case = (String, fn() -> Outcome);

/// The status of a case that printed what the host lacks. No case needs a tool.
const MISSING: u8 = 77;

fn main() -> ExitCode {
    let lists = [
        buffer::cases,
        fork::cases,
        heap::cases,
        limits::cases,
        patches::cases,
        protection::cases,
        #[cfg(target_arch = "x86_64")]
        runtime::cases,
        runtime_threads::cases,
    ];
    let mut cases = lists.into_iter().flat_map(|list| list());
    if let [_, flag, wanted] = &env::args().collect::<Vec<_>>()[..]
        && flag == "--in-this-process"
    {
        let (_, case) = cases.find(|(name, _)| name == wanted).expect("a case of that name");
        return case().inspect_err(|why| print!("{why}")).map_or(MISSING, |()| 0).into();
    }
    harness::run([cases
        .map(|(name, _)| harness::test(name.clone(), move || alone(&name)))
        .collect()])
}

fn alone(name: &str) -> Outcome {
    let finished = process::run(emulator::this_program().args(["--in-this-process", name]));
    if finished.status.code() == Some(MISSING.into()) {
        return Err(Missing::from_host(finished.stdout));
    }
    finished.assert_status(0);
    Ok(())
}
