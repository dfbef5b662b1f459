//! Starting a process that inherits some descriptors.
//!
//! `fork` would copy the program's page tables, run its fork handlers, and leave its memory and its
//! heaps copy-on-write. `std` forks for any command that passes a descriptor on, so this calls
//! `posix_spawn` itself. Only a command that the user has configured is left to `std`, which does
//! not reveal all that was set on it.

#![allow(unsafe_code, reason = "calls `posix_spawn`, and acts between fork and exec")]

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString, c_char, c_int};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Arc;
use std::{env, io, iter, mem, ptr};

use rustix::fs::{Access, access};
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::Pid;

type Configure = dyn Fn(&mut Command) + Send + Sync;

/// What a launcher's user has chosen for each process.
#[derive(Clone, Default)]
pub(super) struct Settings {
    pub(super) args: Vec<OsString>,
    pub(super) variables: Vec<(OsString, OsString)>,
    /// By their numbers.
    pub(super) streams: [Option<Arc<OwnedFd>>; 3],
    pub(super) configure: Option<Arc<Configure>>,
}

/// A process that has started.
pub(super) struct Process {
    pub(super) pid: Pid,
    /// Keeps the pipes open that `Launcher::configure` may have asked for.
    _streams: Option<Child>,
}

impl Settings {
    /// Starts `command`, which has only a program and arguments, with `name` as its `argv[0]`.
    /// Only this child inherits `descriptors`, whatever other threads spawn meanwhile.
    pub(super) fn spawn(
        &self,
        mut command: Command,
        name: &OsStr,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<Process> {
        command.envs(self.variables.iter().map(|(name, value)| (name, value)));
        let Some(configure) = &self.configure else {
            let streams =
                (0..).zip(&self.streams).filter_map(|(n, it)| Some((it.as_ref()?.as_fd(), n)));
            let inherited = descriptors.iter().map(|&fd| (fd, fd.as_raw_fd()));
            // A `Command` would put a placeholder for an argument that holds a zero byte.
            let args = iter::once(name).chain(command.get_args()).map(Into::into);
            let args = CStrings::new(args.chain(self.args.iter().cloned()))?;
            let pid = posix_spawn(&command, &args, inherited.chain(streams))?;
            return Ok(Process { pid, _streams: None });
        };
        let setters =
            [Command::stdin::<OwnedFd>, Command::stdout::<OwnedFd>, Command::stderr::<OwnedFd>];
        for (set, stream) in setters.into_iter().zip(&self.streams) {
            if let Some(stream) = stream {
                set(&mut command, stream.try_clone()?);
            }
        }
        configure(command.args(&self.args));
        let child = fork_and_exec(command, descriptors.iter().map(AsRawFd::as_raw_fd).collect())?;
        Ok(Process { pid: Pid::from_child(&child), _streams: Some(child) })
    }
}

/// Gives the child each of `descriptors` under the number beside it. As with `std`, the child has
/// this thread's signal mask, and the default action for `SIGPIPE`.
fn posix_spawn<'a>(
    command: &Command,
    args: &CStrings,
    descriptors: impl Iterator<Item = (BorrowedFd<'a>, RawFd)>,
) -> io::Result<Pid> {
    let program = match find_program(command) {
        // Under Valgrind and qemu-user, `posix_spawn` does not learn that `exec` has failed.
        Err(Errno::NOENT) => return Err(Errno::NOENT.into()),
        found => found.unwrap_or_else(|_| command.get_program().into()),
    };
    let program = CString::new(program.into_os_string().into_encoded_bytes())?;
    let added = command.get_envs().filter_map(|(name, value)| Some((name.into(), value?.into())));
    let variables = BTreeMap::from_iter(env::vars_os().chain(added)).into_iter();
    let variables = CStrings::new(variables.map(|(name, value)| [name, value].join("=".as_ref())))?;
    // Before glibc 2.29, `dup2` of a descriptor onto itself leaves it to be closed by `exec`. The
    // copies also lie above the standard streams, so no action overwrites the source of another.
    let copies = descriptors.map(|(fd, number)| Ok((fd.try_clone_to_owned()?, number)));
    let copies: Vec<_> = copies.collect::<io::Result<_>>()?;

    let check = |code: c_int| (code == 0).then_some(()).ok_or(io::Error::from_raw_os_error(code));
    let mut pid = 0;
    // SAFETY: zeros are a value of each structure, which is initialized, used in place and
    // destroyed. On Linux initializing cannot fail. The arrays and the copies outlive the call.
    unsafe {
        let (mut actions, mut attributes, mut sigpipe) = mem::zeroed();
        libc::posix_spawn_file_actions_init(&raw mut actions);
        libc::posix_spawnattr_init(&raw mut attributes);
        libc::sigaddset(&raw mut sigpipe, libc::SIGPIPE);
        libc::posix_spawnattr_setsigdefault(&raw mut attributes, &raw const sigpipe);
        libc::posix_spawnattr_setflags(&raw mut attributes, libc::POSIX_SPAWN_SETSIGDEF as _);
        let outcome = copies.iter().try_for_each(|(copy, number)| {
            check(libc::posix_spawn_file_actions_adddup2(
                &raw mut actions,
                copy.as_raw_fd(),
                *number,
            ))
        });
        let outcome = outcome.and_then(|()| {
            let (args, variables) = (args.pointers.as_ptr(), variables.pointers.as_ptr());
            check(libc::posix_spawnp(
                &raw mut pid,
                program.as_ptr(),
                &raw const actions,
                &raw const attributes,
                args,
                variables,
            ))
        });
        libc::posix_spawnattr_destroy(&raw mut attributes);
        libc::posix_spawn_file_actions_destroy(&raw mut actions);
        outcome?;
    }
    Ok(Pid::from_raw(pid).expect("a child's id is not zero"))
}

/// An array of strings, as `exec` takes it.
struct CStrings {
    pointers: Vec<*mut c_char>,
    _strings: Vec<CString>,
}

impl CStrings {
    fn new(strings: impl Iterator<Item = OsString>) -> io::Result<Self> {
        let strings = strings.map(|it| CString::new(it.into_encoded_bytes()));
        let strings: Vec<_> = strings.collect::<Result<_, _>>()?;
        let pointers = strings.iter().map(|it| it.as_ptr().cast_mut()).chain([ptr::null_mut()]);
        Ok(Self { pointers: pointers.collect(), _strings: strings })
    }
}

/// `descriptors` must stay open until this returns.
fn fork_and_exec(mut command: Command, descriptors: Vec<RawFd>) -> io::Result<Child> {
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
        find_program(&command)?;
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

/// The first place where `exec` will look that has the program as an executable file.
fn find_program(command: &Command) -> Result<PathBuf, Errno> {
    let (program, folder) = (command.get_program(), command.get_current_dir());
    let path = match command.get_envs().find(|(name, _)| *name == "PATH") {
        Some((_, path)) => path.map(Into::into),
        None => env::var_os("PATH"),
    };
    let places = match path {
        _ if program.as_encoded_bytes().contains(&b'/') => vec![PathBuf::new()],
        Some(path) => env::split_paths(&path).collect(),
        None => return Ok(program.into()),
    };
    let mut refusal = Errno::NOENT;
    for place in places {
        let file = folder.unwrap_or(Path::new(".")).join(place).join(program);
        match access(&file, Access::EXEC_OK) {
            Ok(()) if !file.is_dir() => return Ok(file),
            Ok(()) => refusal = Errno::ACCESS,
            Err(Errno::NOENT | Errno::NOTDIR) => {}
            Err(other) => refusal = other,
        }
    }
    Err(refusal)
}
