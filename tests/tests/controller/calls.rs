//! Calls in both directions.

use std::sync::{Arc, OnceLock, mpsc};
use std::thread;

use jitport::Addr;
use jitport::controller::{
    Callback, Controller, ControllerError, Library, Pending, Region, Remote, Slab,
};
use jitport_tests::emulator::{self, rounds};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::tests;

use crate::{ALL, INCREMENT, OURS, Pair, Raw, SPIN, Wrappers, from_libc};

const _: fn() = || {
    fn shareable<T: Send + Sync>() {}
    shareable::<(Controller, Remote, Slab, Region, Library, Callback, Pending<u8>, ControllerError)>(
    );
};

pub(crate) fn tests() -> Vec<Trial> {
    let mut all = tests![for ALL =>
        plain_functions_run_in_the_executor,
        typed_and_large_arguments_come_back,
        many_calls_are_in_flight_from_many_threads,
        a_call_that_never_returns_blocks_no_other,
        callbacks_nest,
        a_value_that_is_longer_than_its_type_is_an_error,
        a_missing_symbol_and_a_missing_library_are_told_apart,
    ];
    all.extend(tests![for OURS => a_failed_call_says_why_and_the_next_works]);
    all
}

fn plain_functions_run_in_the_executor(pair: Pair) -> Outcome {
    let executor = pair.spawn()?;
    let pid = executor.run(from_libc(&executor, "getpid")).unwrap();
    assert_eq!(Some(pid as u32), executor.process_id());
    assert_ne!(pid as u32, std::process::id());

    let increment = executor.load(INCREMENT).unwrap();
    assert_eq!(executor.run_int(increment.addr(), -8).unwrap(), -7);
    // As `main`, it returns argc + 1.
    assert_eq!(executor.run_main(increment.addr(), &["name", "", "x"]).unwrap(), 4);
    Ok(())
}

fn typed_and_large_arguments_come_back(pair: Pair) -> Outcome {
    let executor = pair.spawn()?;
    let echo = Wrappers::open(&executor)?.get("echo");
    let echoed: (i16, String, Vec<Option<u64>>) =
        executor.call(echo, (-2i16, "é", [Some(1u64), None])).unwrap();
    assert_eq!(echoed, (-2, "é".into(), vec![Some(1), None]));

    // Both directions are full at once.
    let large = || Raw((0..rounds(3_000_000)).map(|index| (index % 251) as u8).collect());
    let calls = [(); 3].map(|()| executor.start::<Raw>(echo, large()).unwrap());
    assert!(calls.into_iter().all(|call| call.wait().unwrap() == large()));
    assert!(matches!(executor.call::<u64>(echo, 1u8), Err(ControllerError::Decode(_))));
    Ok(())
}

fn many_calls_are_in_flight_from_many_threads(pair: Pair) -> Outcome {
    let executor = pair.spawn()?;
    let echo = Wrappers::open(&executor)?.get("echo");
    thread::scope(|scope| {
        for thread in 0..4u32 {
            let executor = &executor;
            scope.spawn(move || {
                let start =
                    |index| (index, executor.start::<(u32, u32)>(echo, (thread, index)).unwrap());
                let calls: Vec<_> = (0..rounds(500) as u32).map(start).collect();
                // A third are dropped, and their results must go nowhere else.
                for (index, call) in calls.into_iter().rev().filter(|(index, _)| index % 3 > 0) {
                    assert_eq!(call.wait().unwrap(), (thread, index));
                    assert_eq!(executor.call::<u32>(echo, !index).unwrap(), !index);
                }
            });
        }
    });
    Ok(())
}

fn a_call_that_never_returns_blocks_no_other(pair: Pair) -> Outcome {
    let executor = pair.spawn()?;
    let (spin, increment) = (executor.load(SPIN).unwrap(), executor.load(INCREMENT).unwrap());
    let stuck = executor.start::<()>(spin.addr(), ()).unwrap();
    for number in 0..100 {
        assert_eq!(executor.run_int(increment.addr(), number).unwrap(), number + 1);
    }
    executor.interrupt();
    assert!(matches!(stuck.wait(), Err(ControllerError::Interrupted)));
    Ok(())
}

