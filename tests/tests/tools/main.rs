//! Code that is compiled in this process, as the real unwinders, gdb and perf see it.
//!
//! What a tool watches is a *subject*: a function of this program, run in a process of its own.

#![allow(unsafe_code, reason = "runs the code that it registers, and forks")]

/// Lists functions for [`subject`] to run.
macro_rules! subjects {
    ($($function:ident),* $(,)?) => {
        pub(crate) const SUBJECTS: &[(&str, fn(&str))] = &[$((stringify!($function), $function)),*];
    };
}

mod breakpoints;
mod code;
mod files;
mod from_c;
mod gdb;
mod many;
mod perf;
mod runtime;
mod unwinding;

use std::env;
use std::process::{Command, ExitCode};

use jitport_tests::c_library::Library;
use jitport_tests::{emulator, harness};

fn main() -> ExitCode {
    if let [_, flag, wanted, argument] = &env::args().collect::<Vec<_>>()[..]
        && flag == "--subject"
    {
        let all = [
            breakpoints::SUBJECTS,
            files::SUBJECTS,
            gdb::SUBJECTS,
            many::SUBJECTS,
            perf::SUBJECTS,
            runtime::SUBJECTS,
            unwinding::SUBJECTS,
        ]
        .concat();
        all.iter().find(|(name, _)| name == wanted).expect("a subject of that name").1(argument);
        return ExitCode::SUCCESS;
    }
    let _ = from_c::library().map(Library::prefix);
    harness::run([
        breakpoints::tests(),
        files::tests(),
        from_c::tests(),
        gdb::tests(),
        many::tests(),
        perf::tests(),
        runtime::tests(),
        unwinding::tests(),
    ])
}

fn subject(name: &str, argument: &str) -> Command {
    let mut this = emulator::this_program();
    this.args(["--subject", name, argument]);
    this
}

/// Runs `body` in a forked child, which must not panic, and returns the child's id.
fn in_child(body: impl FnOnce()) -> u32 {
    let mut status = 0;
    // SAFETY: the child uses only `malloc` and jitport, which both bear a fork.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
            libc::_exit(outcome.is_err().into());
        }
        libc::waitpid(child, &raw mut status, 0);
        child
    };
    assert_eq!(status, 0);
    child.try_into().expect("a child")
}
