//! Deadlines and stoppers. A stop that is lost shows as a hang.

use std::hint::black_box;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};
use std::{mem, panic, ptr, thread};

use jitport::Addr;
use jitport::runtime::Runtime;
use jitport::traps::{Code, Limits, Stopper, Trap, TrapKind, should_stop};
use jitport_tests::harness::Outcome;
use jitport_tests::process::wait_until;
use jitport_tests::{cases, emulator};

use crate::handlers::death_of;
use crate::machine::*;

cases![
    a_deadline_ends_a_loop,
    the_earliest_deadline_holds,
    a_limit_does_not_end_the_closure_but_it_can_ask,
    another_thread_ends_a_loop,
    a_stop_reaches_its_own_call_only,
    host_code_is_neither_cut_short_nor_woken,
    a_loop_of_slow_host_calls_ends_as_one_returns,
    a_host_function_that_waits_can_ask,
    a_stop_lets_a_host_function_throw_by_a_table_of_its_own,
    a_runtime_keeps_the_return_address_of_a_safepoint,
    an_inner_deadline_spares_the_outer_call,
    an_outer_stop_ends_both_calls,
    a_blocked_signal_is_blocked_again_afterwards,
    the_child_of_a_fork_has_deadlines_too,
    stops_race_with_the_ends_of_calls,
    a_refused_timer_is_an_error,
];

fn soon() -> Limits {
    Limits::new().timeout(Duration::from_millis(20))
}

fn redirecting() -> Limits {
    // SAFETY: the tests that use this have no host function that throws.
    unsafe { Limits::new().redirect_returns() }
}

fn kind<R>(outcome: Result<R, Trap>) -> Option<TrapKind> {
    outcome.err().map(|trap| trap.kind)
}

/// Has compiled code call `host` for ever. That gets the call's stopper, by its address.
fn repeat(mut limits: Limits, host: Host) -> Trap {
    let (repeat, stopper) = (REPEAT.publish(), limits.stopper());
    let body = || repeat.call(address_of_data(&stopper), address_of(host));
    let trap = catch_in(&*HEAP, limits, body).unwrap_err();
    assert_eq!(trap.kind, TrapKind::Stopped);
    assert!(repeat.contains(trap.pc.unwrap()), "{trap:?}");
    trap
}

fn stop(stopper: u64) {
    // SAFETY: each test passes the address of its stopper.
    unsafe { &*Addr::new(stopper).as_ptr::<Stopper>() }.stop();
}

/// Uses this much of the CPU, which takes many ticks however busy the machine is.
fn work_for(time: Duration) {
    let used = || {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
        Duration::try_from(now).unwrap()
    };
    let end = used() + time;
    while used() < end {
        black_box((0..black_box(10_000u64)).map(black_box).sum::<u64>());
    }
}

fn a_deadline_ends_a_loop() -> Outcome {
    let spin = SPIN.publish();
    for _ in 0..3 {
        let deadline = Instant::now() + Duration::from_millis(20);
        let trap = catch_in(&*HEAP, Limits::new().deadline(deadline), || spin.call(0, 0));
        assert_eq!(kind(trap), Some(TrapKind::TimedOut));
        assert!(deadline <= Instant::now());
    }
    assert_eq!(catch_in(&*HEAP, Limits::new().timeout(Duration::MAX), || 5).unwrap(), 5);
    Ok(())
}

fn the_earliest_deadline_holds() -> Outcome {
    let (now, hour) = (Instant::now(), Duration::from_secs(3600));
    for limits in [
        Limits::new().deadline(now).timeout(hour),
        Limits::new().deadline(now).timeout(Duration::MAX),
        Limits::new().timeout(hour).deadline(now),
        Limits::new().timeout(Duration::ZERO).deadline(now + hour),
    ] {
        assert_eq!(kind(catch_in(&*HEAP, limits, || ())), Some(TrapKind::TimedOut));
    }
    Ok(())
}

fn a_limit_does_not_end_the_closure_but_it_can_ask() -> Outcome {
    let mut limits = Limits::new();
    let stopper = limits.stopper();
    let body = || {
        stopper.stop();
        work_for(Duration::from_millis(30));
        should_stop()
    };
    assert!(catch_in(&*HEAP, limits, body).unwrap());
    Ok(())
}

fn another_thread_ends_a_loop() -> Outcome {
    let (announce, mut limits, is_running) =
        (ANNOUNCE.publish(), Limits::new(), AtomicBool::new(false));
    let stopper = limits.stopper();
    thread::scope(|scope| {
        scope.spawn(|| {
            wait_until("the loop runs", || is_running.load(Relaxed));
            stopper.stop();
        });
        let body = || announce.call(address_of_data(&is_running), 0);
        let trap = catch_in(&*HEAP, limits, body).unwrap_err();
        assert_eq!(trap.kind, TrapKind::Stopped);
        assert!(announce.contains(trap.pc.unwrap()));
    });
    Ok(())
}