fn callbacks_nest(pair: Pair) -> Outcome {
    let executor = pair.spawn()?;
    let wrappers = Wrappers::open(&executor)?;
    let relays = [wrappers.get("relay"), wrappers.get("relay_from_new_thread")];
    let route = Arc::new(OnceLock::<((Addr, Addr), Addr)>::new());
    let known = Arc::clone(&route);
    let triangle = executor.callback(move |executor, number: u64| match number {
        0 => 0,
        _ => {
            let args = (known.get().unwrap(), number - 1);
            number + executor.call::<u64>(relays[number as usize % 2], args).unwrap()
        }
    });
    let route = route.get_or_init(|| (executor.dispatch().unwrap(), triangle.tag()));
    assert_eq!(executor.call::<u64>(relays[0], (route, 40u64)).unwrap(), 820);
    Ok(())
}

fn a_value_that_is_longer_than_its_type_is_an_error(pair: Pair) -> Outcome {
    let executor = pair.spawn()?;
    let (wrappers, wide) = (Wrappers::open(&executor)?, 0x1_0000_0007u64);
    let (echo, relay) = (wrappers.get("echo"), wrappers.get("relay"));
    assert_eq!(executor.call::<u64>(echo, wide).unwrap(), wide);
    for outcome in [
        executor.call::<u32>(echo, wide).map(drop),
        executor.start::<u32>(echo, wide).unwrap().wait().map(drop),
        executor.call::<()>(echo, 0u8),
    ] {
        assert!(matches!(outcome, Err(ControllerError::Decode(_))), "{outcome:?}");
    }

    let (heard, arguments) = mpsc::channel();
    let narrow = executor.callback(move |_, value: u32| heard.send(value).is_ok());
    let route = (executor.dispatch().unwrap(), narrow.tag());
    assert!(executor.call::<bool>(relay, (route, 5u32)).unwrap());
    assert!(executor.call::<bool>(relay, (route, wide)).is_err());
    assert_eq!(Vec::from_iter(arguments.try_iter()), [5]);
    Ok(())
}

fn a_missing_symbol_and_a_missing_library_are_told_apart(pair: Pair) -> Outcome {
    let executor = pair.spawn()?;
    assert_eq!(executor.process().unwrap().lookup("no_such_symbol").unwrap(), None);
    let error = executor.open("/no/such/library.so").unwrap_err();
    assert!(
        matches!(&error, ControllerError::Failed(why) if why.contains("/no/such/library.so")),
        "{error}"
    );
    Ok(())
}

fn a_failed_call_says_why_and_the_next_works(pair: Pair) -> Outcome {
    emulator::rule_out("the kernel to tell what may be accessed")?;
    let log = tempfile::NamedTempFile::new().unwrap();
    let stderr = log.reopen().unwrap();
    let logged = pair.launcher()?.configure(move |it| _ = it.stderr(stderr.try_clone().unwrap()));
    let executor = logged.spawn().unwrap();
    let wrappers = Wrappers::open(&executor)?;
    let (relay, dispatch) = (wrappers.get("relay"), executor.dispatch().unwrap());
    let panics = executor.callback::<(), ()>(|_, ()| std::panic::resume_unwind(Box::new(())));
    let removed = executor.callback(|_, (): ()| ()).tag();
    let released = executor.load(INCREMENT).unwrap();
    executor.run_int(released.addr(), 0).unwrap();
    let stale = released.addr();
    drop(released);

    for (outcome, reason) in [
        (executor.call(wrappers.get("fail_out_of_band"), Raw(b"on purpose".into())), "on purpose"),
        (executor.call(relay, (dispatch, panics.tag())), "panicked"),
        (executor.call(relay, (dispatch, removed)), "no callback has the tag"),
        (executor.run_int(stale, 0).map(drop), "there is no code at"),
        (executor.write(Addr::new(8), b"x"), "cannot write 1 bytes at 0x8: not writable"),
        (executor.load(&[]).map(drop), "there is no code to load"),
    ] {
        assert!(
            matches!(&outcome, Err(ControllerError::Failed(why)) if why.contains(reason)),
            "{outcome:?}"
        );
    }
    assert_eq!(executor.call::<u8>(wrappers.get("echo"), 7u8).unwrap(), 7);
    assert_eq!(std::fs::read_to_string(log).unwrap(), "", "it printed what it returned");
    Ok(())
}
