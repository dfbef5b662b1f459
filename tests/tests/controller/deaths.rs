//! What the controller hears when its executor ends, and what is left afterwards.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::time::Duration;

use jitport::controller::{ControllerError, Death, Options};
use jitport::{Addr, Cause};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tests;
use jitport_tests::tools::Missing;
use jitport_tests::workshop::Workshop;
use jitport_tests::{emulator, sanitizer};
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};

use crate::code::{FORK_A_SLEEPER, RECURSE, STORE_TO_EIGHT};
use crate::{ALL, INCREMENT, OURS, Pair, SPIN, from_libc, is_running};

pub(crate) fn tests() -> Vec<Trial> {
    let mut all = tests![for ALL =>
        every_pending_call_fails_with_the_status,
        a_death_is_heard_although_a_child_holds_the_channel,
        dropping_leaves_no_process_even_if_it_spins_or_is_stopped,
    ];
    all.extend(tests![for OURS =>
        a_crash_is_a_typed_report_and_a_fresh_executor_works,
        a_stack_overflow_and_an_exit_are_named,
        a_call_timeout_says_where_the_code_was,
        the_memory_limit_ends_a_runaway_that_has_no_descriptors_left,
        a_constructor_that_never_returns_blocks_no_call_and_no_limit,
        limits_still_hold_after_exit_is_called,
    ]);
    all
}

#[track_caller]
fn death<T: std::fmt::Debug>(outcome: Result<T, ControllerError>) -> Death {
    match outcome {
        Err(ControllerError::Died(death)) => *death,
        other => panic!("expected a death, not {other:?}"),
    }
}

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

fn every_pending_call_fails_with_the_status(pair: Pair) -> Outcome {
    let executor = pair.spawn()?;
    let spin = executor.load(SPIN).unwrap();
    let calls = [(); 3].map(|()| executor.start::<()>(spin.addr(), ()).unwrap());
    std::thread::scope(|scope| {
        for call in calls {
            scope.spawn(|| {
                assert_eq!(death(call.wait()).status.unwrap().signal(), Some(libc::SIGKILL))
            });
        }
        signal(executor.process_id().unwrap(), Signal::KILL);
    });
    assert_eq!(executor.reserve(1).unwrap_err().to_string(), "the executor died: signal 9");
    Ok(())
}

fn a_death_is_heard_although_a_child_holds_the_channel(pair: Pair) -> Outcome {
    let executor = pair.spawn()?;
    let sleeper = executor.run(executor.load(FORK_A_SLEEPER).unwrap().addr()).unwrap();
    let death = death(executor.run_int(from_libc(&executor, "_exit"), 5));
    signal(sleeper as u32, Signal::KILL);
    assert_eq!((death.status.unwrap().code(), death.report), (Some(5), None));
    Ok(())
}

fn dropping_leaves_no_process_even_if_it_spins_or_is_stopped(pair: Pair) -> Outcome {
    for trouble in ["none", "spins", "stopped"] {
        let executor = pair.spawn()?;
        let (pid, spin) = (executor.process_id().unwrap(), executor.load(SPIN).unwrap());
        match trouble {
            "spins" => drop(executor.start::<()>(spin.addr(), ())),
            "stopped" => signal(pid, Signal::STOP),
            _ => {}
        }
        let outliving = executor.clone();
        drop(executor);
        assert!(!is_running(pid), "with the trouble {trouble}");
        assert_eq!(
            outliving.run(spin.addr()).unwrap_err().to_string(),
            "the executor is disconnected: its Controller was dropped"
        );
    }
    Ok(())
}

