//! Tests that each have a process to themselves, because they fork or change what it may do.

use std::{env, process::ExitCode};

use crate::{
    emulator,
    harness::{self, Outcome},
    process,
    tools::Missing,
};

/// A test's name and body.
pub type Case = (String, Box<dyn FnOnce() -> Outcome>);

/// The status of a case that printed what the host lacks.
const HOST_LACKS: u8 = 77;
/// The status of a case that printed which tool is not installed.
const TOOL_IS_MISSING: u8 = 78;

/// Defines `cases()`, which lists functions as [`tests!`](crate::tests) does.
#[macro_export]
macro_rules! cases {
    (for $values:expr => $($function:ident),* $(,)?) => {
        pub(crate) fn cases() -> Vec<$crate::alone::Case> {
            let mut cases = Vec::<$crate::alone::Case>::new();
            $(for value in $values {
                let name = $crate::harness::name(module_path!(), stringify!($function));
                cases.push((format!("{name}::{value}"), Box::new(move || $function(value))));
            })*
            cases
        }
    };
    ($($function:ident),* $(,)?) => {
        pub(crate) fn cases() -> Vec<$crate::alone::Case> {
            let name = |function| $crate::harness::name(module_path!(), function);
            vec![$((name(stringify!($function)), Box::new($function))),*]
        }
    };
}

/// Runs the cases that the command line selects, each on the main thread of a new process.
pub fn run(lists: impl IntoIterator<Item = Vec<Case>>) -> ExitCode {
    let mut cases = lists.into_iter().flatten();
    if let [_, flag, wanted] = &env::args().collect::<Vec<_>>()[..]
        && flag == "--in-this-process"
    {
        let (_, case) = cases.find(|(name, _)| name == wanted).expect("a case of that name");
        let Err(missing) = case() else { return ExitCode::SUCCESS };
        print!("{missing}");
        return if missing.is_installable() { TOOL_IS_MISSING } else { HOST_LACKS }.into();
    }
    harness::run([cases
        .map(|(name, _)| harness::test(name.clone(), move || in_new_process(&name)))
        .collect()])
}

fn in_new_process(name: &str) -> Outcome {
    let finished = process::run(emulator::this_program().args(["--in-this-process", name]));
    match finished.status.code().and_then(|code| u8::try_from(code).ok()) {
        Some(HOST_LACKS) => return Err(Missing::from_host(finished.stdout)),
        Some(TOOL_IS_MISSING) => return Err(Missing::because(finished.stdout)),
        _ => finished.assert_status(0),
    };
    Ok(())
}
