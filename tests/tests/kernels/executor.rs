//! A controller, and the executor that it spawns.

use std::process::Stdio;
use std::time::Duration;

use jitport::controller::{ControllerError, Launcher, Options};
use jitport::{Addr, Cause, Span};
use jitport_tests::cases;
use jitport_tests::harness::Outcome;
use rustix::process::Resource;

use crate::host::{MIB, set_limit};
use crate::linux::{ALL, Linux};
use crate::machine_code::returning;

cases![for ALL =>
    code_is_loaded_run_and_replaced,
    a_wrong_address_is_a_crash_with_a_report,
    the_call_timeout_holds,
];

/// One launcher for each way to an executor.
fn launchers() -> [Launcher; 2] {
    set_limit(Resource::Core, 0);
    let launcher = Launcher::this_program().configure(|command| _ = command.stderr(Stdio::null()));
    [launcher.clone(), launcher.over_pipes()]
}

fn cause_of<T>(outcome: Result<T, ControllerError>) -> Cause {
    match outcome.err() {
        Some(ControllerError::Died(death)) => death.report.expect("a report").cause,
        other => panic!("{other:?}"),
    }
}

fn code_is_loaded_run_and_replaced(linux: Linux) -> Outcome {
    linux.pretend()?;
    for launcher in launchers() {
        let executor = launcher.spawn().unwrap();
        for value in 0..3 {
            let code = executor.load(&returning(value, 64)).unwrap();
            assert_eq!(executor.run(code.addr()).unwrap(), value as i32);
        }
        // This is more than a pipe or a ring holds.
        let (slab, bytes) = (executor.reserve(4 * MIB).unwrap(), vec![7; 4 * MIB]);
        executor.write(slab.span().start(), &bytes).unwrap();
        assert!(executor.read(slab.span()).unwrap() == bytes);
        assert!(executor.process().unwrap().lookup("getpid").unwrap().is_some());
    }
    Ok(())
}

/// From Linux 5.14 on, it is only an error.
fn a_wrong_address_is_a_crash_with_a_report(linux: Linux) -> Outcome {
    linux.pretend()?;
    let wrong = Span::new(Addr::new(0x1000), 1).unwrap();
    for launcher in launchers() {
        let cause = cause_of(launcher.spawn().unwrap().read(wrong));
        let Cause::Signal { number, address, .. } = cause else { panic!("{cause:?}") };
        assert_eq!((number, address), (libc::SIGSEGV, Some(wrong.start())));
    }
    Ok(())
}

fn the_call_timeout_holds(linux: Linux) -> Outcome {
    const LIMIT: Duration = Duration::from_millis(500);
    linux.pretend()?;
    let [launcher, _] = launchers();
    let executor = launcher.options(Options::new().call_timeout(LIMIT)).spawn().unwrap();
    let pause = executor.process().and_then(|libc| libc.lookup("pause"));
    // On a busy host the look-up may be the call that is too slow.
    let outcome = pause.and_then(|pause| executor.run(pause.unwrap()));
    assert_eq!(cause_of(outcome), Cause::CallTimeout(LIMIT));
    Ok(())
}