fn a_stop_reaches_its_own_call_only() -> Outcome {
    let mut limits = Limits::new();
    limits.stopper().stop();
    let early = catch_in(&*HEAP, limits, || unreachable!()).unwrap_err();
    assert_eq!((early.kind, early.pc), (TrapKind::Stopped, None));

    let (spin, mut limits) = (SPIN.publish(), Limits::new());
    let late = limits.stopper();
    catch_in(&*HEAP, limits, || ()).unwrap();
    let body = || (late.stop(), spin.call(0, 0));
    assert_eq!(kind(catch_in(&*HEAP, soon(), body)), Some(TrapKind::TimedOut));
    Ok(())
}

fn host_code_is_neither_cut_short_nor_woken() -> Outcome {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    extern "C-unwind" fn host(stopper: u64) -> u64 {
        if !IS_DONE.load(Relaxed) {
            stop(stopper);
            for _ in 0..20 {
                work_for(Duration::from_millis(2));
                // SAFETY: there are no descriptors. Any signal's handler would make this fail.
                assert_eq!(unsafe { libc::poll(ptr::null_mut(), 0, 5) }, 0);
            }
            IS_DONE.store(true, Relaxed);
        }
        0
    }
    repeat(Limits::new(), host);
    assert!(IS_DONE.swap(false, Relaxed));
    repeat(redirecting(), host);
    assert!(IS_DONE.load(Relaxed));
    Ok(())
}

fn a_loop_of_slow_host_calls_ends_as_one_returns() -> Outcome {
    static RETURNS: AtomicU64 = AtomicU64::new(0);
    extern "C-unwind" fn host(stopper: u64) -> u64 {
        stop(stopper);
        work_for(Duration::from_millis(50));
        RETURNS.fetch_add(1, Relaxed)
    }
    assert_eq!(repeat(redirecting(), host).skipped_host_frames, Some(false));
    // On a busy machine, one call may go without a tick.
    assert!((1..10).contains(&RETURNS.load(Relaxed)));
    Ok(())
}

fn a_host_function_that_waits_can_ask() -> Outcome {
    static RETURNS: AtomicU64 = AtomicU64::new(0);
    extern "C-unwind" fn host(stopper: u64) -> u64 {
        assert!(!should_stop());
        thread::spawn(move || stop(stopper));
        wait_until("the call is stopped", should_stop);
        RETURNS.fetch_add(1, Relaxed)
    }
    assert!(!should_stop());
    repeat(redirecting(), host);
    assert_eq!((RETURNS.load(Relaxed), should_stop()), (1, false));
    Ok(())
}

/// Gives the unwinder, but not jitport, a table that finds the caller by the frame pointer.
fn register_unwind_table(function: Function) {
    unsafe extern "C" {
        fn __register_frame(table: *const u8);
    }
    let [fp, link] = if cfg!(target_arch = "x86_64") { [6, 16] } else { [29, 30] };
    // The caller's stack pointer is `fp + 16`. The return address and its `fp` lie below that.
    let rules = [0x0c, fp, 16, 0x80 | link, 1, 0x80 | fp, 2];
    let cie = [&16u32.to_ne_bytes()[..], &[0; 4], &[1, 0, 1, 0x78, link], &rules].concat();
    let code = [function.0.get(), 64].map(u64::to_ne_bytes).concat();
    let fde = [[20, 24].map(u32::to_ne_bytes).concat(), code].concat();
    // SAFETY: the table is whole, and stays.
    unsafe { __register_frame([cie, fde, vec![0; 4]].concat().leak().as_ptr()) };
}

/// Has `function`, which is a [`CALL`], call `host` with the address of the call's stopper.
fn call_once(code: &impl Code, mut limits: Limits, function: Function, host: Host) -> Option<u64> {
    let stopper = limits.stopper();
    catch_in(code, limits, || function.call(address_of_data(&stopper), address_of(host))).ok()
}

fn a_stop_lets_a_host_function_throw_by_a_table_of_its_own() -> Outcome {
    extern "C-unwind" fn host(stopper: u64) -> u64 {
        stop(stopper);
        work_for(Duration::from_millis(20));
        panic::resume_unwind(Box::new(should_stop()))
    }
    fn throw_through(code: &impl Code, function: Function) {
        register_unwind_table(function);
        let call = panic::AssertUnwindSafe(|| call_once(code, Limits::new(), function, host));
        assert_eq!(panic::catch_unwind(call).unwrap_err().downcast_ref(), Some(&true));
    }
    throw_through(&*HEAP, CALL.publish());
    let runtime = Runtime::new(()).unwrap();
    let code = runtime.heap().publish(CALL.bytes()).unwrap();
    let function = runtime.builder("call").unwrap().publish(code).unwrap();
    throw_through(&runtime, Function(function.code().start()));
    Ok(())
}

