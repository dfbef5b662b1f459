//! What the device shares with its host: standard input, descriptors, and the end of the process.

#![allow(unsafe_code, reason = "uses C's streams and exit handlers, as a C host does")]

use std::ffi::{CStr, c_char};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::time::Duration;
use std::{fs, thread};

use jitport::device::{Libc, Options, Paths};
use jitport_tests::habits::{OwnFiles, without_standard_streams};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::process::{run, run_with_input};
use jitport_tests::tests;
use jitport_tests::workshop::Workshop;

use crate::kernel::{EXIT, FCLOSE, FGETS, STDIN, packet};
use crate::rig::{Rig, child};

unsafe extern "C" {
    static stdin: *mut libc::FILE;
}

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![
        a_source_keeps_what_the_device_has_not_asked_for,
        files_that_the_program_has_closed_are_errors,
    ];
    tests.extend(tests![for ["rust", "c"] =>
        host_and_device_take_turns_at_standard_input, a_read_that_is_abandoned_takes_nothing]);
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

fn abandons_a_read(language: &str) {
    let (reader, mut writer) = io::pipe().unwrap();
    // SAFETY: nothing has read standard input yet.
    unsafe { libc::dup2(reader.as_raw_fd(), 0) };
    let options = Options::new().patience(Duration::from_millis(50));
    let rig = Rig::with_options(options, 32, libc_for(language));
    rig.call(FGETS, |wave| wave.send(|_| packet(&[80, STDIN])));
    rig.server.stop().unwrap_err();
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
