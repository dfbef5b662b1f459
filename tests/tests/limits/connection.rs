//! Executors and controllers, with their default limits.

use std::hint::black_box;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, process, thread};

use jitport::connection::sps::{self, Encode};
use jitport::connection::{Connection, Deframer, Event, Limits};
use jitport::controller::{Controller, ControllerError, Launcher, Options};
use jitport::{Addr, Cause, Descriptors, Os, Span};
use jitport_tests::harness::Outcome;
use jitport_tests::process::wait_until;
use jitport_tests::{cases, emulator};
use rustix::process::Resource;

use crate::cap::*;
use crate::host::{MIB, set_limit};

cases![
    a_frame_may_claim_1_gib,
    an_executor_runs_10000_calls_at_once,
    a_controller_refuses_a_message_of_over_1_gib_before_it_copies,
    an_executor_is_spawned_whether_or_not_its_ring_fits_the_file_size_limit,
    a_setup_has_1_mib,
    a_report_has_1_mib,
    a_backtrace_has_48_frames,
    a_controller_runs_1024_callbacks_at_once,
];

const HEADER_LEN: usize = 32;
const SETUP: u64 = 0;
const CALL: u64 = 3;

fn header(opcode: u64, tag: u64, payload_len: usize) -> Vec<u8> {
    [(HEADER_LEN + payload_len) as u64, opcode, 0, tag].map(u64::to_le_bytes).concat()
}

/// A frame whose payload is `value`, and zeros up to `len`. Decoding ignores those.
fn padded_frame(opcode: u64, tag: u64, value: impl Encode, len: usize) -> Vec<u8> {
    let mut frame = [&header(opcode, tag, len), &sps::encode(&Os, &value).unwrap()[..]].concat();
    frame.resize(HEADER_LEN + len, 0);
    frame
}

fn feed(deframer: &mut Deframer<Os>, bytes: &[u8]) {
    deframer.space()[..bytes.len()].copy_from_slice(bytes);
    deframer.advance(bytes.len()).unwrap();
}

/// A controller, and the socket of an executor that has sent a Setup of `len` bytes.
fn connect(len: usize) -> Result<(Controller, UnixStream), ControllerError> {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let setup = padded_frame(SETUP, 0, ("triple", 4096u64, 0u64, 0u64), len);
    let executor = thread::spawn(move || theirs.write_all(&setup).map(|()| theirs));
    let controller = Controller::connect(Descriptors::socket(ours).unwrap(), Options::new())?;
    Ok((controller, executor.join().unwrap().unwrap()))
}

fn ending_of(controller: &Controller) -> ControllerError {
    wait_until("the connection ends", || controller.check().is_err());
    controller.check().unwrap_err()
}

fn a_frame_may_claim_1_gib() -> Outcome {
    let claiming = |size: usize| {
        let mut deframer = Deframer::new(&Os, 4096, Limits::new()).unwrap();
        feed(&mut deframer, &header(CALL, 0, size - HEADER_LEN));
        deframer.next_frame().map(|_| deframer.space().len())
    };
    assert_eq!(claiming(GIB).unwrap(), GIB - HEADER_LEN);
    cap_data(8 * MIB)?;
    assert_eq!(
        refusal(|| claiming(GIB + 1)),
        "a frame claims 1073741825 bytes, over the frame size limit of 1073741824"
    );
    assert!(refusal(|| claiming(GIB)).starts_with("no memory for a message"));
    Ok(())
}

fn an_executor_runs_10000_calls_at_once() -> Outcome {
    cap_data(8 * MIB)?;
    let mut deframer = Deframer::new(&Os, HEADER_LEN, Limits::new()).unwrap();
    let mut connection = Connection::executor(&Os, Limits::new());
    let mut is_accepted = || {
        feed(&mut deframer, &header(CALL, 1, 0));
        matches!(connection.handle_frame(deframer.next_frame().unwrap().unwrap()), Event::Call(_))
    };
    assert_eq!((0..=10_000).position(|_| !is_accepted()), Some(10_000));
    assert_eq!(
        connection.ending().unwrap().to_string(),
        "more calls are running at once than the concurrent call limit of 10000"
    );
    Ok(())
}

fn a_controller_refuses_a_message_of_over_1_gib_before_it_copies() -> Outcome {
    const TOO_LONG: &str =
        "a message of 1073741825 bytes is over the frame size limit of 1073741824";
    let zeros = vec![0; GIB];
    emulator::rule_out("the kernel to start this program")?;
    let executor = Launcher::this_program().spawn().unwrap();
    cap_data(64 * MIB)?;

    // Sending 1 GiB takes too long. It is enough that the longest gets past the limit.
    let most = GIB - HEADER_LEN - 3 * size_of::<u64>();
    let write = |len| refusal(|| executor.write(Addr::new(8), &zeros[..len]));
    assert_eq!(write(most + 1), TOO_LONG);
    assert!(write(most).contains("data-size limit"));

    let most = GIB - HEADER_LEN - 2 * size_of::<u64>();
    let read = |len| refusal(|| executor.read(Span::new(Addr::NULL, len).unwrap()));
    assert_eq!(read(most + 1), TOO_LONG);
    assert_eq!(read(most), format!("cannot read {most} bytes at 0x0: not readable"));
    Ok(())
}