fn a_runtime_keeps_the_return_address_of_a_safepoint() -> Outcome {
    extern "C-unwind" fn host(stopper: u64) -> u64 {
        stop(stopper);
        should_stop().into()
    }
    let runtime = Runtime::new(()).unwrap();
    let stops_at_return = |is_safepoint: bool| {
        let mut builder = runtime.builder("call").unwrap();
        let after_call = if cfg!(target_arch = "x86_64") { 6 } else { 12 };
        is_safepoint.then(|| builder.safepoint(after_call, &[]).unwrap());
        let function = builder.publish(runtime.heap().publish(CALL.bytes()).unwrap()).unwrap();
        call_once(&runtime, redirecting(), Function(function.code().start()), host).is_none()
    };
    assert!(stops_at_return(false));
    // A tick may yet land in the two instructions after the call.
    assert!(!(0..5).all(|_| stops_at_return(true)));
    Ok(())
}

fn an_inner_deadline_spares_the_outer_call() -> Outcome {
    let (spin, mut limits) = (SPIN.publish(), Limits::new());
    let (stopper, mut inner) = (limits.stopper(), None);
    let outer = catch_in(&*HEAP, limits, || {
        inner = kind(catch_in(&*HEAP, soon(), || spin.call(0, 0)));
        stopper.stop();
        spin.call(0, 0)
    });
    assert_eq!((inner, kind(outer)), (Some(TrapKind::TimedOut), Some(TrapKind::Stopped)));
    Ok(())
}

fn an_outer_stop_ends_both_calls() -> Outcome {
    let (spin, mut limits) = (SPIN.publish(), Limits::new());
    let (stopper, mut inner) = (limits.stopper(), None);
    let outer = catch_in(&*HEAP, limits, || {
        let distant = Limits::new().timeout(Duration::from_secs(3600));
        inner = kind(catch_in(&*HEAP, distant, || (stopper.stop(), spin.call(0, 0))));
        spin.call(0, 0)
    });
    assert_eq!([inner, kind(outer)], [Some(TrapKind::Stopped); 2]);
    Ok(())
}

fn a_blocked_signal_is_blocked_again_afterwards() -> Outcome {
    let spin = SPIN.publish();
    // SAFETY: the set is filled before it is read.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigfillset(&raw mut set);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const set, ptr::null_mut());
        assert_eq!(kind(catch_in(&*HEAP, soon(), || spin.call(0, 0))), Some(TrapKind::TimedOut));
        libc::pthread_sigmask(libc::SIG_SETMASK, ptr::null(), &raw mut set);
        assert_eq!(libc::sigismember(&raw const set, libc::SIGURG), 1);

        // A timer that was left ticking would make the signal pending.
        work_for(Duration::from_millis(30));
        libc::sigpending(&raw mut set);
        assert_eq!(libc::sigismember(&raw const set, libc::SIGURG), 0);
    }
    Ok(())
}

fn the_child_of_a_fork_has_deadlines_too() -> Outcome {
    let spin = SPIN.publish();
    let time_out = || {
        assert_eq!(kind(catch_in(&*HEAP, soon(), || spin.call(0, 0))), Some(TrapKind::TimedOut));
    };
    time_out();
    assert_eq!(death_of(time_out), None);
    time_out();
    Ok(())
}

fn stops_race_with_the_ends_of_calls() -> Outcome {
    let [spin, load] = [SPIN, LOAD].map(Template::publish);
    for round in 0..emulator::rounds(400) {
        let mut limits = Limits::new();
        let stopper = limits.stopper();
        let function = if round % 8 == 0 { spin } else { load };
        let call = move || catch_in(&*HEAP, limits, || function.call(address_of_data(&3u64), 0));
        let caller = thread::spawn(call);
        thread::sleep(Duration::from_micros(round as u64 % 100));
        stopper.stop();
        let outcome = caller.join().unwrap().map_err(|trap| trap.kind);
        assert!(matches!(outcome, Ok(3) | Err(TrapKind::Stopped)), "{outcome:?}");
    }
    Ok(())
}

fn a_refused_timer_is_an_error() -> Outcome {
    // SAFETY: this only lowers a limit.
    unsafe { libc::setrlimit(libc::RLIMIT_SIGPENDING, &libc::rlimit { rlim_cur: 0, rlim_max: 0 }) };
    let refusal = catch_in(&*HEAP, soon(), || unreachable!()).unwrap_err();
    assert!(refusal.to_string().contains("ulimit -i"), "{refusal}");
    Ok(())
}
