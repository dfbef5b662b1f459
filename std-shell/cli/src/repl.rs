//! `jitport repl`: LLVM's clang-repl, on an executor that recovers from bad cells.
//!
//! Both are children of this process. When the executor ends, clang-repl would go on prompting and
//! fail every cell, so it is ended too.

#![allow(unsafe_code, reason = "sets up its children between `fork` and `exec`")]

use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode, ExitStatus};
use std::{env, io};

use jitport::internal::Mask;
use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::process::{Signal, WaitId, WaitIdOptions, set_parent_process_death_signal, waitid};
use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};

use crate::llvm::{Interpreter, joined, shown};
use crate::{Error, handover};

/// `-g1` gives reports their lines. Without the last, each `assert` in a cell draws a warning.
const DEFAULTS: [&str; 3] =
    ["-g1", "-fdebug-compilation-dir=.", "-Wno-predefined-identifier-outside-function"];

pub(crate) fn run(flags: &[OsString]) -> Result<ExitCode, Error> {
    jitport::internal::limits_from_environment()?;
    if let Some(flag) = flags.iter().find(|flag| flag.as_encoded_bytes().contains(&b',')) {
        return Err(format!("clang-repl would split {} at its comma", shown(flag.as_ref())).into());
    }
    let Interpreter { clang_repl, orc_runtime } = Interpreter::find()?;
    let terminal = tcgetattr(io::stdin()).ok();
    block_interrupts();

    let mut command = Command::new(&clang_repl);
    command.arg(joined("--oop-executor=", env::current_exe()?));
    command.arg(joined("--orc-runtime=", orc_runtime));
    let flags = DEFAULTS.map(OsString::from).into_iter().chain(flags.iter().cloned());
    command.args(flags.map(|flag| joined("--Xcc=", flag)));
    let (socket, theirs) = handover::offer(&mut command)?;
    let cannot_start = |error| format!("cannot start {}: {error}", shown(&clang_repl));
    let mut controller = spawn(command).map_err(cannot_start)?;
    drop(theirs);
    let Some(channel) = handover::receive(socket)? else { return Ok(code(controller.wait()?)) };

    // This process keeps the channel open too, so that clang-repl does not complain of its end.
    let mut command = Command::new(env::current_exe()?);
    command.arg(format!("filedescs={},{}", channel.0.as_raw_fd(), channel.1.as_raw_fd()));
    command.args(["--recover", "--quiet-exit"]);
    [&channel.0, &channel.1].into_iter().try_for_each(|end| fcntl_setfd(end, FdFlags::empty()))?;
    let mut executor = spawn(command)?;

    retry_on_intr(|| waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT))?;
    let failure = controller.try_wait()?.filter(|status| !status.success());
    let status = executor.wait()?;
    controller.kill()?;
    controller.wait()?;
    // clang-repl's line editor may have been reading.
    let _ = terminal.map(|terminal| tcsetattr(io::stdin(), OptionalActions::Now, &terminal));
    Ok(code(failure.unwrap_or(status)))
}

/// Ctrl-C goes to all three processes, and only the executor is to take it.
fn block_interrupts() {
    Mask::of(&[libc::SIGINT]).block();
}

/// Starts a child that ends when this process does.
fn spawn(mut command: Command) -> io::Result<Child> {
    let prepare = || {
        block_interrupts();
        Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
    };
    // SAFETY: the closure makes only system calls.
    unsafe { command.pre_exec(prepare) }.spawn()
}

/// As a shell gives it.
fn code(status: ExitStatus) -> ExitCode {
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
