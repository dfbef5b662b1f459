//! `jitport run`: `llvm-jitlink` links a program into this very process.
//!
//! So the program has our streams and our process id, and its exit status or fatal signal is ours.
//! It ends by calling `exit`. If the connection ends first, linking has failed.

mod handover;
mod inputs;

use std::env;
use std::ffi::OsString;
use std::io::{self, Read};
use std::os::fd::IntoRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use rustix::process::{Signal, set_parent_process_death_signal};

use crate::Error;
use crate::llvm::{Toolchain, shown};
use inputs::{Input, Source};

pub(crate) fn run(files: &[PathBuf], args: &[OsString]) -> Result<ExitCode, Error> {
    let sources: Vec<_> = files.iter().map(|file| Source::new(file)).collect::<Result<_, _>>()?;
    let toolchain = Toolchain::find()?;
    let inputs = inputs::prepare(&toolchain.clang, &sources)?;

    let mut command = linker(&toolchain, &inputs, &files[0], args)?;
    let (socket, inherited) = handover::offer(&mut command)?;
    let cannot_start = |error| format!("cannot start {}: {error}", shown(&toolchain.jitlink));
    let mut linker = command.spawn().map_err(cannot_start)?;
    drop(inherited);
    let mut messages = linker.stderr.take().expect("it is piped");
    let messages = std::thread::spawn(move || {
        let mut bytes = Vec::new();
        messages.read_to_end(&mut bytes).map(|_| String::from_utf8_lossy(&bytes).into_owned())
    });

    match handover::receive(&socket)? {
        Some((input, output)) => {
            let channel = format!("filedescs={},{}", input.into_raw_fd(), output.into_raw_fd());
            if crate::serve([channel.into(), "--quiet-exit".into()]) != ExitCode::SUCCESS {
                linker.kill()?;
            }
        }
        None => drop(socket),
    }

    let status = linker.wait()?;
    let messages = messages.join().expect("reading does not panic")?;
    eprint!("{}", in_users_terms(messages, &inputs));
    Err(format!("cannot link the program (llvm-jitlink ended with {status})").into())
}

/// If `jitport run` is behind this start as an executor, lets that process be the executor.
pub(crate) fn hand_over_channel() -> Option<Result<ExitCode, Error>> {
    let sent = handover::send(env::args_os().nth(1))?;
    Some(sent.map(|()| ExitCode::SUCCESS).map_err(Into::into))
}

#[allow(unsafe_code, reason = "only the child can ask to die with its parent")]
fn linker(
    toolchain: &Toolchain,
    inputs: &[Input],
    name: &Path,
    args: &[OsString],
) -> io::Result<Command> {
    let joined =
        |prefix: &str, rest: &std::ffi::OsStr| OsString::from_iter([prefix.as_ref(), rest]);
    let mut command = Command::new(&toolchain.jitlink);
    command.arg(joined("--oop-executor=", env::current_exe()?.as_ref()));
    command.arg(joined("--orc-runtime=", toolchain.orc_runtime.as_ref()));
    command.arg("--entry=jitport_start").args(inputs.iter().map(|input| &input.path));
    // The start-up code takes the marks off again.
    let args = std::iter::once(name.as_os_str()).chain(args.iter().map(AsRef::as_ref));
    command.arg("--args").args(args.map(|arg| joined("+", arg)));
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    // It has a group of its own, so that a program that handles Ctrl-C keeps its linker.
    command.process_group(0);
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    Ok(command)
}

/// Puts the users' names for files in the place of the linker's.
fn in_users_terms(messages: String, inputs: &[Input]) -> String {
    let mut names: Vec<_> =
        inputs.iter().filter_map(|input| Some((input.path.to_str()?, &input.name))).collect();
    // `fd/1` must not be found inside `fd/12`.
    names.sort_by_key(|(path, _)| std::cmp::Reverse(path.len()));
    names.into_iter().fold(messages, |messages, (path, name)| messages.replace(path, name))
}
