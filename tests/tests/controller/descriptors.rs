//! Descriptors in a host that closes them, reuses their numbers, or does not ignore `SIGPIPE`.

#![allow(unsafe_code, reason = "closes descriptors and sets signals")]

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread::{self, Scope, ScopedJoinHandle};

use jitport::{Descriptors, Transport};
use jitport_tests::habits::{OwnFiles, without_standard_streams};
use jitport_tests::harness::Outcome;
use jitport_tests::process::wait_until;
use jitport_tests::{alone, cases};
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::io::fcntl_dupfd_cloexec;

use crate::{CHANNELS, INCREMENT, this_program_over};

pub(crate) fn cases() -> Vec<alone::Case> {
    [transports::cases(), launchers::cases()].into_iter().flatten().collect()
}

const LOST: &str = "the program has closed";

mod transports {
    use super::*;

    cases![for ["socket", "pipes", "named-pipes"] =>
        lost_descriptors_are_an_error_and_their_successors_are_left_alone,
        a_waiting_reader_notices_that_a_quiet_socket_has_its_number,
        a_write_that_no_one_can_read_raises_no_signal,
        a_large_write_arrives_whole_and_an_interrupt_frees_the_next,
        only_the_first_process_to_use_them_can,
    ];

    /// A transport, the number of its input, and the peer's input and output. The peer's numbers
    /// are above those that a test closes.
    fn connect(kind: &str) -> (Descriptors, i32, [File; 2]) {
        let high = |file: OwnedFd| File::from(fcntl_dupfd_cloexec(file, 1000).unwrap());
        let pipe = || -> (OwnedFd, OwnedFd) {
            if kind == "pipes" {
                return io::pipe().map(|(reader, writer)| (reader.into(), writer.into())).unwrap();
            }
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("pipe");
            mkfifoat(CWD, &path, Mode::RWXU).unwrap();
            let _both_ends = File::options().read(true).write(true).open(&path).unwrap();
            (File::open(&path).unwrap().into(), File::create(&path).unwrap().into())
        };
        if kind == "socket" {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let (number, theirs) = (ours.as_raw_fd(), [theirs.try_clone().unwrap(), theirs]);
            return (Descriptors::socket(ours).unwrap(), number, theirs.map(|it| high(it.into())));
        }
        let ((input, their_output), (their_input, output)) = (pipe(), pipe());
        let number = input.as_raw_fd();
        (Descriptors::new(input, output).unwrap(), number, [their_input, their_output].map(high))
    }

