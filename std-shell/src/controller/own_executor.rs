//! A program that is its own executor, and how it knows that its own launcher started it.
//!
//! Arguments prove nothing, since anyone may have chosen them. So they only name an inherited socket,
//! the *token*. It holds a message that nothing but a launcher sends, and the kernel says which
//! process made it. That must be a process of this user, or of root, that runs this program.

#![allow(unsafe_code, reason = "takes an inherited descriptor over, and serves a controller")]

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::net::sockopt::{set_socket_passcred, socket_type};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socketpair,
};
use rustix::process::{Pid, geteuid, getppid};

use crate::diagnostics;
use crate::os::above_standard_streams;
use crate::ring::Credentials;

/// The first argument. The token's number follows, and then the executor's arguments.
const AS_EXECUTOR: &str = "--jitport-executor";

const MESSAGE: &[u8] = b"started by jitport's Launcher::this_program";

/// This names the running program even after its file was replaced.
pub(super) const THIS_PROGRAM: &str = "/proc/self/exe";

static CAN_SERVE: AtomicBool = AtomicBool::new(false);

/// If this program's [`Launcher::this_program`](super::Launcher::this_program) started this
/// process, serves as its executor and exits. Call it first in `main`.
///
/// Otherwise it returns, whatever the arguments and the environment are. A program that runs with
/// more privileges than the user who started it, such as a setuid one, cannot be its own executor.
///
/// The launcher hands down a socket that holds a message of its own. The kernel must confirm that
/// the parent made that socket, belongs to this user or to root, and runs this program. The last is
/// not checked where the kernel hides it, as for a parent that may not be traced.
pub fn serve_if_spawned() {
    let is_privileged = crate::os::is_privileged();
    let mut args = env::args_os().skip(1);
    let claim = args.next().filter(|first| first == AS_EXECUTOR);
    let Some(token) = claim.and_then(|_| find_token(args.next()?.to_str()?.parse().ok()?)) else {
        return CAN_SERVE.store(!is_privileged, Ordering::Relaxed);
    };
    let status = match is_from_this_program(token) {
        // Another program has imitated a launcher. `CAN_SERVE` stays unset: if this was a real
        // launcher after all, each process would run `main` and start the next.
        Ok(false) => return,
        Ok(true) if !is_privileged => {
            // SAFETY: our launcher made the token, and started this process for this alone.
            unsafe {
                drop(OwnedFd::from_raw_fd(token.as_raw_fd()));
                crate::executor::main(args)
            }
        }
        // This may well be a real launcher's child, which must not run `main` a second time.
        refusal => {
            let why = refusal.err().unwrap_or("this process has more privileges than its user");
            diagnostics::print(format_args!("cannot be an executor: {why}"));
            ExitCode::FAILURE
        }
    };
    process::exit(i32::from(status != ExitCode::SUCCESS));
}

/// The descriptor `number`, if it looks like a token. It is left as it is.
fn find_token(number: RawFd) -> Option<BorrowedFd<'static>> {
    // SAFETY: a number that is not open only fails the checks.
    let socket =
        (number > libc::STDERR_FILENO).then(|| unsafe { BorrowedFd::borrow_raw(number) })?;
    socket_type(socket).ok().filter(|&kind| kind == SocketType::SEQPACKET)?;
    let mut message = [0; MESSAGE.len() + 1];
    let (len, _) = recv(socket, &mut message, RecvFlags::PEEK | RecvFlags::DONTWAIT).ok()?;
    (message[..len] == *MESSAGE).then_some(socket)
}

/// Whether a process that runs this program made the token. An error says why this process must
/// refuse to serve, whoever made it.
fn is_from_this_program(token: BorrowedFd<'_>) -> Result<bool, &'static str> {
    let creator = Credentials::of(token).ok();
    // Root may have its executor run as someone else.
    let Some(creator) = creator.filter(|it| [geteuid().as_raw(), 0].contains(&it.uid)) else {
        return Err("its launcher belongs to another user");
    };
    let runs_this_program = runs_this_program(creator.pid);
    // If the creator is still our parent, then no other process had its id during the check above.
    // gVisor names the thread that sent the message.
    let parent = Pid::as_raw(getppid()).cast_unsigned();
    let is_parents_thread = || fs::metadata(format!("/proc/{parent}/task/{}", creator.pid)).is_ok();
    if parent != creator.pid && !is_parents_thread() {
        return Err("its launcher has gone");
    }
    // The kernel hides which program root runs, or a process that may not be traced. These are
    // accepted, since either could run any code as this user without our help.
    Ok(runs_this_program.unwrap_or(true))
}

fn runs_this_program(pid: u32) -> io::Result<bool> {
    let (ours, theirs) = (fs::metadata(THIS_PROGRAM)?, fs::metadata(format!("/proc/{pid}/exe"))?);
    if (ours.dev(), ours.ino()) == (theirs.dev(), theirs.ino()) {
        return Ok(true);
    }
    // Under Valgrind or qemu-user, the process's program is that tool, which has mapped this one.
    let inode = ours.ino().to_string();
    let maps_it = |line: String| line.split(' ').nth(4) == Some(&inode);
    let maps = BufReader::new(File::open(format!("/proc/{pid}/maps"))?);
    Ok(maps.lines().map_while(Result::ok).any(maps_it))
}

/// A command that starts this program as an executor, and the descriptors that it must inherit.
pub(super) fn command() -> io::Result<(Command, Vec<OwnedFd>)> {
    // Without the call, each child would run `main` and spawn another.
    if !CAN_SERVE.load(Ordering::Relaxed) {
        return Err(io::Error::other(
            "to be its own executor, a program must call `serve_if_spawned` first in `main` \
             (in tests, use `serve_before_main!`), and must not be setuid",
        ));
    }
    let (sender, token) =
        socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    // gVisor does not say who made a socket, but with this it says who sent the message.
    set_socket_passcred(&token, true)?;
    send(sender, MESSAGE, SendFlags::NOSIGNAL)?;
    let (token, program) = (above_standard_streams(token)?, program_under_valgrind());
    let mut command = match &program {
        Some(program) => Command::new(format!("/proc/self/fd/{}", program.as_raw_fd())),
        None => Command::new(THIS_PROGRAM),
    };
    command.arg0(own_name());
    command.arg(AS_EXECUTOR).arg(token.as_raw_fd().to_string());
    Ok((command, program.into_iter().chain([token]).collect()))
}

/// The `argv[0]` of this process, which its executor gets too.
pub(super) fn own_name() -> OsString {
    env::args_os().next().unwrap_or_default()
}

/// Under Valgrind, starting [`THIS_PROGRAM`] starts Valgrind, but opening it gives the program.
fn program_under_valgrind() -> Option<OwnedFd> {
    let opened = File::open(THIS_PROGRAM).ok()?;
    let differs = opened.metadata().ok()?.ino() != fs::metadata(THIS_PROGRAM).ok()?.ino();
    differs.then(|| above_standard_streams(opened.into()).ok())?
}
