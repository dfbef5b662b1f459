//! Starting a process that inherits some descriptors.

#![allow(unsafe_code, reason = "acts between fork and exec, and asks how `SIGCHLD` is handled")]

use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::{env, io, mem, ptr};

use rustix::fs::{Access, access};
use rustix::io::{Errno, FdFlags, fcntl_setfd};

/// Only this child inherits `descriptors`, whatever other threads spawn meanwhile. They must stay
/// open until this returns.
pub(super) fn spawn(mut command: Command, descriptors: Vec<RawFd>) -> io::Result<Child> {
    let inherit = move || {
        // SAFETY: the caller keeps it open.
        let keep = |&fd| fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, FdFlags::empty());
        Ok(descriptors.iter().try_for_each(keep)?)
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(inherit) };
    // `std` panics if `exec` fails and the program then reaps the child. So the usual reasons are
    // looked for beforehand, and the others lose their error code.
    if program_reaps_children() {
        check_program(&command)?;
    }
    catch_unwind(AssertUnwindSafe(|| command.spawn()))
        .unwrap_or_else(|_| Err(io::Error::other("it could not be executed")))
}

fn program_reaps_children() -> bool {
    // SAFETY: zeros are a value of it, and the call only fills it.
    let action = unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGCHLD, ptr::null(), &raw mut action);
        action
    };
    action.sa_sigaction != libc::SIG_DFL || action.sa_flags & libc::SA_NOCLDWAIT != 0
}

/// Fails if no place where `exec` will look has the program as an executable file.
fn check_program(command: &Command) -> Result<(), Errno> {
    let (program, folder) = (command.get_program(), command.get_current_dir());
    let path = match command.get_envs().find(|(name, _)| *name == "PATH") {
        Some((_, path)) => path.map(Into::into),
        None => env::var_os("PATH"),
    };
    let places = match path {
        _ if program.as_encoded_bytes().contains(&b'/') => vec![PathBuf::new()],
        Some(path) => env::split_paths(&path).collect(),
        None => return Ok(()),
    };
    let mut refusal = Errno::NOENT;
    for place in places {
        match access(folder.unwrap_or(Path::new("")).join(place).join(program), Access::EXEC_OK) {
            Ok(()) => return Ok(()),
            Err(Errno::ACCESS) => refusal = Errno::ACCESS,
            Err(_) => {}
        }
    }
    Err(refusal)
}