    /// Returns once the reader sleeps.
    fn start_reading<'scope>(
        scope: &'scope Scope<'scope, '_>,
        transport: &'scope Descriptors,
    ) -> ScopedJoinHandle<'scope, io::Result<usize>> {
        let (send_id, id) = std::sync::mpsc::channel();
        let reader = scope.spawn(move || {
            send_id.send(rustix::thread::gettid().as_raw_pid()).unwrap();
            transport.read(&mut [0; 8])
        });
        let stat = format!("/proc/self/task/{}/stat", id.recv().unwrap());
        wait_until("the reader sleeps", || fs::read_to_string(&stat).unwrap().contains(") S "));
        reader
    }

    fn lost_descriptors_are_an_error_and_their_successors_are_left_alone(kind: &str) -> Outcome {
        let (transport, _, peer) = connect(kind);
        std::mem::forget(peer);
        let (waiting, files) = thread::scope(|scope| {
            let reader = start_reading(scope, &transport);
            // SAFETY: this test owns no descriptor but through the transport.
            let files = unsafe { OwnFiles::after_closing_all() };
            (reader.join().unwrap(), files)
        });
        let write = transport.write_all(b"protocol").map(|()| 0);
        for outcome in [waiting, write, transport.read(&mut [0; 8])] {
            assert!(matches!(&outcome, Err(why) if why.to_string().contains(LOST)), "{outcome:?}");
        }
        transport.interrupt();
        drop(transport);
        files.assert_intact();
        Ok(())
    }

    fn a_waiting_reader_notices_that_a_quiet_socket_has_its_number(kind: &str) -> Outcome {
        let (transport, input, _peer) = connect(kind);
        let (own, _other_end) = UnixStream::pair().unwrap();
        let error = thread::scope(|scope| {
            let reader = start_reading(scope, &transport);
            // SAFETY: only the transport has that number.
            unsafe { libc::dup2(own.as_raw_fd(), input) };
            reader.join().unwrap().unwrap_err()
        });
        assert!(error.to_string().contains(LOST), "{error}");
        Ok(())
    }

    fn a_write_that_no_one_can_read_raises_no_signal(kind: &str) -> Outcome {
        let (transport, _, peer) = connect(kind);
        drop(peer);
        // SAFETY: this is the default of a C program.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        assert_eq!(transport.write_all(b"late").unwrap_err().kind(), ErrorKind::BrokenPipe);
        let status = fs::read_to_string("/proc/thread-self/status").unwrap();
        assert!(status.contains("SigBlk:\t0000000000000000"), "{status}");
        Ok(())
    }

    fn a_large_write_arrives_whole_and_an_interrupt_frees_the_next(kind: &str) -> Outcome {
        let (transport, _, [mut peer, _output]) = connect(kind);
        let sent = Vec::from_iter((0..2_000_000u32).map(|index| (index % 251) as u8));
        let mut received = vec![0; sent.len() + 1];
        thread::scope(|scope| {
            let writer = scope.spawn(|| [(); 2].map(|()| transport.write_all(&sent)));
            peer.read_exact(&mut received).unwrap();
            transport.interrupt();
            let outcomes = writer.join().unwrap().map(|it| it.map_err(|error| error.kind()));
            assert_eq!(outcomes, [Ok(()), Err(ErrorKind::BrokenPipe)]);
        });
        assert!(received.starts_with(&sent));
        Ok(())
    }

    fn only_the_first_process_to_use_them_can(kind: &str) -> Outcome {
        let (used, _, [_input, mut output]) = connect(kind);
        let (unused, _, _peer) = connect(kind);
        used.write_all(b"x").unwrap();
        output.write_all(b"the parent's").unwrap();
        crate::in_forked_child(|| {
            assert!(used.read(&mut [0; 64]).unwrap_err().to_string().contains("fork"));
            assert!(used.write_all(b"x").is_err());
            unused.write_all(b"x").unwrap();
            used.interrupt();
            unused.interrupt();
        });
        assert_eq!(used.read(&mut [0; 64]).unwrap(), 12);
        assert!(unused.write_all(b"x").unwrap_err().to_string().contains("fork"));
        thread::scope(|scope| {
            let reader = start_reading(scope, &used);
            output.write_all(b"more").unwrap();
            assert_eq!(reader.join().unwrap().unwrap(), 4);
        });
        Ok(())
    }
}

mod launchers {
    use super::*;

    cases![for CHANNELS =>
        closed_standard_streams_stay_closed,
        a_controller_names_its_lost_descriptors_and_ends_its_executor,
        a_lost_descriptor_is_named_although_the_executor_notices_first,
    ];

    fn a_controller_names_its_lost_descriptors_and_ends_its_executor(channel: &str) -> Outcome {
        let executor = this_program_over(channel).spawn().unwrap();
        let (pid, code) = (executor.process_id().unwrap(), executor.load(INCREMENT).unwrap());
        // SAFETY: this test owns no descriptor but through the controller.
        let files = unsafe { OwnFiles::after_closing_all() };
        // A ring may still carry a few calls.
        wait_until("a call fails", || executor.run_int(code.addr(), 1).is_err());
        let error = executor.check().unwrap_err().to_string();
        assert!(error.contains(LOST), "{error}");
        drop((code, executor));
        assert!(!crate::is_running(pid));
        files.assert_intact();
        Ok(())
    }

    fn a_lost_descriptor_is_named_although_the_executor_notices_first(channel: &str) -> Outcome {
        let executor = this_program_over(channel).spawn().unwrap();
        // Only the end of the channel that the executor reads is closed.
        let is_output = |number: &i32| {
            let file = fs::read_link(format!("/proc/self/fd/{number}")).unwrap_or_default();
            let kind = if channel == "ring" { "socket:" } else { "pipe:" };
            // SAFETY: this only reads a setting.
            let access = unsafe { libc::fcntl(*number, libc::F_GETFL) } & libc::O_ACCMODE;
            file.to_string_lossy().starts_with(kind) && access != libc::O_RDONLY
        };
        // SAFETY: this test owns no descriptor but through the controller.
        (3..64).filter(is_output).for_each(|number| _ = unsafe { libc::close(number) });
        wait_until("the executor exits", || !crate::is_running(executor.process_id().unwrap()));
        wait_until("the connection ends", || executor.check().is_err());
        for error in [executor.check().unwrap_err(), executor.process().unwrap_err()] {
            assert!(error.to_string().contains(LOST), "{error}");
        }
        Ok(())
    }

    fn closed_standard_streams_stay_closed(channel: &str) -> Outcome {
        let executor = without_standard_streams(|| this_program_over(channel).spawn().unwrap());
        assert_eq!(executor.run_int(executor.load(INCREMENT).unwrap().addr(), 1).unwrap(), 2);
        Ok(())
    }
}
