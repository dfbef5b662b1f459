//! A program that calls `serve_if_spawned` is an executor only for its own launcher.

#![allow(unsafe_code, reason = "passes descriptors to children")]

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::{env, fs};

use jitport::controller::Launcher;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::run;
use jitport_tests::tools::Missing;
use jitport_tests::workshop::Workshop;
use jitport_tests::{emulator, sanitizer, tests};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, send, socketpair};

use crate::{CHANNELS, INCREMENT, this_program_over};

const AS_EXECUTOR: &str = "--jitport-executor";
const REPLACES_ITSELF: &str = "--replace-own-file";

pub(crate) fn tests() -> Vec<Trial> {
    let mut all = tests![
        no_channel_in_the_arguments_makes_it_an_executor,
        a_launchers_message_counts_only_from_this_program,
        it_is_its_own_executor_after_its_file_was_replaced,
    ];
    all.extend(tests![for CHANNELS =>
        an_executors_command_line_is_of_no_use_to_anyone_else,
        root_may_have_its_executor_run_as_another_user,
    ]);
    all
}

/// What `main` does with the arguments that these tests give it.
pub(crate) fn be_subject_if_asked() -> Option<ExitCode> {
    match env::args().nth(1)?.as_str() {
        AS_EXECUTOR => println!("main ran with {}", Vec::from_iter(env::args().skip(1)).join(" ")),
        REPLACES_ITSELF => {
            let path = env::current_exe().unwrap();
            fs::remove_file(&path).and_then(|()| fs::write(&path, "another program")).unwrap();
            CHANNELS.map(this_program_over).iter().for_each(assert_works);
        }
        _ => return None,
    }
    Some(ExitCode::SUCCESS)
}

fn assert_works(launcher: &Launcher) {
    let executor = launcher.spawn().unwrap();
    assert_eq!(executor.run_int(executor.load(INCREMENT).unwrap().addr(), 1).unwrap(), 2);
}

/// Runs this program with `args`, in which each of `numbers` is a copy of `file`.
#[track_caller]
fn assert_main_runs(mut command: Command, args: &str, file: &impl AsRawFd, numbers: Vec<i32>) {
    let file = file.as_raw_fd();
    let inherit = move || {
        for &number in &numbers {
            // SAFETY: the child is about to start another program.
            unsafe { (libc::dup2(file, number), libc::fcntl(number, libc::F_SETFD, 0)) };
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.args(args.split(' ')).pre_exec(inherit) };
    run(&mut command).assert_stdout(&format!("main ran with {args}\n")).assert_status(0);
}

fn no_channel_in_the_arguments_makes_it_an_executor() -> Outcome {
    let (socket, _peer) = UnixStream::pair().unwrap();
    for rest in ["", " stdio", " 0 1", " filedescs=100,100", " 100 stdio", " 100 100", " --help"] {
        let args = format!("{AS_EXECUTOR}{rest}");
        assert_main_runs(emulator::this_program(), &args, &socket, vec![100]);
    }
    Ok(())
}

/// The parent is this very program, with a channel of its own, as the executor's code would be.
fn an_executors_command_line_is_of_no_use_to_anyone_else(channel: &str) -> Outcome {
    emulator::rule_out("the kernel to start this program")?;
    let executor = this_program_over(channel).spawn().unwrap();
    let in_proc = |name| format!("/proc/{}/{name}", executor.process_id().unwrap());
    let line = fs::read_to_string(in_proc("cmdline")).unwrap();
    let args = Vec::from_iter(line.split_terminator('\0').skip(1)).join(" ");
    let numbers = args.split(|it: char| !it.is_ascii_digit()).filter_map(|it| it.parse().ok());

    let mut copy = emulator::this_program();
    let environment = fs::read_to_string(in_proc("environ")).unwrap();
    copy.envs(environment.split('\0').filter_map(|entry| entry.split_once('=')));
    let (socket, _peer) = UnixStream::pair().unwrap();
    assert_main_runs(copy, &args, &socket, numbers.collect());
    Ok(())
}

/// A copy of this program, which is another program as far as the kernel knows.
fn copy_of_this_program(workshop: &Workshop) -> Result<Command, Missing> {
    emulator::rule_out("the kernel to start this program")?;
    let copy = workshop.path().join("copy");
    // A file that this process has written may still be open in another test's child.
    run(Command::new("cp").arg(env::current_exe().unwrap()).arg(&copy)).assert_status(0);
    Ok(Command::new(copy))
}

fn a_launchers_message_counts_only_from_this_program() -> Outcome {
    let workshop = Workshop::new();
    let other_program = copy_of_this_program(&workshop)?;
    let (sender, token) =
        socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
    send(sender, b"started by jitport's Launcher::this_program", SendFlags::empty()).unwrap();
    let args = format!("{AS_EXECUTOR} 100 --version");
    assert_main_runs(other_program, &args, &token, vec![100]);

    // The imitation was exact, since this program accepts it.
    let (mut this, token) = (emulator::this_program(), token.as_raw_fd());
    // SAFETY: the closure only makes a system call.
    unsafe { this.args(args.split(' ')).pre_exec(move || Ok(_ = libc::dup2(token, 100))) };
    assert!(run(&mut this).stdout.starts_with("jitport-executor "));
    Ok(())
}

fn it_is_its_own_executor_after_its_file_was_replaced() -> Outcome {
    let workshop = Workshop::new();
    run(copy_of_this_program(&workshop)?.arg(REPLACES_ITSELF)).assert_status(0);
    Ok(())
}

fn root_may_have_its_executor_run_as_another_user(channel: &str) -> Outcome {
    const NOBODY: u32 = 65534;
    emulator::rule_out("the kernel to start this program")?;
    sanitizer::rule_out("to run as a user who cannot write its reports")?;
    if !rustix::process::geteuid().is_root() {
        return Err(Missing::from_host("only root can act as another user"));
    }
    assert_works(&this_program_over(channel).configure(|it| _ = it.uid(NOBODY).gid(NOBODY)));
    Ok(())
}
