//! The handles that a forked child inherits.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use jitport::controller::ControllerError;
use jitport_core::internal::executor::names;
use jitport_tests::cases;
use jitport_tests::harness::Outcome;

use crate::{CHANNELS, INCREMENT, in_forked_child, this_program_over};

cases![for CHANNELS => each_handle_fails_in_the_child_and_still_works_in_the_parent];

fn each_handle_fails_in_the_child_and_still_works_in_the_parent(channel: &str) -> Outcome {
    let launcher = this_program_over(channel);
    let executor = launcher.spawn().unwrap();
    let (slab, code) = (executor.reserve(1).unwrap(), executor.load(INCREMENT).unwrap());
    let (span, increment, library) = (slab.span(), code.addr(), executor.process().unwrap());
    let run_int = executor.symbol(names::RUN_AS_INT_FUNCTION.released).unwrap();
    let pending = [1, 2].map(|it| executor.start::<i32>(run_int, (increment, it)).unwrap());
    let (remote, callback) = (executor.clone(), executor.callback(|_, (): ()| ()));
    let mut handles = Some((executor, slab, code, pending, callback));

    // The forks catch another thread at any point of a call.
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                assert_eq!(remote.run_int(increment, 41).unwrap(), 42);
            }
        });
        for _ in 0..20 {
            in_forked_child(|| {
                let (executor, slab, code, [waited, dropped], callback) = handles.take().unwrap();
                executor.interrupt();
                for outcome in [
                    executor.check(),
                    executor.run_int(increment, 1).map(drop),
                    executor.start::<i32>(run_int, (increment, 1)).map(drop),
                    executor.write(span.start(), b"child"),
                    executor.load(INCREMENT).map(drop),
                    library.lookup("getpid").map(drop),
                    waited.wait().map(drop),
                    code.release(),
                    slab.release(),
                ] {
                    assert!(
                        matches!(outcome, Err(ControllerError::Disconnected(_))),
                        "{outcome:?}"
                    );
                }
                drop((executor.callback(|_, (): ()| ()), callback, dropped, executor));
            });
        }
        is_done.store(true, Ordering::Relaxed);
    });

    let (executor, _slab, _code, pending, _callback) = handles.unwrap();
    assert_eq!(pending.map(|call| call.wait().unwrap()), [2, 3]);
    assert_eq!(executor.read(span.split_at(5).0).unwrap(), [0; 5]);
    if !jitport_tests::sanitizer::is_in_use() {
        in_forked_child(|| {
            let own = launcher.spawn().unwrap();
            assert_eq!(own.run_int(own.load(INCREMENT).unwrap().addr(), 1).unwrap(), 2);
        });
    }
    assert_eq!(executor.run_int(increment, 1).unwrap(), 2);
    Ok(())
}