fn a_crash_is_a_typed_report_and_a_fresh_executor_works(pair: Pair) -> Outcome {
    let launcher = pair.launcher()?;
    let executor = launcher.spawn().unwrap();
    let code = executor.load(STORE_TO_EIGHT).unwrap();

    let death = death(executor.run(code.addr()));
    assert_eq!(death.status.unwrap().signal(), Some(libc::SIGSEGV));
    let expected = format!("SIGSEGV at address 0x8 in allocation {}+0x4", code.addr());
    assert_eq!(death.to_string(), expected);
    let Cause::Signal { number, address, .. } = death.report.unwrap().cause else { panic!() };
    assert_eq!((number, address), (libc::SIGSEGV, Some(Addr::new(8))));

    let fresh = launcher.spawn().unwrap();
    assert_eq!(fresh.run_int(fresh.load(INCREMENT).unwrap().addr(), 1).unwrap(), 2);
    Ok(())
}

fn a_stack_overflow_and_an_exit_are_named(pair: Pair) -> Outcome {
    let executor = pair.spawn()?;
    let report = death(executor.run(executor.load(RECURSE).unwrap().addr())).report.unwrap();
    assert!(matches!(report.cause, Cause::StackOverflow { .. }), "{report}");

    let executor = pair.spawn()?;
    let death = death(executor.run_int(from_libc(&executor, "exit"), 3));
    assert_eq!(
        (death.status.unwrap().code(), death.report.unwrap().cause),
        (Some(3), Cause::Exit(3))
    );
    Ok(())
}

fn a_call_timeout_says_where_the_code_was(pair: Pair) -> Outcome {
    sanitizer::rule_out_thread("a signal to reach a loop at once")?;
    let limit = Duration::from_secs(1);
    let executor = pair.launcher()?.options(Options::new().call_timeout(limit)).spawn().unwrap();
    let spin = executor.load(SPIN).unwrap();
    let report = death(executor.run(spin.addr())).report.unwrap();
    assert_eq!(report.cause, Cause::CallTimeout(limit));
    assert_eq!(report.culprit().map(|frame| frame.address), Some(spin.addr()));
    Ok(())
}

/// `programs/spins_unasked.c`, compiled so that it spins at this stage.
fn spinning_library(workshop: &Workshop, stage: &str) -> Result<PathBuf, Missing> {
    workshop.compile("spins_unasked.c", "so", ["-shared", &format!("-DSTAGE={stage}")])
}

fn a_constructor_that_never_returns_blocks_no_call_and_no_limit(pair: Pair) -> Outcome {
    let (workshop, limit) = (Workshop::new(), Duration::from_secs(2));
    let library = spinning_library(&workshop, "constructor")?;
    let executor = pair.launcher()?.options(Options::new().call_timeout(limit)).spawn().unwrap();
    let increment = executor.load(INCREMENT).unwrap();
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| {
            while executor.run_int(increment.addr(), 1).is_ok() {
                std::thread::sleep(Duration::from_millis(20));
            }
        });
        executor.open(library)
    });
    assert_eq!(death(outcome).report.unwrap().cause, Cause::CallTimeout(limit));
    Ok(())
}

fn limits_still_hold_after_exit_is_called(pair: Pair) -> Outcome {
    let options = Options::new().call_timeout(Duration::from_secs(2));
    let executor = pair.launcher()?.options(options).spawn().unwrap();
    executor.open(spinning_library(&Workshop::new(), "destructor")?).unwrap();
    assert_eq!(
        death(executor.run_int(from_libc(&executor, "exit"), 0)).status.unwrap().code(),
        Some(124)
    );
    Ok(())
}

fn the_memory_limit_ends_a_runaway_that_has_no_descriptors_left(pair: Pair) -> Outcome {
    emulator::rule_out("a true count of its memory")?;
    let limit = 64 << 20;
    let executor = pair.launcher()?.options(Options::new().max_memory(limit)).spawn().unwrap();
    let pid = Pid::from_raw(executor.process_id().unwrap() as i32);
    prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), maximum: Some(3) }).unwrap();
    let (slab, megabyte) = (executor.reserve(1 << 30).unwrap(), vec![1; 1 << 20]);
    let write = |index: u64| {
        executor.write(Addr::new(slab.span().start().get() + (index << 20)), &megabyte)
    };
    assert_eq!(
        death((0..1024).try_for_each(write)).report.unwrap().cause,
        Cause::MemoryLimit(limit)
    );
    Ok(())
}
