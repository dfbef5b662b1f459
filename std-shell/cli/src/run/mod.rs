//! `jitport run`: `llvm-jitlink` links a program into this very process.
//!
//! So the program has our streams and our process id, and its exit status or fatal signal is ours.
//! It ends by calling `exit`. If the connection ends first, linking has failed.

mod handover;
mod inputs;

use std::env;
use std::ffi::OsString;
use std::io::{self, Read, Seek};
use std::os::fd::IntoRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use jitport::internal::keep_file;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};

use crate::Error;
use crate::llvm::{Toolchain, shown};
use inputs::{Input, Source};

pub(crate) fn run(files: &[PathBuf], args: &[OsString]) -> Result<ExitCode, Error> {
    let sources: Vec<_> = files.iter().map(|file| Source::new(file)).collect::<Result<_, _>>()?;
    let toolchain = Toolchain::find()?;
    let mut inputs = inputs::prepare(&toolchain.clang, &sources)?;

    // Unlike a pipe, a file needs no thread to read it while the program runs.
    let messages = memfd_create("messages", MemfdFlags::CLOEXEC)?;
    let mut command = linker(&toolchain, &inputs, &files[0], args)?;
    command.stderr(messages.try_clone()?);
    let (socket, theirs) = handover::offer(&mut command)?;
    let objects: Vec<_> = inputs.iter_mut().filter_map(|input| input.object.take()).collect();
    objects.iter().try_for_each(|object| fcntl_setfd(object, FdFlags::empty()))?;
    let cannot_start = |error| format!("cannot start {}: {error}", shown(&toolchain.jitlink));
    command.spawn().map_err(cannot_start)?.wait()?;
    drop((command, theirs, objects));

    let channel = handover::receive(&socket)?;
    let (socket, messages) = (keep_file(socket.into())?, keep_file(messages)?);
    if let Some((input, output)) = channel {
        let channel = format!("filedescs={},{}", input.into_raw_fd(), output.into_raw_fd());
        if crate::serve([channel.into(), "--quiet-exit".into()]) != ExitCode::SUCCESS {
            // The executor has printed the reason. The linker is not awaited, since the channel may
            // still be open and keep it running.
            return Ok(ExitCode::FAILURE);
        }
    }
    // The linker has said everything once its end of the socket has closed.
    let mut text = Vec::new();
    socket()?.read_to_end(&mut text)?;
    let mut messages = messages()?;
    messages.rewind()?;
    messages.read_to_end(&mut text)?;
    eprint!("{}", in_users_terms(String::from_utf8_lossy(&text).into_owned(), &inputs));
    Err("cannot link the program".into())
}

/// If the linker of a `jitport run` has started this process, passes the channel to that process.
pub(crate) fn hand_over_channel() -> Option<Result<ExitCode, Error>> {
    let sent = handover::send(env::args_os().nth(1))?;
    Some(sent.map(|()| ExitCode::SUCCESS).map_err(Into::into))
}

#[allow(unsafe_code, reason = "forks once more before it starts the linker")]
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
    command.args(&toolchain.builtins);
    // A `+` keeps the linker from reading an argument as its own option. `start.c` removes it.
    let args = std::iter::once(name.as_os_str()).chain(args.iter().map(AsRef::as_ref));
    command.arg("--args").args(args.map(|arg| joined("+", arg)));
    command.stdin(Stdio::null()).stdout(Stdio::null());
    // It has a group of its own, so that a program that handles Ctrl-C keeps its linker.
    command.process_group(0);
    // A double fork keeps the program's `wait` from seeing the linker. It exits when we do, since
    // its channel closes.
    // SAFETY: this process has one thread so far, so its child may fork again.
    let fork_again = || match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        0 => Ok(()),
        // SAFETY: as above.
        _ => unsafe { libc::_exit(0) },
    };
    // SAFETY: the closure makes only those calls.
    unsafe { command.pre_exec(fork_again) };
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
