//! Loops that have no checks in them. A stop that is lost shows as a hang.

use std::hint::black_box;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use cranelift_module::Linkage;
use jitport_cranelift::{JitModule, Limits, TrapKind};
use jitport_tests::harness::Outcome;
use jitport_tests::{cases, emulator};

use crate::{Function, builder, callers, calls, ir, module};

cases![
    a_deadline_names_the_function_that_loops,
    the_callers_are_right_wherever_a_stop_lands,
    a_host_function_is_left_to_unlock_its_mutex,
];

/// A body that passes its arguments to `callee`, for ever.
fn repeats(callee: &str) -> String {
    format!(
        "fn0 = @{callee}(i64, i64) -> i64
         block0(v0: i64, v1: i64): jump block1
         block1: @0005 v2 = call fn0(v0, v1)  jump block1"
    )
}

fn after(milliseconds: u64) -> Limits {
    Limits::new().timeout(Duration::from_millis(milliseconds))
}

fn a_deadline_names_the_function_that_loops() -> Outcome {
    let module = &mut module();
    Function::new(module, "spin", "block0(v0: i64, v1: i64): jump block1  block1: jump block1");
    let outer = Function::new(module, "outer", &calls("spin", 1));
    // On a busy machine, the time may run out before the loop is reached.
    let mut traps = (20..).map(|time| outer.call_with(after(time), 0, 0).unwrap_err());
    let trap = traps.find(|trap| trap.function == "spin").unwrap();
    assert_eq!((trap.kind, trap.code), (TrapKind::TimedOut, None));
    assert_eq!(trap.to_string(), "timed out in spin, called from outer");
    Ok(())
}

/// These functions are nearly all prologue and epilogue.
fn the_callers_are_right_wherever_a_stop_lands() -> Outcome {
    let module = &mut module();
    Function::new(module, "leaf", "block0(v0: i64, v1: i64): return v0");
    Function::new(module, "middle", &calls("leaf", 1));
    Function::new(module, "repeat", &repeats("middle"));
    let outer = Function::new(module, "outer", &calls("repeat", 2));
    let chain = ["leaf", "middle", "repeat", "outer"];
    for _ in 0..emulator::rounds(100).max(20) {
        let trap = outer.call_with(after(1), 0, 0).unwrap_err();
        let expected = chain.into_iter().skip_while(|&name| name != trap.function).skip(1);
        assert!(callers(&trap).into_iter().map(|(name, _)| name).eq(expected), "{trap:?}");
    }
    Ok(())
}

fn a_host_function_is_left_to_unlock_its_mutex() -> Outcome {
    static CALLS: Mutex<u64> = Mutex::new(0);
    extern "C" fn host(_: i64, _: i64) -> i64 {
        let mut calls = CALLS.lock().unwrap();
        *calls += 1;
        (0..black_box(100_000)).map(black_box).sum()
    }
    let mut builder = builder();
    builder.symbol("host", host as *const u8);
    let module = &mut JitModule::new(builder).unwrap();
    ir::declare(module, "host", Linkage::Import, "(i64, i64) -> i64");
    let repeat = Function::new(module, "repeat", &repeats("host"));
    // SAFETY: `host` neither throws nor reads its return address.
    let mut limits = unsafe { Limits::new().redirect_returns() };
    let stopper = limits.stopper();
    let caller = thread::spawn(move || repeat.call_with(limits, 0, 0));
    jitport_tests::process::wait_until("it is in the host", || {
        !CALLS.try_lock().is_ok_and(|calls| *calls == 0)
    });
    stopper.stop();
    let trap = caller.join().unwrap().unwrap_err();
    assert_eq!((trap.kind, &*trap.function), (TrapKind::Stopped, "repeat"));
    assert!(CALLS.try_lock().is_ok());
    Ok(())
}
