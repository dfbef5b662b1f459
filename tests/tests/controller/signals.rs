//! A controller in a host that has its own use for signals.

#![allow(unsafe_code, reason = "sets signals")]

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::sync::{Arc, Barrier};
use std::time::Duration;
use std::{fs, io, mem, ptr, thread};

use jitport::controller::{Callback, Controller, ControllerError, Launcher, Options};
use jitport::executor::Executor;
use jitport::{Cause, Descriptors};
use jitport_tests::habits::start_periodic_signal;
use jitport_tests::harness::Outcome;
use jitport_tests::process::wait_until;
use jitport_tests::{alone, cases};

use crate::code::STORE_TO_EIGHT;
use crate::hostile::{frame, setup};
use crate::{CHANNELS, INCREMENT, from_libc, is_running, this_program_over};

pub(crate) fn cases() -> Vec<alone::Case> {
    [channels::cases(), children::cases(), threads::cases()].into_iter().flatten().collect()
}

fn block(signals: impl IntoIterator<Item = i32>) {
    // SAFETY: zeros are a value of a set, and any mask is sound.
    unsafe {
        let mut set = mem::zeroed();
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(&raw mut set, signal));
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const set, ptr::null_mut());
    }
}

/// The mask of a thread, from its folder in `/proc`. It is `None` if the thread has ended.
fn mask_of(thread: impl AsRef<std::path::Path>) -> Option<u64> {
    let status = fs::read_to_string(thread.as_ref().join("status")).ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t"))?;
    u64::from_str_radix(mask, 16).ok()
}

fn own_mask() -> u64 {
    mask_of("/proc/thread-self").unwrap()
}

fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// The masks of the threads whose names start with `prefix`.
fn masks_of_threads(prefix: &str) -> Vec<u64> {
    let threads = fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().path());
    let is_named = |it: &std::path::PathBuf| {
        fs::read_to_string(it.join("comm")).is_ok_and(|name| name.starts_with(prefix))
    };
    threads.filter(is_named).filter_map(mask_of).collect()
}

fn assert_crash_is_reported(launcher: &Launcher) -> Option<i32> {
    let executor = launcher.spawn().unwrap();
    let outcome = executor.run(executor.load(STORE_TO_EIGHT).unwrap().addr());
    let Err(ControllerError::Died(death)) = outcome else { panic!("{outcome:?}") };
    assert!(matches!(death.report.unwrap().cause, Cause::Signal { number: libc::SIGSEGV, .. }));
    death.status.and_then(|status| status.signal())
}

mod channels {
    use super::*;

    cases![for CHANNELS =>
        a_periodic_signal_restarts_no_wait,
        a_crash_is_reported_to_a_host_that_blocks_every_signal,
    ];

    fn a_periodic_signal_restarts_no_wait(channel: &str) -> Outcome {
        start_periodic_signal();
        // It waits for the end of a pipe that the controller keeps open.
        let silent = Launcher::new("sh").configure(|command| {
            let inherited = Vec::from_iter(command.get_args().map(ToOwned::to_owned));
            *command = Command::new("sh");
            command.args(["-c", "read line"]).args(inherited).stdin(Stdio::piped());
        });
        let silent = if channel == "pipes" { silent.over_pipes() } else { silent };
        let outcome = silent.options(Options::new().start_timeout(Duration::from_millis(200)));
        assert!(matches!(outcome.spawn(), Err(ControllerError::Silent(_))));

        let executor = this_program_over(channel).spawn().unwrap();
        assert_eq!(executor.run_int(from_libc(&executor, "usleep"), 20_000).unwrap(), 0);
        // Dropping must give up waiting for it.
        let pid = executor.process_id().unwrap();
        // SAFETY: it is our child.
        unsafe { libc::kill(pid as i32, libc::SIGSTOP) };
        drop(executor);
        assert!(!is_running(pid));
        Ok(())
    }

    fn a_crash_is_reported_to_a_host_that_blocks_every_signal(channel: &str) -> Outcome {
        block(1..32);
        assert_eq!(assert_crash_is_reported(&this_program_over(channel)), Some(libc::SIGSEGV));
        Ok(())
    }
}

mod children {
    use super::*;

    cases![for ["ignored", "reaped"] => a_host_that_takes_its_childrens_statuses_loses_nothing];

    extern "C" fn reap_all(_: i32) {
        // SAFETY: a handler may call these, and the error code is put back.
        unsafe {
            let errno = *libc::__errno_location();
            while libc::waitpid(-1, ptr::null_mut(), libc::WNOHANG) > 0 {}
            *libc::__errno_location() = errno;
        }
    }