fn an_executor_is_spawned_whether_or_not_its_ring_fits_the_file_size_limit() -> Outcome {
    const PORT_LEN: usize = 256 + MIB;
    emulator::rule_out("the kernel to start this program")?;
    let has_ring = [PORT_LEN, PORT_LEN - 1].map(|limit| {
        // Only the executor has the limit, as under a wrapper script.
        let restrict = move || {
            set_limit(Resource::Fsize, limit);
            Ok(())
        };
        #[allow(unsafe_code, reason = "sets a limit in the child")]
        // SAFETY: the closure only makes system calls.
        let configure = move |command: &mut Command| _ = unsafe { command.pre_exec(restrict) };
        let executor = Launcher::this_program().configure(configure).spawn().unwrap();
        executor.reserve(1).unwrap().release().unwrap();
        let maps = fs::read_to_string(format!("/proc/{}/maps", executor.process_id().unwrap()));
        maps.unwrap().contains("jitport-ring")
    });
    assert_eq!(has_ring, [true, false]);
    Ok(())
}

fn a_setup_has_1_mib() -> Outcome {
    cap_data(64 * MIB)?;
    assert!(refusal(|| connect(MIB + 1)).ends_with("a Setup of more than 1 MiB"));
    assert_eq!(connect(MIB).unwrap().0.triple(), "triple");
    Ok(())
}

fn a_report_has_1_mib() -> Outcome {
    const REPORT: u64 = 1;
    cap_data(128 * MIB)?;
    let [taken, refused] = [MIB, MIB + 1].map(|len| {
        let (controller, mut executor) = connect(64).unwrap();
        executor.write_all(&padded_frame(CALL, REPORT, (Cause::Exit(3), 0u64), len)).unwrap();
        executor.read_exact(&mut [0; HEADER_LEN]).unwrap();
        drop(executor);
        let ControllerError::Died(death) = ending_of(&controller) else { panic!("it lives") };
        death.report.map(|report| report.cause)
    });
    assert_eq!((taken, refused), (Some(Cause::Exit(3)), None));
    Ok(())
}

fn a_backtrace_has_48_frames() -> Outcome {
    extern "C" fn abort_below(depth: i32) -> i32 {
        if depth == 0 { process::abort() } else { black_box(abort_below(black_box(depth - 1))) }
    }
    // The executor is this program at another address, and that is the first in its map.
    let base = |pid: u32| {
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        u64::from_str_radix(maps.split('-').next().unwrap(), 16).unwrap()
    };
    let offset = Addr::from_ptr(abort_below as *const ()).get() - base(process::id());
    emulator::rule_out("the kernel to start this program")?;
    set_limit(Resource::Core, 0);
    let frames_at = |depth: usize| {
        let executor = Launcher::this_program().spawn().unwrap();
        let function = Addr::new(base(executor.process_id().unwrap()) + offset);
        match executor.run_int(function, depth as i32) {
            Err(ControllerError::Died(death)) => death.report.unwrap().backtrace.len(),
            other => panic!("{other:?}"),
        }
    };
    let room = 48 - frames_at(1);
    assert_eq!([room, room + 1, room + 2].map(frames_at), [47, 48, 48]);
    Ok(())
}

/// It has no cap, since each thread's stack would count in full.
fn a_controller_runs_1024_callbacks_at_once() -> Outcome {
    let ((controller, mut executor), running) =
        (connect(64).unwrap(), Arc::new(AtomicUsize::new(0)));
    let count = Arc::clone(&running);
    let stuck = controller.callback(move |_, (): ()| -> u8 {
        count.fetch_add(1, Ordering::Relaxed);
        loop {
            thread::park();
        }
    });
    let call = header(CALL, stuck.tag().get(), 0);
    executor.write_all(&call.repeat(1024)).unwrap();
    wait_until("all are running", || running.load(Ordering::Relaxed) == 1024);
    controller.check().unwrap();

    executor.write_all(&call).unwrap();
    assert!(ending_of(&controller).to_string().ends_with("concurrent call limit of 1024"));
    assert_eq!(running.load(Ordering::Relaxed), 1024);
    // Dropping it would wait a second for the callbacks.
    std::mem::forget(controller);
    Ok(())
}
