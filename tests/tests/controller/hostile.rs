//! An executor that says the wrong things. The controller must come to an error, and to no harm.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;

use jitport::connection::sps::Encode;
use jitport::controller::{Controller, ControllerError, Options};
use jitport::{Addr, Descriptors, Span};
use jitport_core::internal::executor::names;
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::sanitizer;
use jitport_tests::tests;

use crate::Pair;

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        a_bad_setup_is_refused,
        silence_after_the_setup_is_timed_too,
        an_interrupt_frees_a_write_that_is_not_read,
        bad_answers_are_errors,
        code_that_scribbles_on_the_ring_is_cut_off
    ]
}

pub(crate) fn frame(opcode: u64, sequence: u64, payload: impl Encode) -> Vec<u8> {
    let mut bytes = Vec::new();
    (0u64, opcode, sequence, 0u64, payload).encode(&mut |part| bytes.extend_from_slice(part));
    let size = bytes.len() as u64;
    bytes[..8].copy_from_slice(&size.to_le_bytes());
    bytes
}

pub(crate) fn setup(page_size: u64, names: &[&str]) -> Vec<u8> {
    frame(
        0,
        0,
        ("triple", page_size, 0u64, names.iter().map(|name| (name, 1u64)).collect::<Vec<_>>()),
    )
}

/// Connects to an executor that sends `setup`, and then `answer` to the first call.
fn connect(setup: Vec<u8>, answer: Vec<u8>) -> Result<Controller, ControllerError> {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    thread::spawn(move || {
        theirs.write_all(&setup)?;
        theirs.read_exact(&mut [0; 32])?;
        theirs.write_all(&answer)?;
        theirs.read_to_end(&mut Vec::new())
    });
    Controller::connect(Descriptors::socket(ours).unwrap(), Options::new())
}

fn a_bad_setup_is_refused() -> Outcome {
    for (setup, reason) in [
        (setup(0, &[]), "not a well-formed Setup"),
        (setup(4096, &["twice", "twice"]), "repeats a name"),
        (setup(4096, &[&"long".repeat(1 << 18)]), "more than 1 MiB"),
        (b"SSH-2.0-OpenSSH_9.2p1 Debian-2+deb12u3\r\n".to_vec(), "frame size limit"),
    ] {
        let error = connect(setup, Vec::new()).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
    Ok(())
}

fn silence_after_the_setup_is_timed_too() -> Outcome {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let extended =
        ("triple", 4096u64, [("jitport.extension", [1u8, 0, 0, 0])], [("jitport_hello", 1u64)]);
    theirs.write_all(&frame(0, 0, extended)).unwrap();
    let options = Options::new().start_timeout(std::time::Duration::from_millis(100));
    let outcome = Controller::connect(Descriptors::socket(ours).unwrap(), options);
    assert!(matches!(outcome, Err(ControllerError::Silent(_))), "{outcome:?}");
    Ok(())
}

fn an_interrupt_frees_a_write_that_is_not_read() -> Outcome {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(&setup(4096, &[])).unwrap();
    let executor = Controller::connect(Descriptors::socket(ours).unwrap(), Options::new()).unwrap();
    thread::scope(|scope| {
        let call = scope.spawn(|| executor.call::<()>(Addr::new(1), vec![0u8; 8 << 20]));
        theirs.read_exact(&mut [0]).unwrap();
        executor.interrupt();
        assert!(matches!(call.join().unwrap(), Err(ControllerError::Interrupted)));
    });
    Ok(())
}

fn bad_answers_are_errors() -> Outcome {
    let names = [names::MEMORY_INSTANCE[0], names::RESERVE[0], names::READ_BUFFERS.released];
    let reserve: fn(&Controller) -> _ = |executor| executor.reserve(1).map(drop);
    let read = |executor: &Controller| executor.read(Span::new(Addr::new(1), 4).unwrap()).map(drop);
    let open = |executor: &Controller| executor.process().map(drop);
    for (request, answer, reason) in [
        (reserve, frame(2, 0, (true, u64::MAX)), "a slab that wraps around"),
        (reserve, frame(2, 0, (false, "\x1b[2J")), r"\u{1b}[2J"),
        (reserve, frame(2, 7, ()), "which no pending call has"),
        (read, frame(2, 0, ["longer"]), "other bytes than were asked for"),
        (read, frame(2, 0, u64::MAX), "the bytes end too soon"),
        (open, Vec::new(), "does not support __llvm_orc_SimpleExecutorDylibManager_Instance"),
    ] {
        let error =
            request(&connect(setup(4096, &names), answer).unwrap()).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
    Ok(())
}

fn code_that_scribbles_on_the_ring_is_cut_off() -> Outcome {
    sanitizer::rule_out_thread("a data race")?;
    let quiet =
        Pair::Ring.launcher()?.configure(|command| _ = command.stderr(std::process::Stdio::null()));
    let executor = quiet.spawn().unwrap();
    let pid = executor.process_id().unwrap();
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let ring = maps.lines().find(|line| line.contains("memfd:")).unwrap().split(['-', ' ']);
    let ring: Vec<u64> = ring.take(2).map(|hex| u64::from_str_radix(hex, 16).unwrap()).collect();

    let garbage = vec![0xa5; (ring[1] - ring[0]) as usize];
    let outcome = executor.write(Addr::new(ring[0]), &garbage).and_then(|()| executor.reserve(1));
    assert!(
        matches!(outcome, Err(ControllerError::Disconnected(_) | ControllerError::Died(_))),
        "{outcome:?}"
    );
    drop(executor);
    assert!(!crate::is_running(pid));
    Ok(())
}
