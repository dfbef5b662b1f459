//! `jitport run FILE.clif`: compiles Cranelift IR, and runs its `; run:` and `; print:`
//! lines in an isolated executor.

mod call;
mod command;
mod program;
mod source;
mod targets;
#[cfg(test)]
mod tests;
mod values;

use std::fmt::Arguments;
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use jitport::internal::Escaped;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Error;
use program::Program;
use source::Source;
use targets::Target;

/// What is wrong with a file, and on which line if that is known.
struct FileError {
    line: Option<usize>,
    message: String,
}

impl FileError {
    fn new(message: impl ToString) -> Self {
        Self { line: None, message: message.to_string() }
    }

    fn at(line: usize, message: impl ToString) -> Self {
        Self { line: Some(line), ..Self::new(message) }
    }
}

/// Why a file was not run to its end. After an error in the file, the other files still are.
enum Failure {
    File(FileError),
    Output(io::Error),
}

impl From<FileError> for Failure {
    fn from(error: FileError) -> Self {
        Self::File(error)
    }
}

#[derive(Default)]
struct Counts {
    passed: usize,
    failed: usize,
    broken_files: usize,
}

pub(crate) fn run(files: &[PathBuf]) -> Result<ExitCode, Error> {
    // A trap is an ordinary test failure here, and should leave no core file.
    setrlimit(Resource::Core, Rlimit { current: Some(0), ..getrlimit(Resource::Core) })?;
    let mut counts = Counts::default();
    for file in files {
        let name = crate::llvm::shown(file).to_string();
        match run_file(file, &name, &mut counts) {
            Ok(()) => {}
            Err(Failure::Output(error)) => return Err(error.into()),
            Err(Failure::File(FileError { line, message })) => {
                let line = line.map(|line| format!(":{line}")).unwrap_or_default();
                eprintln!("jitport: {name}{line}: {}", Escaped(message.as_bytes()));
                counts.broken_files += 1;
            }
        }
    }
    if counts.passed + counts.failed > 0 {
        writeln!(io::stdout(), "{} passed, {} failed", counts.passed, counts.failed)?;
    }
    Ok(if counts.failed + counts.broken_files == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn run_file(path: &Path, name: &str, counts: &mut Counts) -> Result<(), Failure> {
    let say = |line: Arguments<'_>| writeln!(io::stdout(), "{name}{line}").map_err(Failure::Output);
    let source = Source::read(path)?;
    if let Some(reason) = source.header.reason_to_skip() {
        return say(format_args!(": skipped: {reason}"));
    }
    let file = source.parse()?;
    let commands = command::all(&source, &file)?;
    let targets = targets::of(&source.header, &file.isa_spec)?;
    for Target { label, isa, missing_features } in &targets {
        if !missing_features.is_empty() {
            say(format_args!(
                ": skipped `{label}`: this CPU lacks {}",
                missing_features.join(", ")
            ))?;
            continue;
        } else if targets.len() > 1 {
            say(format_args!(": {label}"))?;
        }
        let program = Program::load(&file, isa.clone())?;
        if commands.is_empty() {
            say(format_args!(": it compiles, and has no `; run:` or `; print:` line"))?;
        }
        for command in &commands {
            let outcome = command.run(&program);
            *if outcome.is_ok() { &mut counts.passed } else { &mut counts.failed } += 1;
            let (Ok(text) | Err(text)) = outcome;
            say(format_args!(":{}: {text}", command.line))?;
        }
    }
    Ok(())
}

/// Cranelift answers some malformed or unsupported input with a panic. This makes that an error.
fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    let usual_hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    panic::set_hook(usual_hook);
    outcome.map_err(|payload| {
        let message = payload.downcast_ref::<String>().map(String::as_str);
        let message = message.or(payload.downcast_ref::<&str>().copied());
        format!("Cranelift gave up: {}", message.unwrap_or("it says no more"))
    })
}
