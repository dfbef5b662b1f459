//! `llvm-jitlink` links the program into this very process, which is its executor.
//!
//! So the program has our streams and our process id, and its exit status or fatal signal is ours.
//! It ends by calling `exit`. If the connection ends first, linking has failed.
//!
//! The JIT linker takes each object when it is first needed, so it would run constructors in any
//! order and skip an object that nothing refers to. Hence `ld -r` first merges all into one, and
//! `start.c` runs the constructors and destructors. That also spares the ORC runtime, with which
//! the linker registers no debug information.

mod obstacles;

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::{env, io};

use rustix::io::{FdFlags, fcntl_setfd};

pub(super) use obstacles::obstacle_in_flags;

use super::cache::Dependencies;
use super::command_line::{CommandLine, ForLinker};
use super::compile::{Compiler, Object};
use super::link;
use crate::llvm::{Toolchain, joined, shown};
use crate::{Error, handover};

/// The option that names the executor, up to LLVM 23 and in the development line. They are tried in
/// turn, since asking the linker would slow every run.
const LAUNCH_OPTIONS: [&str; 2] = ["--oop-executor=", "--oop-launch="];

/// Makes one object of the program. The inner error is why it has to be linked natively instead.
pub(super) fn merge(
    compiler: &Compiler<'_>,
    objects: &[Object<'_>],
) -> Result<Result<PathBuf, String>, Error> {
    for object in objects {
        if let Some(obstacle) = obstacles::obstacle_in_object(&fs::read(&object.path)?) {
            return Ok(Err(obstacle));
        }
    }
    const SCRIPT: &str = include_str!("merge.ld");
    let script = compiler.cache.get(SCRIPT, |path, _| {
        fs::write(path, SCRIPT)?;
        Ok(Some(Dependencies::new(Vec::new(), &[], &[])))
    })?;
    let start = compiler.built_in(include_str!("start.c"), &[])?;
    let archives = compiler.line.for_linker.iter().filter(|it| matches!(it, ForLinker::Archive(_)));

    // `-d` gives common symbols their room. Of each COMDAT group, one copy stays.
    let mut arguments =
        ["-r", "-Wl,-d,--force-group-allocation", "-T"].map(OsString::from).to_vec();
    arguments.extend([script.into(), start.into()]);
    arguments.extend(objects.iter().map(|object| object.path.clone().into()));
    arguments.push("-Wl,--start-group".into());
    arguments.extend(archives.map(|archive| archive.word().into()));
    arguments.extend(["-Wl,--end-group", "-lgcc"].map(OsString::from));
    let Ok(merged) = link::link(compiler, objects, &arguments)? else {
        return Ok(Err("its objects cannot be merged".into()));
    };
    Ok(obstacles::obstacle_in_program(&fs::read(&merged)?).map_or(Ok(merged), Err))
}

/// Runs the `merged` program. It returns only if something fails: `None` if that is the link.
pub(super) fn run(
    toolchain: &Toolchain,
    merged: File,
    line: &CommandLine,
) -> Result<Option<ExitCode>, Error> {
    let mut channels = LAUNCH_OPTIONS.iter().map(|option| start(toolchain, option, &merged, line));
    let Some((input, output)) = channels.find_map(Result::transpose).transpose()? else {
        return Ok(None);
    };
    drop(merged);
    let channel = format!("filedescs={},{}", input.into_raw_fd(), output.into_raw_fd());
    let status = crate::serve([channel.into(), "--quiet-exit".into(), "--recover=false".into()]);
    Ok((status != ExitCode::SUCCESS).then_some(status))
}

/// Starts the linker. Returns its channel, unless it ends without one.
fn start(
    toolchain: &Toolchain,
    launch_option: &str,
    merged: &File,
    line: &CommandLine,
) -> Result<Option<(OwnedFd, OwnedFd)>, Error> {
    let mut command = linker(toolchain, launch_option, merged, line)?;
    let (socket, theirs) = handover::offer(&mut command)?;
    let cannot_start = |error| format!("cannot start {}: {error}", shown(&toolchain.jitlink));
    command.spawn().map_err(cannot_start)?.wait()?;
    drop((command, theirs));
    Ok(handover::receive(socket)?)
}

#[allow(unsafe_code, reason = "forks once more before it starts the linker")]
fn linker(
    toolchain: &Toolchain,
    launch_option: &str,
    merged: &File,
    line: &CommandLine,
) -> io::Result<Command> {
    fcntl_setfd(merged, FdFlags::empty())?;
    let mut command = Command::new(&toolchain.jitlink);
    command.arg(joined(launch_option, env::current_exe()?));
    command.args(["--entry=jitport_start", &format!("/proc/self/fd/{}", merged.as_raw_fd())]);
    // A `+` keeps the linker from reading an argument as its own option. `start.c` removes it.
    let args = std::iter::once(line.name()).chain(line.args.iter().map(AsRef::as_ref));
    command.arg("--args").args(args.map(|arg| joined("+", arg)));
    // It complains when the program exits, and the system's linker has better words for errors.
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    // It has a group of its own, so that a program that handles Ctrl-C keeps its linker.
    command.process_group(0);
    // A double fork keeps the program's `wait` from seeing the linker. It exits when we do, since
    // its channel closes.
    // SAFETY: this process has one thread by now, so its child may fork again.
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
