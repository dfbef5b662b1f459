//! TCP, and standard input and output.

#![expect(unsafe_code, reason = "a namespace is entered between fork and exec")]

use std::{
    fs,
    io::{self, Read},
    net::{SocketAddr, TcpListener, TcpStream},
    os::unix::process::CommandExt,
    process::Command,
    thread,
};

use jitport_tests::{
    binaries,
    harness::{Outcome, Trial},
    process::{Process, run, stdout_of},
    tests,
    tools::Missing,
    transcript::Transcript,
    workshop::source,
};

use crate::controller::{
    Channel, Executor,
    frame::{Frame, HANGUP},
};

const LOOPBACKS: [&str; 2] = ["127.0.0.1", "[::1]"];

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![for LOOPBACKS =>
        it_listens_on_the_host_given_and_no_other,
        it_connects,
        another_user_is_turned_away,
        another_user_can_be_let_in,
        another_users_listener_needs_permission,
    ];
    tests.extend(tests![
        a_listener_beyond_loopback_needs_permission,
        connecting_beyond_loopback_needs_permission,
        an_address_that_cannot_be_used_is_named,
        a_hangup_ends_it_while_the_peer_stays_open_and_calls_are_stuck,
    ]);
    tests.extend(tests![for Channel::ALL => the_programs_streams_are_not_the_channel]);
    tests
}

fn executor(arguments: &[&str]) -> Command {
    let mut command = Command::new(binaries::executor());
    command.args(arguments);
    command
}

fn bind(host: &str) -> Result<TcpListener, Missing> {
    TcpListener::bind(format!("{host}:0"))
        .map_err(|error| Missing::from_host(format!("cannot bind {host}: {error}")))
}

/// Starts an executor that listens on port 0, and returns the address that it prints.
fn listening(command: &mut Command) -> (Process, SocketAddr) {
    let output = Transcript::of_stdout(command);
    let process = Process::spawn(command);
    (process, output.line_after("listening on ").parse().unwrap())
}

fn connect((process, address): (Process, SocketAddr)) -> Executor {
    Executor::over_tcp(process, TcpStream::connect(address).unwrap())
}

/// The addresses on which the process listens, as the kernel prints them.
fn listeners(process: &Process) -> Vec<String> {
    let in_proc = |name| format!("/proc/{}/{name}", process.id());
    let open: Vec<_> = fs::read_dir(in_proc("fd"))
        .unwrap()
        .filter_map(|entry| fs::read_link(entry.unwrap().path()).ok())
        .collect();
    let tables =
        ["net/tcp", "net/tcp6"].map(|name| fs::read_to_string(in_proc(name)).unwrap_or_default());
    let listener = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let is_its = open.contains(&format!("socket:[{}]", fields[9]).into());
        (is_its && fields[3] == "0A").then(|| fields[1].to_owned())
    };
    tables.concat().lines().filter_map(listener).collect()
}

fn it_listens_on_the_host_given_and_no_other(host: &str) -> Outcome {
    bind(host)?;
    for form in ["listen", "tcp:listen"] {
        let (process, address) = listening(&mut executor(&[&format!("{form}={host}:0")]));
        let words = if address.is_ipv4() { "0100007F" } else { "00000000000000000000000001000000" };
        assert_eq!(listeners(&process), [format!("{words}:{:04X}", address.port())]);
        let mut executor = connect((process, address));
        executor.assert_works();
        assert_eq!(listeners(executor.process()), [""; 0]);
        executor.close_cleanly();
    }
    Ok(())
}

fn it_connects(host: &str) -> Outcome {
    let listener = bind(host)?;
    let argument = format!("tcp:connect={}", listener.local_addr().unwrap());
    let process = Process::spawn(&mut executor(&[&argument]));
    let mut executor = Executor::over_tcp(process, listener.accept().unwrap().0);
    executor.assert_works();
    executor.close_cleanly();
    Ok(())
}

const NOBODY: u32 = 65534;

/// How many bytes of a first header the executor sends to [`NOBODY`].
fn bytes_for_nobody(address: SocketAddr) -> String {
    let script = r#"exec <"/dev/tcp/$0/$1" && head -c 32 | wc -c"#;
    let mut bash = Command::new("bash");
    bash.args(["-c", script, &address.ip().to_string(), &address.port().to_string()]);
    stdout_of(bash.uid(NOBODY).gid(NOBODY).current_dir("/"))
}

fn be_root() -> Result<(), Missing> {
    let is_root = rustix::process::geteuid().is_root();
    is_root.then_some(()).ok_or_else(|| Missing::from_host("only root can act as another user"))
}

fn another_user_is_turned_away(host: &str) -> Outcome {
    be_root().and(bind(host))?;
    let (process, address) = listening(&mut executor(&[&format!("listen={host}:0")]));
    assert_eq!(bytes_for_nobody(address), "0\n");
    let mut executor = connect((process, address));
    executor.assert_works();
    executor.close().assert_status(0).assert_complained_of("belongs to user 65534");
    Ok(())
}

