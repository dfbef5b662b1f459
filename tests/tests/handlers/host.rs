//! What the device shares with its host: standard input, descriptors, and the end of the process.

#![allow(unsafe_code, reason = "uses C's streams and exit handlers, as a C host does")]

use std::ffi::{CStr, c_char};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::time::Duration;
use std::{fs, mem, ptr, thread};

use jitport::device::{DeviceError, Libc, Mask, Options, Paths};
use jitport_tests::habits::{OwnFiles, without_standard_streams};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::{run, run_with_input};
use jitport_tests::workshop::Workshop;
use jitport_tests::{sanitizer, tests};
use rustix::process::{Pid, Signal, WaitOptions, waitpid};

use crate::kernel::{EXIT, FCLOSE, FGETS, NOOP, STDIN, STDOUT, SYSTEM, UNGETC, packet};
use crate::rig::{LIMIT, Rig, child};

unsafe extern "C" {
    static stdin: *mut libc::FILE;
}

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        a_source_keeps_what_the_device_has_not_asked_for,
        files_that_the_program_has_closed_are_errors,
        the_servers_threads_block_the_hosts_signals_but_not_for_system,
        printing_to_a_closed_pipe_raises_sigpipe_as_it_does_on_the_host,
        an_abandoned_read_leaves_cs_stdin_unlocked,
        an_inherited_image_gives_errors_until_the_child_attaches_it,
        a_stream_that_was_being_written_at_a_fork_fails_in_the_child,
    ];
    tests.extend(tests![for ["rust", "c"] =>
        host_and_device_take_turns_at_standard_input, a_read_that_is_abandoned_takes_nothing,
        a_byte_that_is_pushed_back_goes_to_the_host]);
    tests.extend(
        tests![for ["returns", "hangs"] => exit_flushes_the_hosts_files_and_runs_its_handlers],
    );
    tests
}

pub(crate) fn play(role: &str) {
    match role.split_once(' ') {
        Some(("turns", language)) => takes_turns(language),
        Some(("abandons", language)) => abandons_a_read(language),
        Some(("exits", handler)) => exits(handler),
        Some(("closes", _)) => closes_descriptors(),
        Some(("ungets", language)) => pushes_back(language),
        Some(("masks", _)) => masks_signals(),
        Some(("breaks", _)) => breaks_a_pipe(),
        Some(("flushes", _)) => flushes_after_an_abandoned_read(),
        Some(("forks", _)) => forks(),
        Some(("interrupts", _)) => forks_during_a_write(),
        _ => panic!("there is no role {role:?}"),
    }
}

fn libc_for(language: &str) -> Libc {
    if language == "c" { Libc::new().c_stdin() } else { Libc::new() }
}

fn host_line(language: &str) -> String {
    if language != "c" {
        return io::stdin().lines().next().unwrap().unwrap() + "\n";
    }
    let mut line = [0 as c_char; 80];
    // SAFETY: the buffer has that length, and ends in a NUL.
    unsafe {
        libc::fgets(line.as_mut_ptr(), 80, stdin);
        CStr::from_ptr(line.as_ptr()).to_str().unwrap().into()
    }
}

fn takes_turns(language: &str) {
    let rig = Rig::serving(32, libc_for(language));
    assert_eq!(rig.fgets(STDIN, 80).unwrap(), b"one\n");
    assert_eq!(host_line(language), "two\n");
    assert_eq!((rig.fread(STDIN, 2), rig.fgets(STDIN, 3).unwrap()), (b"th".into(), b"re".into()));
    drop(rig);
    assert_eq!([host_line(language), host_line(language)], ["e\n", "four\n"]);
}

fn host_and_device_take_turns_at_standard_input(language: &str) -> Outcome {
    let input = "one\ntwo\nthree\nfour\n";
    run_with_input(&mut child(&format!("turns {language}")), input).assert_status(0);
    Ok(())
}

/// As `scanf("%d")` does, which reads one byte too many.
fn pushes_back(language: &str) {
    let rig = Rig::serving(32, libc_for(language));
    let unget = |byte: u8| assert_eq!(rig.ask(UNGETC, &[byte.into(), STDIN]), i64::from(byte));
    assert_eq!([rig.fread(STDIN, 1), rig.fread(STDIN, 1)], [b"7", b"o"]);
    unget(b'o');
    assert_eq!(host_line(language), "one\n");

    assert_eq!(rig.fread(STDIN, 1), b"t");
    rig.server.flush().unwrap();
    assert_eq!(host_line(language), "wo\n");

    assert_eq!(rig.fread(STDIN, 1), b"t");
    unget(b'T');
    assert_eq!(rig.fread(STDIN, 2), b"Th");
    assert_eq!(rig.fread(STDIN, 1), b"r");
    assert_eq!(host_line(language), "ee\n");
}

