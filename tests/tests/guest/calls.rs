//! What holds from one call to the next, and among calls that run side by side.

use std::{
    io::{self, Write},
    process::Stdio,
    sync::Mutex,
    thread,
    time::Duration,
};

use jitport::{
    Addr, Cause,
    controller::{Controller, ControllerError, Launcher, Options},
};
use jitport_tests::{
    binaries, emulator,
    harness::{Outcome, Trial},
    process::wait_until,
    tests,
    tools::Missing,
    workshop::Workshop,
};
use rustix::process::{Pid, Signal, kill_process};

use crate::descriptors::require_close_range;

const LIMIT: Duration = Duration::from_millis(700);

pub(crate) fn tests() -> Vec<Trial> {
    let mut tests = tests![for ["ring", "pipes"] => the_channel_outlives_a_library_that_closes_it];
    tests.extend(tests![for ["work_for_ever", "sleep_for_ever", "yield_for_ever"] =>
        an_endless_call_among_others_still_times_out,
    ]);
    tests.extend(tests![
        calls_that_wait_for_a_cpu_do_not_time_out,
        a_blocked_signal_waits_for_a_later_call,
        an_idle_executor_can_be_terminated,
        a_pipe_that_the_program_closes_is_closed,
    ]);
    tests
}

/// An executor that has `calls.c`.
struct Loaded {
    executor: Controller,
    path: String,
    _workshop: Workshop,
}

impl Loaded {
    fn by(launcher: Launcher) -> Result<Self, Missing> {
        emulator::rule_out("the process to itself")?;
        let workshop = Workshop::new();
        let path = workshop.shared_library("guest/calls.c")?.to_str().unwrap().into();
        Ok(Self { executor: launcher.spawn().unwrap(), path, _workshop: workshop })
    }

    fn find(&self, name: &str) -> Addr {
        self.executor.open(&self.path).unwrap().lookup(name).unwrap().unwrap()
    }

    fn run(&self, name: &str) -> Result<i32, ControllerError> {
        self.executor.run(self.find(name))
    }

    /// Thirty calls of 60 ms on one CPU, so that each takes 1.8 s.
    fn crowd(&self, work: Addr) -> Vec<Result<i32, ControllerError>> {
        thread::scope(|scope| {
            let calls: Vec<_> = (0..30).map(|_| scope.spawn(|| self.executor.run(work))).collect();
            calls.into_iter().map(|call| call.join().unwrap()).collect()
        })
    }

    fn send(&self, signal: Signal) {
        let id = self.executor.process_id().unwrap().cast_signed();
        kill_process(Pid::from_raw(id).unwrap(), signal).unwrap();
    }
}

fn launcher() -> Launcher {
    Launcher::new(binaries::executor())
}

fn cause_of(outcome: Result<i32, ControllerError>) -> Cause {
    match outcome {
        Err(ControllerError::Died(death)) => death.report.expect("a report").cause,
        other => panic!("{other:?}"),
    }
}

fn the_channel_outlives_a_library_that_closes_it(channel: &str) -> Outcome {
    require_close_range()?;
    let loaded = Loaded::by(if channel == "ring" { launcher() } else { launcher().over_pipes() })?;
    for _ in 0..5 {
        assert_eq!(loaded.run("close_everything").unwrap(), 0);
    }
    let cause = cause_of(loaded.run("crash"));
    assert!(matches!(cause, Cause::Signal { number: libc::SIGSEGV, .. }), "{cause:?}");
    Ok(())
}

fn calls_that_wait_for_a_cpu_do_not_time_out() -> Outcome {
    if !std::fs::read_to_string("/proc/self/schedstat").is_ok_and(|it| !it.starts_with("0 0")) {
        return Err(Missing::from_host("the kernel does not count waits for a CPU"));
    }
    let loaded = Loaded::by(launcher().options(Options::new().call_timeout(LIMIT)))?;
    for outcome in loaded.crowd(loaded.find("work_for_60_ms")) {
        assert_eq!(outcome.unwrap(), 60);
    }
    Ok(())
}

fn an_endless_call_among_others_still_times_out(name: &str) -> Outcome {
    let loaded = Loaded::by(launcher().options(Options::new().call_timeout(LIMIT)))?;
    let (endless, work) = (loaded.find(name), loaded.find("work_for_60_ms"));
    thread::scope(|scope| {
        scope.spawn(|| while loaded.executor.run(work).is_ok() {});
        assert_eq!(cause_of(loaded.executor.run(endless)), Cause::CallTimeout(LIMIT));
    });
    Ok(())
}

fn a_blocked_signal_waits_for_a_later_call() -> Outcome {
    let loaded = Loaded::by(launcher())?;
    assert_eq!(loaded.run("block_user_signal").unwrap(), 0);
    for _ in 0..5 {
        // After a long call, another worker runs the next.
        loaded.run("nap").unwrap();
        loaded.run("nap").unwrap();
        loaded.send(Signal::USR1);
        assert_eq!(loaded.run("await_user_signal").unwrap(), libc::SIGUSR1);
    }
    Ok(())
}

fn an_idle_executor_can_be_terminated() -> Outcome {
    for naps in 0..3 {
        let loaded = Loaded::by(launcher())?;
        (0..naps).for_each(|_| _ = loaded.run("nap").unwrap());
        let path = format!("/proc/{}", loaded.executor.process_id().unwrap());
        loaded.send(Signal::TERM);
        wait_until("the executor has gone", || !std::fs::exists(&path).unwrap());
    }
    Ok(())
}

/// No thread of the executor's may hold a copy of the program's descriptors.
fn a_pipe_that_the_program_closes_is_closed() -> Outcome {
    let (reader, mut writer) = io::pipe().unwrap();
    let reader = Mutex::new(Some(reader));
    let give_reader = move |command: &mut std::process::Command| {
        command.stdin(Stdio::from(reader.lock().unwrap().take().unwrap()));
    };
    let loaded = Loaded::by(launcher().configure(give_reader))?;
    writer.write_all(b"x").unwrap();
    assert_eq!(loaded.run("close_stdin").unwrap(), 0);
    // Another test's child has a copy from its `fork` to its `exec`.
    wait_until("the pipe breaks", || writer.write(b"x").is_err());
    Ok(())
}