    fn a_host_that_takes_its_childrens_statuses_loses_nothing(how: &str) -> Outcome {
        let action = if how == "ignored" { libc::SIG_IGN } else { reap_all as *const () as usize };
        // SAFETY: the handler is sound at any time.
        unsafe { libc::signal(libc::SIGCHLD, action) };
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
        let version = Vec::from_iter(release.split('.').take(2).map(|it| it.parse().unwrap_or(0)));
        let kernel_keeps_status = version[..] >= [6, 15][..];

        for launcher in CHANNELS.map(this_program_over) {
            let signal = assert_crash_is_reported(&launcher);
            assert!(signal == Some(libc::SIGSEGV) || !kernel_keeps_status && signal.is_none());

            let executor = launcher.spawn().unwrap();
            assert_eq!(executor.run_int(executor.load(INCREMENT).unwrap().addr(), 1).unwrap(), 2);
            let pid = executor.process_id().unwrap();
            executor.interrupt();
            wait_until("the executor is gone", || !is_running(pid));
        }

        for (program, why) in [("/no/such", "No such file"), ("no-such", "No such file")] {
            let error = Launcher::new(program).spawn().unwrap_err().to_string();
            assert!(error.starts_with(&format!("cannot start {program}: {why}")), "{error}");
        }
        let refuse = || Err(io::Error::from_raw_os_error(libc::EPERM));
        // SAFETY: the closure does nothing.
        let failing = Launcher::new("true").configure(move |it| _ = unsafe { it.pre_exec(refuse) });
        assert!(failing.spawn().unwrap_err().to_string().starts_with("cannot start true: "));
        Ok(())
    }
}

mod threads {
    use super::*;

    cases![
        only_a_running_callback_takes_signals_and_its_thread_ends_when_idle,
        embedded_code_has_the_mask_of_the_thread_that_serves,
    ];

    fn assert_none_takes(signal: i32) {
        wait_until("our threads block it", || {
            let masks = masks_of_threads("jitport-");
            !masks.is_empty() && masks.iter().all(|mask| mask & bit(signal) != 0)
        });
    }

    fn call_back(controller: &mut UnixStream, callback: &Callback, sequence: u64) {
        let mut call = frame(3, sequence, ());
        call[24..].copy_from_slice(&callback.tag().get().to_le_bytes());
        controller.write_all(&call).unwrap();
    }

    fn mask_in_result(controller: &mut UnixStream) -> u64 {
        let mut result = [0; 40];
        controller.read_exact(&mut result).unwrap();
        u64::from_le_bytes(result[32..].try_into().unwrap())
    }

    fn only_a_running_callback_takes_signals_and_its_thread_ends_when_idle() -> Outcome {
        const CROWD: usize = 8;
        let spawned = Launcher::this_program().spawn().unwrap();
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(&setup(4096, &[])).unwrap();
        let connected =
            Controller::connect(Descriptors::socket(ours).unwrap(), Options::new()).unwrap();

        block([libc::SIGUSR2]);
        let crowd = Arc::new(Barrier::new(CROWD));
        let callback = connected.callback(move |_, (): ()| (crowd.wait(), own_mask()).1);
        (0..CROWD as u64).for_each(|sequence| call_back(&mut theirs, &callback, sequence));
        (0..CROWD).for_each(|_| assert_eq!(mask_in_result(&mut theirs), bit(libc::SIGUSR2)));
        assert_none_takes(libc::SIGTERM);

        // A worker keeps the mask between the callbacks of one call, and no longer.
        let plain = connected.callback(|_, (): ()| own_mask());
        thread::scope(|scope| {
            scope.spawn(|| connected.call::<()>(jitport::Addr::new(1), ()).unwrap());
            let mut request = [0; 32];
            theirs.read_exact(&mut request).unwrap();
            for _ in 0..100 {
                call_back(&mut theirs, &plain, 0);
                assert_eq!(mask_in_result(&mut theirs), bit(libc::SIGUSR2));
            }
            let sequence = u64::from_le_bytes(request[16..24].try_into().unwrap());
            theirs.write_all(&frame(2, sequence, ())).unwrap();
        });
        assert_none_takes(libc::SIGTERM);

        drop((spawned, connected));
        wait_until("our threads have ended", || masks_of_threads("jitport-").is_empty());
        Ok(())
    }

    /// Workers are shared, so the second executor gets those of the first.
    fn embedded_code_has_the_mask_of_the_thread_that_serves() -> Outcome {
        for signal in [libc::SIGUSR1, libc::SIGUSR2] {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let mut embedded = Executor::new().unwrap();
            embedded.services().add_function("mask", |call| call.reply(own_mask())).unwrap();
            let serving = thread::spawn(move || {
                block([signal]);
                // SAFETY: the controller is the code below.
                unsafe { embedded.serve(Descriptors::socket(theirs).unwrap()) }.unwrap().is_clean()
            });
            let executor =
                Controller::connect(Descriptors::socket(ours).unwrap(), Options::new()).unwrap();
            let mask = executor.call::<u64>(executor.symbol("mask").unwrap(), ());
            assert_eq!(mask.unwrap(), bit(signal));
            drop(executor);
            assert!(serving.join().unwrap());
            assert_none_takes(libc::SIGTERM);
        }
        Ok(())
    }
}