fn a_byte_that_is_pushed_back_goes_to_the_host(language: &str) -> Outcome {
    let input = "7one\ntwo\nthree\n";
    run_with_input(&mut child(&format!("ungets {language}")), input).assert_status(0);
    Ok(())
}

fn blocks_sigterm() -> bool {
    // SAFETY: zeros are a set, and the mask is only read.
    unsafe {
        let mut mask = mem::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &raw mut mask);
        libc::sigismember(&raw const mask, libc::SIGTERM) == 1
    }
}

/// Moves one byte at a time, on a thread that must block signals.
struct Masked;

impl Read for Masked {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        buffer[0] = blocks_sigterm().into();
        Ok(1)
    }
}

impl Write for Masked {
    fn write(&mut self, _: &[u8]) -> io::Result<usize> {
        Ok(blocks_sigterm().into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn masks_signals() {
    let libc = Libc::new().stdin(Masked).stdout(Masked).on_system(|_| blocks_sigterm().into());
    let rig = Rig::serving(32, libc);
    assert_eq!((rig.name(SYSTEM, &["true"]), blocks_sigterm()), (0, false));
    assert_eq!((rig.fwrite(STDOUT, "x"), rig.fread(STDIN, 1)), (1, vec![1]));
}

fn the_servers_threads_block_the_hosts_signals_but_not_for_system() -> Outcome {
    run(&mut child("masks signals")).assert_status(0);
    Ok(())
}

fn breaks_a_pipe() {
    // SAFETY: it is the action that a C program starts with.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let (_, writer) = io::pipe().unwrap();
    Rig::serving(32, Libc::new().stdout(writer)).fwrite(STDOUT, "x");
}

fn printing_to_a_closed_pipe_raises_sigpipe_as_it_does_on_the_host() -> Outcome {
    run(&mut child("breaks pipe")).assert_killed_by(Signal::PIPE);
    Ok(())
}

fn forks() {
    let rig = Rig::serving(32, Libc::new());
    rig.fwrite(STDOUT, "parent ");
    let increment = || {
        rig.image.call(0x6300_8000, Mask::first(1), |wave| {
            wave.send(|_| packet(&[1]))?;
            wave.recv(|_, reply| assert_eq!(reply[0], 2))
        })
    };
    let mut child = None;
    // The fork is inside a call, which the child must not wait for either.
    let outcome = rig.image.call(0x6300_0000 + NOOP, Mask::first(1), |wave| {
        // SAFETY: the only other threads are the server's, whose locks the child does not use.
        child = Pid::from_raw(unsafe { libc::fork() });
        wave.send(|_| packet(&[]))?;
        if child.is_none() { wave.recv(|_, _| ()) } else { Ok(()) }
    });
    if child.is_none() {
        assert!(matches!(outcome, Err(DeviceError::Stalled(_))));
        assert_eq!(increment(), Err(DeviceError::NotAttached));
        rig.server.attach(rig.image.clone()).unwrap();
        increment().unwrap();
        rig.fwrite(STDOUT, "child");
        // SAFETY: it only skips what runs at exit.
        unsafe { libc::_exit(7) };
    }
    let (_, status) = waitpid(child, WaitOptions::empty()).unwrap().unwrap();
    assert_eq!((status.exit_status(), outcome, increment()), (Some(7), Ok(()), Ok(())));
}

fn an_inherited_image_gives_errors_until_the_child_attaches_it() -> Outcome {
    sanitizer::rule_out_thread("to start threads after a fork")?;
    run(&mut child("forks once")).assert_status(0).assert_stdout("parent child");
    Ok(())
}

fn forks_during_a_write() {
    let (mut reader, writer) = io::pipe().unwrap();
    let (rig, data) = (Rig::new(|libc| libc.stdout(writer)), [b'x'; LIMIT]);
    thread::scope(|scope| {
        scope.spawn(|| rig.lanes(0b1111).write_each(|_| STDOUT, |_| &data));
        // The write has begun, and no pipe of the default size has room for the rest.
        reader.read_exact(&mut [0]).unwrap();
        // SAFETY: of the locks that other threads hold, the child uses only the server's.
        let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
            rig.server.attach(rig.image.clone()).unwrap();
            assert_eq!(rig.fwrite(STDOUT, "child"), 0);
            rig.assert_logged("in use when this process was forked");
            // SAFETY: it only skips what runs at exit.
            unsafe { libc::_exit(7) }
        };
        let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        reader.read_exact(&mut vec![0; 4 * LIMIT - 1]).unwrap();
        assert_eq!(status.exit_status(), Some(7));
    });
}

fn a_stream_that_was_being_written_at_a_fork_fails_in_the_child() -> Outcome {
    sanitizer::rule_out_thread("to start threads after a fork")?;
    run(&mut child("interrupts write")).assert_status(0);
    Ok(())
}

fn flushes_after_an_abandoned_read() {
    let _still_open = abandon_a_read("c");
    // SAFETY: null stands for every stream.
    assert_eq!(unsafe { libc::fflush(ptr::null_mut()) }, 0);
}

fn an_abandoned_read_leaves_cs_stdin_unlocked() -> Outcome {
    run(&mut child("flushes all")).assert_status(0);
    Ok(())
}

/// Returns the other end of standard input.
fn abandon_a_read(language: &str) -> io::PipeWriter {
    let (reader, writer) = io::pipe().unwrap();
    // SAFETY: nothing has read standard input yet.
    unsafe { libc::dup2(reader.as_raw_fd(), 0) };
    let options = Options::new().patience(Duration::from_millis(50));
    let rig = Rig::with_options(options, 32, libc_for(language));
    rig.call(FGETS, |wave| wave.send(|_| packet(&[80, STDIN])));
    rig.server.stop().unwrap_err();
    writer
}

fn abandons_a_read(language: &str) {
    let mut writer = abandon_a_read(language);
    writer.write_all(b"for the host\n").unwrap();
    drop(writer);
    assert_eq!(host_line(language), "for the host\n");
}

fn a_read_that_is_abandoned_takes_nothing(language: &str) -> Outcome {
    run(&mut child(&format!("abandons {language}"))).assert_status(0);
    Ok(())
}

fn a_source_keeps_what_the_device_has_not_asked_for() -> Outcome {
    let (mut reader, mut writer) = io::pipe().unwrap();
    let rig = Rig::new(|libc| libc.stdin(reader.try_clone().unwrap()));
    writer.write_all(b"one\ntwo\n").unwrap();
    drop(writer);
    assert_eq!(
        (rig.fgets(STDIN, 80).unwrap(), rig.fread(STDIN, 1)),
        (b"one\n".into(), b"t".into())
    );
    let mut rest = String::new();
    reader.read_to_string(&mut rest).unwrap();
    assert_eq!(rest, "wo\n");
    Ok(())
}

fn exits(handler: &str) {
    static RIG: OnceLock<Rig> = OnceLock::new();
    extern "C" fn returns() {
        // The server's thread is waiting for this one.
        RIG.get().unwrap().server.stop().unwrap_err();
        // SAFETY: it is a C string.
        unsafe { libc::puts(c"handled".as_ptr()) };
    }
    extern "C" fn hangs() {
        loop {
            thread::park();
        }
    }
    // SAFETY: these are C strings, and a handler.
    unsafe {
        libc::fputs(c"results".as_ptr(), libc::fopen(c"host.txt".as_ptr(), c"w".as_ptr()));
        libc::atexit(if handler == "hangs" { hangs } else { returns });
    }
    print!("unfinished line ");
    RIG.get_or_init(|| Rig::serving(32, Libc::new())).end(EXIT, 42);
    hangs();
}

fn exit_flushes_the_hosts_files_and_runs_its_handlers(handler: &str) -> Outcome {
    let workshop = Workshop::new();
    let finished = run(child(&format!("exits {handler}")).current_dir(workshop.path()));
    assert_eq!(fs::read_to_string(workshop.path().join("host.txt")).unwrap(), "results");
    match handler {
        "hangs" => finished.assert_status(42).assert_complained_of("exit handlers did not finish"),
        _ => finished.assert_status(42).assert_stdout("unfinished line handled\n"),
    };
    Ok(())
}

fn closes_descriptors() {
    let (rig, file) = without_standard_streams(|| {
        let rig = Rig::new(|libc| libc.allow(Paths::beneath(".").unwrap()));
        let file = rig.fopen("device.txt", "w+");
        (rig, file)
    });
    assert_eq!(rig.fwrite(file, "before"), 6);
    // SAFETY: this process has opened nothing of its own.
    let files = unsafe { OwnFiles::after_closing_all() };
    assert_eq!((rig.fwrite(file, "after"), rig.fread(file, 9)), (0, vec![]));
    assert_eq!(rig.fopen("another.txt", "w"), 0);
    rig.assert_logged("the program has closed the allowed directory");
    rig.ask(FCLOSE, &[file]);
    drop(rig);
    files.assert_intact();
}

fn files_that_the_program_has_closed_are_errors() -> Outcome {
    let workshop = Workshop::new();
    run(child("closes all").current_dir(workshop.path())).assert_status(0);
    assert_eq!(fs::read_to_string(workshop.path().join("device.txt")).unwrap(), "before");
    Ok(())
}
