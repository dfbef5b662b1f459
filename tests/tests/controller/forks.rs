//! The handles that a forked child inherits, and that spawning is no fork.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use jitport::controller::ControllerError;
use jitport_core::internal::executor::names;
use jitport_tests::cases;
use jitport_tests::harness::Outcome;

use crate::{CHANNELS, INCREMENT, in_forked_child, this_program_over};

cases![for CHANNELS =>
    each_handle_fails_in_the_child_and_still_works_in_the_parent,
    spawning_runs_no_fork_handler_and_leaves_no_page_copy_on_write,
];

#[allow(unsafe_code, reason = "counts forks and page faults")]
fn spawning_runs_no_fork_handler_and_leaves_no_page_copy_on_write(channel: &str) -> Outcome {
    const PAGES: usize = 256;
    static HAS_FORKED: AtomicBool = AtomicBool::new(false);
    extern "C" fn note_fork() {
        HAS_FORKED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler is sound at any time.
    unsafe { libc::pthread_atfork(Some(note_fork), None, None) };
    // SAFETY: zeros are a value of it, and the call only fills it.
    let faults = || unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage.ru_minflt as usize
    };
    let mut memory = std::hint::black_box(vec![1u8; PAGES * rustix::param::page_size()]);

    let launcher = this_program_over(channel).arg("spare").env("SPARE", "1");
    let executor = launcher.stdin(std::fs::File::open("/dev/null").unwrap()).spawn().unwrap();
    let before = faults();
    std::hint::black_box(&mut memory).fill(2);
    let faults = faults() - before;
    assert!(faults < PAGES / 2 && !HAS_FORKED.load(Ordering::Relaxed), "{faults} page faults");
    assert_eq!(executor.run_int(executor.load(INCREMENT).unwrap().addr(), 1).unwrap(), 2);
    Ok(())
}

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
