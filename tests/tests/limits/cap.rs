//! Keeping a case from spending memory.

use std::fmt::Display;
use std::{fs, panic};

use jitport_tests::emulator;
use jitport_tests::harness::Outcome;
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::host::{KIB, MIB, set_limit};

pub(crate) const GIB: usize = 1 << 30;

fn bytes_in_status(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.split(field).nth(1).and_then(|rest| rest.split_whitespace().next());
    kib.unwrap().parse::<usize>().unwrap() * KIB
}

/// Lets this process map only `room` more bytes of private, writable memory.
pub(crate) fn cap_data(room: usize) -> Outcome {
    cap(Resource::Data, bytes_in_status("VmData:") + room)
}

/// Lets this process take only `room` more bytes of address space.
pub(crate) fn cap_address_space(room: usize) -> Outcome {
    cap(Resource::As, bytes_in_status("VmSize:") + room)
}

fn cap(resource: Resource, limit: usize) -> Outcome {
    emulator::rule_out("a limit on memory")?;
    let (before, report) = (getrlimit(resource), panic::take_hook());
    // A backtrace that runs out of memory hangs.
    panic::set_hook(Box::new(move |panic| {
        let _ = setrlimit(resource, before);
        report(panic);
    }));
    set_limit(resource, limit);
    Ok(())
}

/// Why `attempt` fails. It must do so without touching much memory, shared or private.
#[track_caller]
pub(crate) fn refusal<T, E: Display>(attempt: impl FnOnce() -> Result<T, E>) -> String {
    // This brings the peak down to the present.
    fs::write("/proc/self/clear_refs", "5").unwrap();
    let before = bytes_in_status("VmHWM:");
    let Err(error) = attempt() else { panic!("it was not refused") };
    let spent = bytes_in_status("VmHWM:").saturating_sub(before);
    assert!(spent < 8 * MIB, "{spent} bytes were spent before: {error}");
    error.to_string()
}