fn another_user_can_be_let_in(host: &str) -> Outcome {
    be_root().and(bind(host))?;
    let mut command = executor(&[&format!("listen={host}:0")]);
    let (process, address) = listening(command.env("JITPORT_ALLOW_OTHER_USERS", "1"));
    assert_eq!(bytes_for_nobody(address), "32\n");
    process.finish().assert_status(0).assert_quiet();
    Ok(())
}

/// A socket belongs to the user of the thread that made it, and the raw call changes one thread's.
fn as_nobody<T: Send>(act: impl FnOnce() -> T + Send) -> T {
    let become_nobody_and_act = || {
        rustix::thread::set_thread_uid(rustix::thread::Uid::from_raw(NOBODY)).unwrap();
        act()
    };
    thread::scope(|scope| scope.spawn(become_nobody_and_act).join().unwrap())
}

fn another_users_listener_needs_permission(host: &str) -> Outcome {
    be_root()?;
    let listener = as_nobody(|| bind(host))?;
    let argument = format!("tcp:connect={}", listener.local_addr().unwrap());
    let bytes_received = || {
        as_nobody(|| listener.accept().unwrap().0.take(32).read_to_end(&mut Vec::new()).unwrap())
    };
    for accepts_at_once in [false, true] {
        let process = Process::spawn(&mut executor(&[&argument]));
        let early = accepts_at_once.then(bytes_received);
        process.finish().assert_status(1).assert_complained_of("belongs to user 65534");
        assert_eq!(early.unwrap_or_else(bytes_received), 0);
    }
    let process = Process::spawn(&mut executor(&[&argument, "--allow-other-users"]));
    assert_eq!(bytes_received(), 32);
    process.finish().assert_status(0).assert_quiet();
    Ok(())
}

/// Gives `command` a network of its own with nothing in it, so that it can expose nothing.
fn cut_off(mut command: Command) -> Command {
    let user = if rustix::process::geteuid().is_root() { 0 } else { libc::CLONE_NEWUSER };
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe {
        command.pre_exec(move || match libc::unshare(user | libc::CLONE_NEWNET) {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        })
    };
    command
}

fn can_cut_off() -> Outcome {
    let status = cut_off(Command::new("true")).status();
    status.map(drop).map_err(|error| Missing::from_host(format!("no network namespace: {error}")))
}

/// The unspecified address is not a loopback address, and yet leads to no other host.
fn connecting_beyond_loopback_needs_permission() -> Outcome {
    can_cut_off()?;
    let listener = bind("127.0.0.1")?;
    let argument = format!("tcp:connect=0.0.0.0:{}", listener.local_addr().unwrap().port());
    run(&mut cut_off(executor(&[&argument])))
        .assert_status(1)
        .assert_complained_of("--allow-remote");
    let process = Process::spawn(&mut executor(&[&argument, "--allow-remote"]));
    Executor::over_tcp(process, listener.accept().unwrap().0).close_cleanly();
    Ok(())
}

fn a_listener_beyond_loopback_needs_permission() -> Outcome {
    can_cut_off()?;
    for channel in ["listen=0.0.0.0:0", "listen=[::]:0", "tcp:listen=0.0.0.0:0"] {
        run(&mut cut_off(executor(&[channel])))
            .assert_status(1)
            .assert_complained_of("--allow-remote")
            .assert_stdout("");
    }
    let (_process, address) =
        listening(&mut cut_off(executor(&["listen=0.0.0.0:0", "--allow-remote"])));
    assert!(address.ip().is_unspecified() && address.port() != 0, "{address}");
    Ok(())
}

fn an_address_that_cannot_be_used_is_named() -> Outcome {
    let taken = bind("127.0.0.1")?;
    for address in [&taken.local_addr().unwrap().to_string(), "127.0.0.1", "127.0.0.1:65536"] {
        run(&mut executor(&[&format!("listen={address}")]))
            .assert_status(1)
            .assert_complained_of(&format!("cannot listen on {address}: "));
    }
    Ok(())
}

fn a_hangup_ends_it_while_the_peer_stays_open_and_calls_are_stuck() -> Outcome {
    let mut executor = connect(listening(&mut executor(&["listen=127.0.0.1:0"])));
    let wrappers = executor.load_wrappers()?;
    let endless = executor.new_call(wrappers.spin_until_flag, &[]);
    executor.send([&endless]);
    executor.start_relay(wrappers.relay_twice_and_report, b"anyone there?");
    executor.send([&Frame::bare(HANGUP, &[0])]);
    executor.wait().assert_status(1).assert_complained_of("1 call was still running");
    Ok(())
}

fn the_programs_streams_are_not_the_channel(channel: Channel) -> Outcome {
    let mut command = Command::new(source("over_stdio.sh"));
    command.env("EXECUTOR", binaries::executor());
    let mut executor = Executor::start_from(command, channel);
    let habits = executor.load_habits()?;
    assert_eq!(executor.run(habits.print_with_printf), 1);
    assert_eq!(executor.run(habits.read_stdin), libc::EOF);
    assert_eq!(executor.run(habits.print_with_cout), 1);
    executor.assert_works();
    let finished = executor.close();
    assert_eq!(finished.assert_status(0).assert_stdout("").stderr, "xy");
    Ok(())
}
