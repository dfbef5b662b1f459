//! A test harness in which a missing tool is neither a pass nor a failure.
//!
//! A test fails by panicking, as usual, and finds its tools with `?`. If one is absent the test
//! shows as ignored, with the reason. Under `JITPORT_REQUIRE_TOOLS=1` it fails instead, unless
//! what it lacks [cannot be installed](Missing::from_host).
//!
//! ```no_run
//! use jitport_tests::{harness::{self, Outcome}, process::stdout_of, tests, tools};
//!
//! fn gdb_names_itself() -> Outcome {
//!     assert!(stdout_of(tools::GDB.command()?.arg("--version")).contains("GNU gdb"));
//!     Ok(())
//! }
//!
//! fn main() -> std::process::ExitCode {
//!     harness::run([tests![gdb_names_itself]])
//! }
//! ```
//!
//! The test target needs `harness = false`. A test left off its list is reported as dead code.

use std::{
    env, panic,
    process::ExitCode,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

pub use libtest_mimic::Trial;
use libtest_mimic::{Arguments, Completion, Failed};

use crate::{process, tools::Missing};

/// What a test returns when it does not panic.
pub type Outcome = Result<(), Missing>;

/// Longer than a child's, because the child's watchdog has more to say about a hang.
const PATIENCE: Duration = process::PATIENCE.saturating_mul(2);

/// Makes a list of tests from functions that return [`Outcome`], each named by its path.
///
/// `tests![for VALUES => first, second]` calls each function once with each of the values, and
/// adds the value to the test's name.
#[macro_export]
macro_rules! tests {
    (for $values:expr => $($function:ident),* $(,)?) => {{
        let mut tests = Vec::new();
        $(for value in $values {
            let name = $crate::harness::name(module_path!(), stringify!($function));
            tests.push($crate::harness::test(format!("{name}::{value}"), move || $function(value)));
        })*
        tests
    }};
    ($($function:ident),* $(,)?) => {
        vec![$($crate::harness::test(
            $crate::harness::name(module_path!(), stringify!($function)),
            $function,
        )),*]
    };
}

/// Runs the tests that the command line selects.
pub fn run(lists: impl IntoIterator<Item = Vec<Trial>>) -> ExitCode {
    let arguments = Arguments::from_args();
    libtest_mimic::run(&arguments, lists.into_iter().flatten().collect()).exit_code()
}

/// Makes one test. [`tests!`](crate::tests) is shorter, where the test is a function.
pub fn test(name: impl Into<String>, body: impl FnOnce() -> Outcome + Send + 'static) -> Trial {
    let name = name.into();
    Trial::ignorable_test(name.clone(), move || verdict(watched(name, body)?, tools_are_required()))
}

fn verdict(outcome: Outcome, tools_are_required: bool) -> Result<Completion, Failed> {
    match outcome {
        Ok(()) => Ok(Completion::Completed),
        Err(missing) if tools_are_required && missing.is_installable() => Err(missing.into()),
        Err(missing) => Ok(Completion::ignored_with(missing)),
    }
}

/// The name that Rust's own harness would give `function`: its path without the crate.
pub fn name(module_path: &str, function: &str) -> String {
    match module_path.split_once("::") {
        Some((_crate, module)) => format!("{module}::{function}"),
        None => function.to_owned(),
    }
}

fn tools_are_required() -> bool {
    env::var_os("JITPORT_REQUIRE_TOOLS").is_some_and(|value| value == "1")
}

/// Runs `body` on a thread of its own, and abandons that thread if it hangs.
fn watched(
    name: String,
    body: impl FnOnce() -> Outcome + Send + 'static,
) -> Result<Outcome, Failed> {
    let (running, ended) = mpsc::channel::<()>();
    let thread = thread::Builder::new().name(name).spawn(move || {
        let _running = running;
        body()
    })?;
    if ended.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
        return Err(format!("still running after {PATIENCE:?}").into());
    }
    Ok(thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_can_be_installed_is_ever_required() {
        let is_ignored = |missing, required| {
            matches!(verdict(Err(missing), required), Ok(Completion::Ignored { .. }))
        };
        assert!(is_ignored(Missing::new("gdb", "gdb"), false));
        assert!(!is_ignored(Missing::new("gdb", "gdb"), true));
        assert!(is_ignored(Missing::from_host("no protection keys"), true));
    }
}
